"""Layers that run in place of others in a binding, and copies of frozen objects with changes."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import attrs

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom.internal import copy_of

_Original = TypeVar("_Original")


@attrs.frozen(eq=False)
class Replacement(Generic[_Original], tl.Layer):
    """A layer that does the work of `original` in one binding. It is never saved."""

    original: _Original

    def __attrs_post_init__(self) -> None:
        """Skip the checks on settings: the original has passed them."""


@attrs.frozen(eq=False)
class Derived(Replacement[tl.Layer]):
    """A layer that runs a formula and its derivative, through these `scratch` and `prepare`."""

    requests: Callable[[tl.Site], dict[str, tl.Scratch]]
    passes: Callable[[tl.Call], Passes]
    constant_inputs: tuple[int, ...] = ()  # type: ignore[misc]
    backward_reads: tuple[str, ...] = ("inputs",)  # type: ignore[misc]

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return self.requests(site)

    def prepare(self, call: tl.Call) -> Passes:
        return self.passes(call)


def named_after(cls: type[_Original], layer: object) -> type[_Original]:
    """Return a class under the name of the layer that it replaces, which errors show."""
    return _subclass(cls, type(layer).__name__, ())  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _subclass(cls: type, name: str, members: tuple[str, ...]) -> type:
    """Return a subclass whose instances can each have their own `members`."""
    subclass = type(name, (cls,), {})
    for member in members:
        setattr(subclass, member, None)
    return subclass


def overriding(original: _Original, **members: object) -> _Original:
    """Return a copy of `original` with these members. A function among them takes no `self`."""
    cls: type = type(original)
    return copy_of(original, members, _subclass(cls, cls.__name__, tuple(members)))
