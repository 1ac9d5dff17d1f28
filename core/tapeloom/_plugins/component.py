"""Components: frozen attrs classes whose fields are their saved settings."""

import functools
import re
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs

from tapeloom._base.errors import ArgumentsError, UsageError
from tapeloom._base.settings import checked
from tapeloom._plugins.discovery import Extension
from tapeloom._plugins.migration import upgrade_component
from tapeloom._plugins.registry import registry

_Copied = typing.TypeVar("_Copied")
_SAVED_KEYS = {"kind", "provider", "name", "version", "settings"}


@attrs.frozen
class Component(Extension):
    """The base of layers, optimizers and all else that a file stores as a name and settings.

    Each setting is an annotated field, from which its check, repr and saved form follow.
    """

    _kind: ClassVar[str]
    schema_version: ClassVar[int] = 1
    """Raise it, and register a `Migrator`, when the settings or parameters change shape."""

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        initialize = cls.__init__

        @functools.wraps(initialize)
        def explaining(self: Self, /, *arguments: object, **settings: object) -> None:
            try:
                initialize(self, *arguments, **settings)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # Not from the call itself.
                    raise
                raise _naming_settings(type(self), error) from None

        cls.__init__ = explaining  # type: ignore[method-assign, assignment]

    def __attrs_post_init__(self) -> None:
        cls: Any = type(self)
        for name, annotation in _annotations(cls).items():
            value = checked(f"{cls.__name__}'s {name}", getattr(self, name), annotation)
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Raise `UsageError` if the settings do not go together."""

    @classmethod
    def resolve(cls, given: "Self | type[Self] | str") -> Self:
        """Return `given`; a registered name or a class gets its default settings."""
        if isinstance(given, cls):
            return given
        found: object = given
        if isinstance(given, str):  # Tasks pass on the names that their users chose.
            found = registry._find_for_caller(cls._kind, given, ("tapeloom_plugins.tasks.",))
        if not (isinstance(found, type) and issubclass(found, cls)):
            raise UsageError(f"Expected one of the {cls._kind} or its name, but got {given!r}.")
        return create(found, {})  # type: ignore[no-any-return]


@functools.cache
def _annotations(cls: Any) -> dict[str, object]:
    return {field.name: _evaluated(cls, field) for field in attrs.fields(cls) if field.init}


def _evaluated(cls: type, field: Any) -> object:
    """Return a field's annotation. One that cannot be evaluated leaves the others checked."""
    holder = types.SimpleNamespace(__annotations__={"field": field.type or Any})
    for owner in cls.__mro__:
        names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        try:
            return typing.get_type_hints(holder, names, include_extras=True)["field"]
        except NameError:  # Inherited from another module, or imported for type checkers only.
            continue
    return Any


def copy_of(original: _Copied, changes: Mapping[str, object], cls: type | None = None) -> _Copied:
    """Copy every slot and attribute. `copy.copy` would keep only the fields of an attrs class."""
    copy: _Copied = object.__new__(cls or type(original))
    state = object.__getstate__(original)
    for part in (*(state if isinstance(state, tuple) else [state]), changes):
        for name, value in (part or {}).items():
            object.__setattr__(copy, name, value)
    return copy


def snake_case(name: str) -> str:
    """Turn `CrossEntropy` into `cross_entropy`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def create(cls: Any, settings: Mapping[str, Any]) -> Any:
    """Call a component's class, naming its settings if those given do not fit."""
    try:
        return cls(**settings)
    except ArgumentsError:
        raise
    except TypeError as error:
        raise _naming_settings(cls, error) from error


def _naming_settings(cls: Any, error: TypeError) -> ArgumentsError:
    names = ", ".join(field.alias for field in attrs.fields(cls) if field.init) or "none"
    return ArgumentsError(f"{error}. The settings of {cls.__name__} are: {names}.")


def describe(value: object) -> Any:
    """Turn a component, or a collection that holds some, into plain data."""
    if isinstance(value, Component):
        entry = registry.identify(value._kind, type(value))
        fields = [field for field in attrs.fields(type(value)) if field.init]
        return {
            "kind": entry.kind,
            "provider": entry.provider,
            "name": entry.name,
            "version": value.schema_version,
            "settings": {field.alias: describe(getattr(value, field.name)) for field in fields},
        }
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    return [describe(item) for item in value] if isinstance(value, list | tuple) else value


def saved_class(saved: Mapping[str, Any]) -> type[Component]:
    """Return the class that a saved component names, from the registry alone."""
    found = registry.find(saved["kind"], f"{saved['provider']}:{saved['name']}")
    if not (isinstance(found, type) and issubclass(found, Component)):
        raise UsageError(f"{saved['name']!r} is not something that a file may name.")
    return found


def rebuild(saved: object) -> Any:
    """Undo `describe`, migrating older settings."""
    if isinstance(saved, Mapping) and saved.keys() == _SAVED_KEYS:
        cls = saved_class(saved)
        settings, _ = upgrade_component(cls, saved, {})
        return create(cls, rebuild(settings))
    if isinstance(saved, Mapping):
        return {key: rebuild(item) for key, item in saved.items()}
    return tuple(map(rebuild, saved)) if isinstance(saved, list | tuple) else saved
