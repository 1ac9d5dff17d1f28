"""Copies of frozen objects in which some methods or attributes are replaced."""

import functools
from typing import Any, TypeVar

_Original = TypeVar("_Original")


@functools.lru_cache(256)
def _open_subclass(cls: type, names: tuple[str, ...]) -> type:
    """Return a subclass of the same name, whose instances can each have their own `names`."""
    return type(cls.__name__, (cls,), dict.fromkeys(names))


def overriding(original: _Original, **members: Any) -> _Original:
    """Return a copy of `original` with these members. A function among them takes no `self`."""
    cls: type = type(original)
    copy: _Original = object.__new__(_open_subclass(cls, tuple(members)))
    for name, value in {**fields_of(original), **members}.items():
        object.__setattr__(copy, name, value)
    return copy


def fields_of(original: object) -> dict[str, Any]:
    """Return all that an object holds, in slots or otherwise."""
    state: Any = object.__getstate__(original)
    parts = state if isinstance(state, tuple) else [state]
    return {name: value for part in parts for name, value in (part or {}).items()}
