"""Reshaping, reordering, joining, cutting and padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.tensor_maths.operands import (
    FUNCTIONS,
    Axes,
    Value,
    Wired,
    alike,
    as_tensor,
    axes_of,
    axis_of,
    count,
    fixed_length,
    implements,
    length,
    named_size,
    tensor,
    whole,
    xp,
)


def _listed(arguments: Sequence[Any]) -> list[Any]:
    """Return the items of `f(a, b)` and of `f((a, b))` alike."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list | np.ndarray):
        return list(arguments[0])
    return list(arguments)


def _size(size: Any, x: Wired) -> Any:
    """Return a size that was asked for, as an int or a tensor."""
    if isinstance(size, str):
        return named_size(size, x)
    if size is None:
        # In a shape, None is an input's unnamed axis, or a derived size such as batch · time.
        # It is clear only if both readings agree, so that a range of their difference is empty.
        size = named_size(None, x)
        gaps = (abs(length(x, at) - size) for at, own in enumerate(x.shape) if own is None)
        if any(tl.layers.Range()(*alike(0, gap, 1)).shape != (0,) for gap in gaps):
            raise tl.UsageError(
                f"Cannot tell which size None stands for beside shape {x.shape}. "
                "Name the axis in its Input, or write -1 or np.size(x, axis)."
            )
    return size if isinstance(size, Wired) else whole(size)


def _shaped(layer: Any, x: Wired, sizes: list[Any], **settings: bool) -> Wired:
    """Call Reshape or Expand, with the shape as an input if a size is a tensor."""
    if all(isinstance(size, int) for size in sizes):
        return tensor(layer(tuple(sizes), **settings)(x))
    return tensor(layer(**settings)(x, _stack([as_tensor(size, "int64") for size in sizes])))


@implements("reshape")
def _reshape(x: Wired, *sizes: Any, shape: Any = None, order: str = "C") -> Wired:
    if order != "C":
        raise tl.UsageError("Tensors are reshaped in C order. Transpose first for another.")
    asked = _listed(sizes if shape is None else [shape])
    has_zero = any(isinstance(size, int | np.integer) and size == 0 for size in asked)
    # Reshape's 0 keeps an axis, and with it the axis's name.
    kept = {} if has_zero else {at: n for at, n in enumerate(x.shape) if isinstance(n, str)}
    resolved = [
        0 if isinstance(size, str) and kept.get(at) == size else _size(size, x)
        for at, size in enumerate(asked)
    ]
    return _shaped(tl.layers.Reshape, x, resolved, allow_zero=has_zero)


@implements("broadcast_to")
def _broadcast_to(x: Wired, shape: Any) -> Wired:
    sizes = _listed([shape])
    result = _shaped(tl.layers.Expand, x, [_size(size, x) for size in sizes])
    pairs = zip(sizes, result.shape, strict=False)
    if result.ndim != len(sizes) or any(asked == 1 != got for asked, got in pairs):
        raise tl.UsageError(f"Cannot broadcast shape {x.shape} to {tuple(sizes)}.")
    return result


@implements("full_like")
def _full_like(x: Wired, fill_value: Value, dtype: Any = None) -> Wired:
    value = as_tensor(tensor(fill_value), x.dtype if dtype is None else dtype)
    return tl.layers.Expand()(value, tl.layers.Shape()(x))


@implements("size")
def _count(x: Wired, axis: int | None = None) -> Any:
    axes = axes_of(x, axis)
    sizes = [size for one in axes if isinstance(size := x.shape[one], int)]
    return int(np.prod(sizes)) if len(sizes) == len(axes) else count(x, axes)


@implements("transpose")
def _transpose(x: Wired, *order: Any, axes: Any = None) -> Wired:
    asked = _listed(order or [axes])
    return tl.layers.Transpose(None if asked == [None] else axes_of(x, asked))(x)


@implements("swapaxes")
def _swapaxes(x: Wired, axis1: int, axis2: int) -> Wired:
    first, second = axis_of(x, axis1), axis_of(x, axis2)
    return _transpose(x, [{first: second, second: first}.get(at, at) for at in range(x.ndim)])


