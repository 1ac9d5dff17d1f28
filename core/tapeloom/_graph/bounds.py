"""The range that a parameter is kept within."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tapeloom._base.errors import UsageError
from tapeloom._graph.call import Array, Shape

Bounds: TypeAlias = tuple[Array, Array]
"""The lowest and highest values, as float64 arrays that broadcast to the parameter's shape."""


def as_bounds(given: tuple[ArrayLike | None, ArrayLike | None] | None) -> Bounds | None:
    """Return a copy of a user's bounds. An end that is None is infinite."""
    if given is None:
        return None
    try:
        low, high = (
            np.array(infinite if end is None else end, np.float64)
            for end, infinite in zip(given, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise UsageError(
            f"A parameter's bounds must be a pair of numbers or arrays, but got {given!r:.80}."
        ) from None
    return low, high


def check_bounds(label: str, bounds: Bounds, shape: Shape) -> None:
    """Raise `UsageError` unless the bounds fit the shape, and leave each element a finite value."""
    try:
        low, high = (np.broadcast_to(end, shape) for end in bounds)
    except ValueError:
        raise UsageError(
            f"{label} has shape {shape}, but its bounds have {bounds[0].shape} and "
            f"{bounds[1].shape}. Give numbers, or arrays that broadcast to it."
        ) from None
    if (wrong := ~(low <= high) | (low == np.inf) | (high == -np.inf)).any():
        raise UsageError(
            f"{label} has the bounds ({low[wrong][0]}, {high[wrong][0]}), between which there is "
            "no number. Give (low, high), with inf for an open end."
        )


def check_within(label: str, first: ArrayLike, bounds: Bounds) -> None:
    """Raise `UsageError` if a first value is outside the bounds, at its own precision."""
    dtype = np.float32 if getattr(first, "dtype", None) == np.float32 else np.float64
    try:
        with np.errstate(over="ignore"):
            first, low, high = np.broadcast_arrays(
                *(np.asarray(x, dtype) for x in (first, *bounds))
            )
    except (TypeError, ValueError):
        return  # The model refuses a first value of the wrong shape or type, and says so.
    if (wrong := ~((low <= first) & (first <= high))).any():
        raise UsageError(
            f"{label} starts at {first[wrong][0]}, outside its bounds ({low[wrong][0]}, "
            f"{high[wrong][0]}). Give it a first value within them."
        )


def rounded_inward(bounds: Bounds, dtype: DTypeLike) -> Bounds:
    """Return the bounds in a model's dtype: 0.1 in float32 would be a little above 0.1."""
    with np.errstate(over="ignore"):
        low, high = (end.astype(dtype) for end in bounds)
        above = np.where(low < bounds[0], np.nextafter(low, np.inf), low)
        below = np.where(high > bounds[1], np.nextafter(high, -np.inf), high)
    return np.where(above <= below, above, low), np.where(above <= below, below, high)
