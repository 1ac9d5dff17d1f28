"""Pickles that outlast a release. They call classes by their public names, not by their modules."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex, TypeAlias, cast

import attrs

_SetState: TypeAlias = Callable[[object, Mapping[str, object]], None]
_EXTEND = "tapeloom.extend"  # It is above this module, and so is imported only when it is needed.


def unpickle(name: str, *arguments: object, **options: object) -> object:
    """Make what a pickle names, such as `"tapeloom:Input"` or `"layers:Dense"`.

    With no `arguments` the instance is blank, for pickle to fill. Nothing else should call this.
    """
    place, _, inner = name.partition(":")
    if place.startswith("tapeloom"):
        found = pkgutil.resolve_name(name)
    else:
        found = importlib.import_module(_EXTEND).registry.find(place, f"tapeloom:{inner}")
    return found(*arguments, **options) if arguments else found.__new__(found)


unpickle.__module__ = _EXTEND


@functools.lru_cache(1024)
def _public_name(cls: type) -> str | None:
    for module in ("tapeloom", _EXTEND):
        if vars(importlib.import_module(module)).get(cls.__name__) is cls:
            return f"{module}:{cls.__name__}"
    kind = getattr(cls, "_kind", "tasks")
    entries = importlib.import_module(_EXTEND).registry.entries(kind, third_party=False)
    return next((f"{kind}:{entry.name}" for entry in entries if entry.holds(cls)), None)


class Picklable:
    """A base for what users pickle. An attrs field that an older pickle lacks takes its default."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        cls: type = type(self)
        is_ours = cls.__module__.startswith("tapeloom")
        if not is_ours or "__reduce__" in vars(cls) or (name := _public_name(cls)) is None:
            return super().__reduce_ex__(protocol)
        state, *items = cast(tuple[object, ...], super().__reduce_ex__(2))[2:]
        if isinstance(state, dict) and attrs.has(cls):  # A field's named tuple may be private.
            state = {k: tuple(v) if hasattr(v, "_fields") else v for k, v in state.items()}
        return unpickle, (name,), state, *items

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # attrs writes a `__setstate__` for each class, so an inherited one would never run.
        if "__setstate__" in vars(cls) and "__attrs_attrs__" in vars(cls):
            cls.__setstate__ = _with_defaults(vars(cls)["__setstate__"])  # type: ignore[attr-defined]


def _with_defaults(set_state: _SetState) -> _SetState:
    def set_state_and_defaults(self: Any, state: Mapping[str, Any]) -> None:
        set_state(self, state)
        for field in attrs.fields(type(self)):
            if hasattr(field.type, "_fields") and type(state.get(field.name)) is tuple:
                object.__setattr__(self, field.name, field.type(*state[field.name]))
            if (default := field.default) is not attrs.NOTHING and not hasattr(self, field.name):
                if hasattr(default, "factory"):
                    default = default.factory(self) if default.takes_self else default.factory()
                value = field.converter(default) if field.converter else default
                object.__setattr__(self, field.name, value)

    return set_state_and_defaults
