"""Keeping old pickles loadable. A pickle holds each class's module path and its fields' names."""

import importlib.util
import sys
import types
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import Any, cast

import attrs

_ELEMENTWISE = "tapeloom_plugins.layers.elementwise"
# The modules of release 0.1.0, and where their contents are now. Whatever lay inside an old
# package lies inside the new one, unless it has a row of its own. Rows are only ever added.
OLD_PATHS = {
    "tapeloom._backend": "tapeloom._contracts.backend",
    "tapeloom._call": "tapeloom._graph.call",
    "tapeloom._callback": "tapeloom._training.trainer",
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
    "tapeloom._model.profile": "tapeloom._model.descriptions",
    "tapeloom._model.stream": "tapeloom._model.model",
    "tapeloom._model.summary": "tapeloom._model.descriptions",
    "tapeloom._optimizer": "tapeloom._contracts.optimizer",
    "tapeloom._plan": "tapeloom._training.plan",
    "tapeloom._progress": "tapeloom._training.progress",
    "tapeloom._serializer": "tapeloom._files.serializer",
    "tapeloom._storage": "tapeloom._files.storage",
    "tapeloom._strategy": "tapeloom._contracts.strategy",
    "tapeloom._summary": "tapeloom._model.descriptions",
    "tapeloom._symbolic": "tapeloom._graph.tensors",
    "tapeloom._tape": "tapeloom._execution.tape",
    "tapeloom._training.callback": "tapeloom._training.trainer",
    "tapeloom._training.loss_nodes": "tapeloom_plugins.training.losses.functions",
    "tapeloom._training.progress": __name__,
    "tapeloom_plugins.cupy_backend": "tapeloom_plugins.backends.cupy",
    **dict.fromkeys(
        (f"{_ELEMENTWISE}.{module}" for module in ("arithmetic", "logic", "named", "unary")),
        f"{_ELEMENTWISE}.functions",
    ),
    f"{_ELEMENTWISE}.activations": "tapeloom_plugins.layers.activations.functions",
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
        for old in OLD_PATHS.keys() & sys.modules.keys():  # Those that have lost a class.
            self.exec_module(sys.modules[old])

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Claim `name` if it is an old path."""
        is_old = (new := _new_path(name)) and importlib.util.find_spec(new)
        return ModuleSpec(name, cast(Any, self), is_package=True) if is_old else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave Python to make the empty module."""

    def exec_module(self, module: types.ModuleType) -> None:
        """Make `module` look up in the new one whatever it lacks."""
        new = _new_path(module.__name__)

        def forward(name: str) -> object:
            if name.startswith("__"):  # Tools that look at every module must import nothing.
                raise AttributeError(name)
            return getattr(importlib.import_module(new), name)

        vars(module)["__getattr__"] = forward


def _new_path(name: str) -> str:
    """Return where an old module is now, by its longest row, or "" if it is not an old one."""
    package = name
    while package and package not in OLD_PATHS:
        package = package.rpartition(".")[0]
    return package and OLD_PATHS[package] + name.removeprefix(package)


class Aftermath(dict[str, object]):
    """What an interrupted trainer had yet to do. It was a class, and is now plain data."""

    def __setstate__(self, fields: Mapping[str, object]) -> None:
        self.update({k: v for k, v in fields.items() if v is not None or k == "loss"})


def old_trainer_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled state of a trainer of 0.1.0, which had a layout of its own, as today's."""
    run, arguments = state["run"], state["arguments"]
    flags, arrays = run["plain"], run["arrays"]
    arguments["loss"] = {k: getattr(loss, "graph", loss) for k, loss in arguments["loss"].items()}
    flags["pending"] = (pending := flags.pop("aftermath")) and dict(pending)
    trainer = {
        "groups": run["optimizers"],
        "optimizer_count": run["count"],
        "progress": attrs.asdict(flags.pop("progress"), recurse=False),
        "scales": run["scales"],
        "loss_parameters": arrays.pop("loss_parameters"),
        "first_weights": flags.pop("first_weights"),
    }
    sections = {"trainer": trainer, "optimizer": run["slots"], "kept": run["kept"], **arrays}
    return state | {"sections": sections, "flags": flags}
