"""Keeping old pickles loadable. A pickle holds each class's module path and its fields' names."""

import importlib
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import attrs

# The modules of release 0.1.0, and where their contents are now. Whatever lay inside an old
# package lies inside the new one, unless it has a row of its own. Rows are only ever added.
OLD_PATHS = {
    "tapeloom._backend": "tapeloom._contracts.backend",
    "tapeloom._call": "tapeloom._graph.call",
    "tapeloom._callback": "tapeloom._training.callback",
    "tapeloom._cell": "tapeloom._contracts.cell",
    "tapeloom._component": "tapeloom._plugins.component",
    "tapeloom._data": "tapeloom._execution.batches",
    "tapeloom._discovery": "tapeloom._plugins.discovery",
    "tapeloom._errors": "tapeloom._base.errors",
    "tapeloom._flat": "tapeloom._execution.flat",
    "tapeloom._functions": "tapeloom",
    "tapeloom._graph": "tapeloom._graph.graph",
    "tapeloom._layer": "tapeloom._graph.layer",
    "tapeloom._loss": "tapeloom._contracts.loss",
    "tapeloom._migration": "tapeloom._plugins.migration",
    "tapeloom._model": "tapeloom._model.model",
    "tapeloom._optimizer": "tapeloom._contracts.optimizer",
    "tapeloom._plan": "tapeloom._training.plan",
    "tapeloom._progress": "tapeloom._training.progress",
    "tapeloom._serializer": "tapeloom._files.serializer",
    "tapeloom._storage": "tapeloom._files.storage",
    "tapeloom._strategy": "tapeloom._contracts.strategy",
    "tapeloom._summary": "tapeloom._model.summary",
    "tapeloom._symbolic": "tapeloom._graph.tensors",
    "tapeloom._tape": "tapeloom._execution.tape",
    "tapeloom_plugins.cupy_backend": "tapeloom_plugins.backends.cupy",
    "tapeloom_plugins.numba_backend": "tapeloom_plugins.backends.numba",
    "tapeloom_plugins.numpy_backend": "tapeloom_plugins.backends.numpy",
    "tapeloom_plugins.recurrent.streams": "tapeloom_plugins.training.sources.streams",
    "tapeloom_plugins.tables.reading": "tapeloom_plugins.tasks.table_files",
    **{
        f"tapeloom_plugins.{plugin}": f"tapeloom_plugins.{wing}.{plugin}"
        for wing, plugins in {
            "layers": "activations basic convolution dense elementwise initializers "
            "normalization pooling recurrent reductions shapes",
            "training": "callbacks losses metrics optimizers schedules",
            "formats": "array_files onnx recur runs tape_format",
            "backends": "mpi",
            "tasks": "finetune forecast sklearn tables text",
            "tools": "conformance file_commands report scaffold",
        }.items()
        for plugin in plugins.split()
    },
}


class OldPathFinder:
    """An importer that answers only for `OLD_PATHS`, with modules that forward to the new ones."""

    def install(self) -> None:
        """Put it last among Python's importers, so that it sees only what the others miss."""
        sys.meta_path.append(self)
        for old in OLD_PATHS.keys() & sys.modules.keys():  # Old modules that are now folders.
            self.exec_module(sys.modules[old])

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        """Claim `name` if it is an old path."""
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if _new_path(name) else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave Python to make the empty module."""

    def exec_module(self, module: types.ModuleType) -> None:
        """Make `module` look up in the new one whatever it lacks."""
        new = importlib.import_module(_new_path(module.__name__))
        vars(module)["__getattr__"] = lambda name: getattr(new, name)


def _new_path(name: str) -> str:
    """Return where an old module is now, by its longest row, or "" if it is not an old one."""
    package = name
    while package and package not in OLD_PATHS:
        package = package.rpartition(".")[0]
    return package and OLD_PATHS[package] + name.removeprefix(package)


class Picklable:
    """A base for attrs classes. A field that an older pickle lacks takes its default."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # attrs writes a `__setstate__` for each class, so an inherited one would never run.
        if "__setstate__" in vars(cls) and "__attrs_attrs__" in vars(cls):
            cls.__setstate__ = _with_defaults(vars(cls)["__setstate__"])  # type: ignore[attr-defined]


def _with_defaults(set_state: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def set_state_and_defaults(self: Any, state: Mapping[str, Any]) -> None:
        set_state(self, state)
        for field in attrs.fields(type(self)):
            if (default := field.default) is not attrs.NOTHING and not hasattr(self, field.name):
                if hasattr(default, "factory"):
                    default = default.factory(self) if default.takes_self else default.factory()
                value = field.converter(default) if field.converter else default
                object.__setattr__(self, field.name, value)

    return set_state_and_defaults
