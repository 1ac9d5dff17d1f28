"""Shorthands for the operators that are wired from maths on tensors."""

from collections.abc import Callable
from typing import Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom_plugins.formulas.library import arranging
from tapeloom_plugins.layers.tensor_maths.dispatch import wire
from tapeloom_plugins.layers.tensor_maths.nodes import Wired


class _OnTensors(Protocol):
    """NumPy, whose own annotations allow only arrays, though its functions take tensors."""

    def __getattr__(self, name: str) -> Callable[..., tl.Tensor]: ...


xp = cast(_OnTensors, np)
Amount: TypeAlias = tl.Tensor | int
"""A size or a count, which is a tensor unless it is fixed."""


def as_tensor(x: object, dtype: DTypeLike | None) -> tl.Tensor:
    """Return a tensor, number or array as a tensor of `dtype`. Any float is the model's."""
    result: tl.Tensor = wire("astype", x, float if np.dtype(dtype).kind == "f" else dtype)
    return result


def floating(x: object) -> tl.Tensor:
    """Return `x` as a tensor of the model's floating-point type."""
    return as_tensor(x, float)


def axes_of(x: Wired, axis: int | tuple[int, ...] | list[int] | None) -> tuple[int, ...]:
    """Return distinct axes counted from the front, and all of them for None."""
    try:
        return arranging.axes_of(x.ndim, axis)
    except ValueError as error:
        raise tl.UsageError(f"For an input of shape {x.shape}, {error}.") from None


def axis_of(x: Wired, axis: int) -> int:
    """Return one axis, counted from the front."""
    return axes_of(x, axis)[0]


def length(x: Wired, axis: int) -> Amount:
    """Return an axis's size: an int if it is fixed, and otherwise a tensor."""
    return xp.size(x, axis)


def count_to(stop: object, start: object = 0, step: object = 1) -> tl.Tensor:
    """Return NumPy's `arange` of whole numbers or tensors of them."""
    return tl.layers.Range()(*(as_tensor(bound, "int64") for bound in (start, stop, step)))


def positions(x: Wired, axis: int) -> tl.Tensor:
    """Return 0, 1, 2 and so on, for each position of an axis."""
    return count_to(length(x, axis))
