"""Shapes and axes, which a layer takes either as a setting or as an input."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tapeloom as tl

Integers: TypeAlias = tuple[int, ...] | int | None


def optional(what: str, setting: Integers, given: tl.Spec | None) -> tuple[int, ...] | None:
    """Return the integers given as a setting or as an input, or None if neither is given."""
    if given is None:
        return (setting,) if isinstance(setting, int) else setting
    if setting is not None:
        raise tl.UsageError(f"got its {what} both as a setting and as an input. Leave one out.")
    if given.dtype.kind not in "iu" or given.ndim > 1:
        raise tl.UsageError(
            f"expects its {what} as a vector of integers, "
            f"but got {given.dtype} of shape {given.shape}."
        )
    assert given.value is not None
    return tuple(given.value.reshape(-1).tolist())


def required(what: str, setting: Integers, given: tl.Spec | None) -> tuple[int, ...]:
    """Return the integers given as a setting or as an input. One of the two must be given."""
    if (numbers := optional(what, setting, given)) is None:
        raise tl.UsageError(f"needs its {what}, as a setting or as an input.")
    return numbers


def checked_axes(axes: Sequence[int], ndim: int) -> tuple[int, ...]:
    """Return distinct axes, counted from the front."""
    counted = tuple(axis % ndim for axis in axes if -ndim <= axis < ndim)
    if len(set(counted)) != len(axes):
        raise tl.UsageError(
            f"expects distinct axes of a tensor that has {ndim}, but got {tuple(axes)}."
        )
    return counted


def along(axis: int, index: object) -> tuple[Any, ...]:
    """Return the subscript that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)