@implements("moveaxis")
def _moveaxis(x: Wired, source: Axes, destination: Axes) -> Wired:
    sources, places = axes_of(x, source), axes_of(x, destination)
    if len(sources) != len(places):
        raise tl.UsageError(f"moveaxis cannot move the axes {source} to {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return x if order == sorted(order) else _transpose(x, order)


@implements("squeeze")
def _squeeze(x: Wired, axis: Axes = None) -> Wired:
    # The axes are chosen now, so that a free axis stays when it happens to have size 1.
    single = [at for at, size in enumerate(x.shape) if size == 1]
    return tl.layers.Squeeze(axes_of(x, single if axis is None else axis))(x)


@implements("expand_dims")
def _expand_dims(x: Wired, axis: Axes) -> Wired:
    return tl.layers.Unsqueeze(axes_of(x, axis, len(_listed([axis]))))(x)


@implements("flip")
def _flip(x: Wired, axis: Axes = None) -> Wired:
    axes = axes_of(x, axis)
    return x[tuple(slice(None, None, -1 if at in axes else None) for at in range(x.ndim))]


@implements("roll")
def _roll(x: Wired, shift: int, axis: int) -> Any:
    axis = axis_of(x, axis)
    before, cut = (slice(None),) * axis, -whole(shift) % length(x, axis)
    return _concatenate([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis)


@implements("concatenate")
def _concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Wired:
    parts = alike(*arrays)
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    return tl.layers.Concatenate(axis_of(parts[0], axis))(*parts)


@implements("stack")
def _stack(arrays: Sequence[Value], axis: int = 0) -> Wired:
    return _concatenate([_expand_dims(part, axis) for part in alike(*arrays)], axis)


@implements("hstack")
def _hstack(arrays: Sequence[Value]) -> Wired:
    parts = [part if part.ndim else part[None] for part in alike(*arrays)]
    return _concatenate(parts, min(parts[0].ndim - 1, 1))


@implements("vstack")
def _vstack(arrays: Sequence[Value]) -> Wired:
    return _concatenate([part[(None,) * (2 - part.ndim)] for part in alike(*arrays)])


@implements("unstack")
def _unstack(x: Wired, *, axis: int = 0) -> tuple[Wired, ...]:
    axis = axis_of(x, axis)
    advice = "Index it, as in x[:, 0]. Only a layer with several outputs gives a tuple to unpack."
    size = fixed_length(x, axis, "iterate over", advice)
    return tuple(x[(*[slice(None)] * axis, at)] for at in range(size))


@implements("array_split")
def _array_split(x: Wired, indices_or_sections: Any, axis: int = 0) -> list[Wired]:
    axis, edges = axis_of(x, axis), indices_or_sections
    if isinstance(edges, int | np.integer):
        if (parts := int(edges)) < 1:
            raise tl.UsageError(f"Cannot split a tensor into {parts} parts.")
        size = length(x, axis)
        edges = [at * (size // parts) + np.minimum(at, size % parts) for at in range(1, parts)]
    cuts = itertools.starmap(slice, itertools.pairwise([None, *edges, None]))
    return [x[(*[slice(None)] * axis, cut)] for cut in cuts]


@implements("split")
def _split(x: Wired, indices_or_sections: Any, axis: int = 0) -> list[Wired]:
    if not isinstance(indices_or_sections, int | np.integer) or indices_or_sections <= 1:
        return _array_split(x, indices_or_sections, axis)
    axis, parts = axis_of(x, axis), int(indices_or_sections)
    # Split refuses sizes that do not add up, also for a free axis when the model runs.
    if isinstance(size := x.shape[axis], int):
        return list(tl.layers.Split((size // parts,) * parts, axis)(x))
    return list(tl.layers.Split(axis=axis)(x, _broadcast_to(length(x, axis) // parts, parts)))


@implements("repeat")
def _repeat(x: Wired, repeats: Any, axis: int | None = None) -> Wired:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(x, axis))
    repeats, ones = _size(repeats, x), [1] * (x.ndim - axis - 1)
    copies = _shaped(tl.layers.Expand, _expand_dims(x, axis + 1), [repeats, *ones])
    after = [length(x, at) for at in range(axis + 1, x.ndim)]
    return _shaped(tl.layers.Reshape, copies, [*[0] * axis, length(x, axis) * repeats, *after])


@implements("tile")
def _tile(x: Wired, reps: Any) -> Wired:
    counts = [_size(size, x) for size in _listed([reps])]
    x = x[(None,) * (len(counts) - x.ndim)]
    for axis, times in enumerate(counts, x.ndim - len(counts)):
        if times != 1:
            sizes = [length(x, at) for at in range(axis, x.ndim)]
            copies = _shaped(tl.layers.Expand, _expand_dims(x, axis), [times, *[1] * len(sizes)])
            x = _shaped(tl.layers.Reshape, copies, [*[0] * axis, times * sizes[0], *sizes[1:]])
    return x


@implements("pad")
def _pad(x: Wired, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Wired:
    widths = np.asarray(pad_width)
    if (
        widths.dtype.kind not in "iu"
        or widths.shape not in ((), (1,), (2,), (1, 1), (1, 2), (x.ndim, 1), (x.ndim, 2))
        or (widths < 0).any()
        or np.ndim(constant_values)
    ):
        raise tl.UsageError(
            f"pad expects one value, and a (before, after) pair of widths for each axis of shape "
            f"{x.shape} or for all, but got {constant_values!r} and {pad_width!r}."
        )
    pads = tuple(np.broadcast_to(widths, (x.ndim, 2)).T.ravel().tolist())
    value = as_tensor(constant_values, x.dtype)
    return tl.layers.Pad(pads, mode=mode)(tensor(x), None, None, value)


def _triangle(x: Wired, keep: Any, k: int) -> Any:
    if x.ndim < 2:
        raise tl.UsageError(f"tril and triu expect two axes or more, but got shape {x.shape}.")
    rows, columns = positions(x, x.ndim - 2), positions(x, x.ndim - 1)
    return xp.where(keep(columns - rows[:, None], k), x, as_tensor(0, x.dtype))


def positions(x: Wired, axis: int) -> Wired:
    """Return 0, 1, 2 and so on, for each position of an axis."""
    return tl.layers.Range()(*alike(0, length(x, axis), 1))


FUNCTIONS.update(
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    copy=lambda x: x,
    ravel=lambda x: _reshape(x, -1),
    zeros_like=lambda x, dtype=None: _full_like(x, 0, dtype),
    ones_like=lambda x, dtype=None: _full_like(x, 1, dtype),
    tril=lambda x, k=0: _triangle(x, np.less_equal, k),
    triu=lambda x, k=0: _triangle(x, np.greater_equal, k),
)
