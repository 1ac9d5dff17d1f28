"""Pickles that outlast a release."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs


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
