"""Subscripts, with NumPy's rules."""

from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.tensor_maths.arranging import positions
from tapeloom_plugins.layers.tensor_maths.operands import (
    Value,
    Wired,
    axis_of,
    dtype_of,
    implements,
    length,
    named_size,
    refuse_identity_test,
    tensor,
    whole,
    xp,
)


@implements("getitem")
def _subscript(x: Wired, subscript: Any) -> Wired:
    written = list(subscript) if isinstance(subscript, tuple) else [subscript]
    items = _one_for_each_axis(x, written)
    if new := tuple(axis for axis, item in enumerate(items) if item is None):
        x = tl.layers.Unsqueeze(new)(x)
    indices = {}
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            x = _slice(x, axis, item)
        elif item is not None:
            indices[axis] = _index(x, axis, item)
    arrays = [axis for axis, index in indices.items() if index.ndim]
    if len(arrays) > 1:
        x, first = _gather_together(x, indices), 0
    else:
        for axis, index in reversed(indices.items()):
            x = tl.layers.Gather(axis)(x, index)
        if not arrays:
            return x
        first = arrays[0] - sum(axis < arrays[0] for axis in indices)
    # The indices' axes stand where the indices did, or in front if a slice parts them.
    at = [at for at, item in enumerate(written) if not _is_basic(item)]
    place = min(indices) if at[-1] - at[0] < len(at) else 0
    steps = range(max(index.ndim for index in indices.values()))
    return tensor(xp.moveaxis(x, [first + n for n in steps], [place + n for n in steps]))


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _one_for_each_axis(x: Wired, items: list[Any]) -> list[Any]:
    """Return a subscript's items with whole slices in place of the Ellipsis."""
    dots = [at for at, item in enumerate(items) if item is ...]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(dots) > 1:
        raise tl.UsageError(
            f"A tensor of shape {x.shape} takes at most {x.ndim} indices and one Ellipsis, "
            f"but got {tuple(items)!r:.200}."
        )
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _slice(x: Wired, axis: int, cut: slice) -> Wired:
    bounds = [
        named_size(n, x) if isinstance(n, str) else n for n in (cut.start, cut.stop, cut.step)
    ]
    if all(bound is None for bound in bounds):
        return x
    start, stop, step = (None if isinstance(n, Wired | None) else whole(n) for n in bounds)
    layer = tl.layers.Slice(start, stop, axis, step)
    starts, stops, steps = (n if isinstance(n, Wired) else None for n in bounds)
    if starts is stops is steps is None:
        return layer(x)
    return layer(x, starts, stops, None, steps)


def _index(x: Wired, axis: int, item: Value) -> Wired:
    """Return an item of a subscript as a tensor of integers."""
    refuse_identity_test(item)
    size = x.shape[axis]
    if isinstance(item, Wired):
        if dtype_of(item).kind not in "iu":
            raise tl.UsageError(
                f"An index must hold integers, but got {item.dtype or 'floats'}. A shape cannot "
                "depend on values, so for a mask write np.where(mask, x, 0)."
            )
        return item
    array = np.asarray(item)
    if array.dtype.kind == "b" and array.shape == (size,):
        array = np.flatnonzero(array)
    if array.size and array.dtype.kind not in "iu":
        raise tl.UsageError(
            f"An index for axis {axis} of shape {x.shape} must be integers, a slice, None, "
            f"Ellipsis or a mask of that axis's size, but got {item!r:.80}."
        )
    array = array.astype("int64")
    if isinstance(size, int) and ((array < -size) | (array >= size)).any():
        raise tl.UsageError(f"Index {item!r:.80} is out of range for axis {axis} of {x.shape}.")
    return tensor(array)


def _gather_together(x: Wired, indices: dict[int, Wired]) -> Wired:
    """Return the entries that indices for several axes choose, with the indices' axes first."""
    flat = None
    for axis, index in indices.items():
        # Looking the index up checks its range, and counts a negative one from the end.
        position = tl.layers.Gather(0)(positions(x, axis), index)
        flat = position if flat is None else flat * length(x, axis) + position
    others = [length(x, axis) for axis in range(x.ndim) if axis not in indices]
    rows = xp.moveaxis(x, list(indices), list(range(len(indices)))).reshape(-1, *others)
    return tl.layers.Gather(0)(tensor(rows), flat)


@implements("take")
def _take(x: Value, indices: Value, axis: int | None = None) -> Wired:
    x = tensor(x)
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(x, axis))
    return tl.layers.Gather(axis)(x, _index(x, axis, indices))


@implements("take_along_axis")
def _take_along_axis(x: Value, indices: Value, axis: int | None = -1) -> Any:
    x = tensor(x)
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(x, axis))
    if np.ndim(indices) != x.ndim:
        raise tl.UsageError(
            f"take_along_axis expects indices with {x.ndim} axes, as shape {x.shape} has, "
            f"but got shape {np.shape(indices)}. Add axes with None."
        )
    return x[
        tuple(
            indices if at == axis else positions(x, at)[(..., *[None] * (x.ndim - at - 1))]
            for at in range(x.ndim)
        )
    ]
