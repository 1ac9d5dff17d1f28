"""Adds to the API reference what cannot be read from the source alone."""

import inspect
from typing import Any

import attrs
import griffe

import tapeloom as tl
from tapeloom import extend


class ShowBuiltIns(griffe.Extension):
    """Shows the namespaces' built-ins, and the constructors that attrs writes."""

    def __init__(self) -> None:
        things = [getattr(module, name) for module in (tl, extend) for name in module.__all__]
        things += [getattr(m, name) for m in things if inspect.ismodule(m) for name in dir(m)]
        classes = [thing for thing in things if inspect.isclass(thing) and attrs.has(thing)]
        self.classes = {f"{cls.__module__}.{cls.__name__}": cls for cls in classes}

    def on_alias_instance(self, *, alias: griffe.Alias, **_: Any) -> None:
        """Make public a built-in that is imported by a namespace's `.pyi` stub."""
        in_core = alias.path.startswith("tapeloom.")
        if in_core and alias.target_path.startswith("tapeloom_plugins."):
            alias.public = True

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Give an attrs class the `__init__` that it has at run time."""
        if cls.path in self.classes and "__init__" not in cls.members:
            given = inspect.signature(self.classes[cls.path].__init__).parameters.values()
            parameters = griffe.Parameters(*map(_parameter, given))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _parameter(given: inspect.Parameter) -> griffe.Parameter:
    default = "..." if given.default is attrs.NOTHING else repr(given.default)
    return griffe.Parameter(
        given.name,
        kind=griffe.ParameterKind(given.kind.description),
        default=None if given.default is given.empty else default,
    )
