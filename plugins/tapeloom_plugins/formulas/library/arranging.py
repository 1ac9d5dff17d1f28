"""Reshaping, reordering, joining, cutting and padding."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression, Window
from tapeloom_plugins.formulas.library.arithmetic import alike, apply, astype, where
from tapeloom_plugins.formulas.operations import resized
from tapeloom_plugins.formulas.tracer import (
    FUNCTIONS,
    Tracer,
    Value,
    expression_of,
    implements,
    is_traced,
    read_only_view,
    refuse,
    shape_of,
    size_of,
    tracer,
)

_Axes = int | Sequence[int] | None


def axes_of(ndim: int, axis: _Axes) -> tuple[int, ...]:
    """Return distinct axes counted from the front, and all of them for None."""
    if axis is None:
        return tuple(range(ndim))
    asked = list(map(operator.index, shape_of(axis)))
    counted = tuple(one % ndim for one in asked if -ndim <= one < ndim)
    if len(set(counted)) != len(asked):
        raise ValueError(f"expected distinct axes from {-ndim} to {ndim - 1}, but got {axis}")
    return counted


def axis_of(ndim: int, axis: int) -> int:
    """Return one axis, counted from the front."""
    return axes_of(ndim, operator.index(axis))[0]


def along(x: Tracer, axis: int, index: object) -> Tracer:
    """Apply an index to one axis."""
    return x[(*[slice(None)] * axis_of(x.ndim, axis), index)]


def positions(count: int) -> Tracer:
    """Return 0, 1, 2 and so on."""
    return Tracer(operations.arange(count))


@implements("reshape")
def _reshape(
    x: Value, shape: object = None, order: str = "C", *, newshape: object = None
) -> Tracer:
    x, asked = tracer(x), list(shape_of(newshape if shape is None else shape))
    if order not in ("C", "F"):
        refuse(f"the order {order!r} follows how an array lies in memory. Ask for 'C' or 'F'")
    unknown = [at for at, size in enumerate(asked) if isinstance(size, int) and size < 0]
    others = math.prod(size for at, size in enumerate(asked) if at not in unknown)
    if len(unknown) > 1 or (unknown and not others):
        raise ValueError(f"cannot reshape an array of shape {x.shape} into shape {tuple(asked)}")
    for at in unknown:
        asked[at] = x.size // others
    return x.reshaped(tuple(asked)) if order == "C" else x.T.reshaped(tuple(asked[::-1])).T


@implements("ravel")
def _ravel(x: Value, order: str = "C") -> Tracer:
    source = tracer(x).T if order == "F" else tracer(x)
    return _reshape(
        source if source.is_contiguous else source.copy(), source.size, order.replace("F", "C")
    )


@implements("squeeze")
def _squeeze(x: Tracer, axis: _Axes = None) -> Tracer:
    if axis is None and not operations.verbatim.get():  # On tensors, a free axis always stays.
        list(map(int, x.shape))
    single = [at for at, size in enumerate(x.shape) if size == 1]
    axes = single if axis is None else axes_of(x.ndim, axis)
    if any(sizes.differ([x.shape[at]], [1]) for at in axes):
        raise ValueError(
            f"cannot squeeze the axes {axis} of shape {x.shape}, unless they have size 1"
        )
    return x.reshaped(tuple(size for at, size in enumerate(x.shape) if at not in axes))


@implements("expand_dims")
def _expand_dims(x: Value, axis: int | Sequence[int]) -> Tracer:
    x = tracer(x)
    ndim, own = x.ndim + len(shape_of(axis)), iter(x.shape)
    added = axes_of(ndim, axis)
    return x.reshaped(tuple(1 if at in added else next(own) for at in range(ndim)))


def _at_least(ndim: int, x: Value) -> Tracer:
    return _expand_dims(x, tuple(range(ndim - tracer(x).ndim)))


@implements("transpose")
def _transpose(x: Tracer, axes: _Axes = None) -> Tracer:
    order = axes_of(x.ndim, axes)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise ValueError(f"expected an order of all the axes of shape {x.shape}, but got {axes}")
    return x.transposed(order)


@implements("swapaxes")
def _swapaxes(x: Tracer, axis1: int, axis2: int) -> Tracer:
    first, second = axis_of(x.ndim, axis1), axis_of(x.ndim, axis2)
    return x.transposed([{first: second, second: first}.get(at, at) for at in range(x.ndim)])


@implements("moveaxis")
def _moveaxis(x: Tracer, source: _Axes, destination: _Axes) -> Tracer:
    sources, places = axes_of(x.ndim, source), axes_of(x.ndim, destination)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return x.transposed(order)


def _broadcast_to(x: Value, shape: object) -> Expression:
    return operations.broadcast(expression_of(x), shape_of(shape))


@implements("concatenate")
def concatenate(arrays: Sequence[Value], axis: int | None = 0, *, dtype: object = None) -> Tracer:
    """Join arrays along an axis."""
    parts = [_ravel(part) if axis is None else tracer(part) for part in arrays]
    parts = parts if dtype is None else [astype(part, dtype) for part in parts]  # type: ignore[arg-type]
    contents = [part.expression for part in parts]
    return Tracer(operations.concatenate(contents, axis_of(parts[0].ndim, axis or 0)))


@implements("stack")
def _stack(arrays: Sequence[Value], axis: int = 0, *, dtype: object = None) -> Tracer:
    return concatenate([_expand_dims(part, axis) for part in alike(*arrays)], axis, dtype=dtype)


@implements("hstack")
def _hstack(arrays: Sequence[Value]) -> Tracer:
    parts = [_at_least(1, part) for part in arrays]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@implements("vstack")
def _vstack(arrays: Sequence[Value]) -> Tracer:
    return concatenate([_at_least(2, part) for part in arrays])


@implements("append")
def _append(arr: Value, values: Value, axis: int | None = None) -> Tracer:
    return concatenate([arr, values], axis)


@implements("column_stack")
def _column_stack(arrays: Sequence[Value]) -> Tracer:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(tracer, arrays)], 1)


@implements("broadcast_arrays")
def _broadcast_arrays(*arrays: Value) -> tuple[Tracer, ...]:
    shape = operations.broadcast_shapes(*(tracer(x).shape for x in arrays))
    return tuple(Tracer(_broadcast_to(x, shape)) for x in arrays)


@implements("unstack")
def _unstack(x: Tracer, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(along(x, axis, at) for at in range(x.shape[axis_of(x.ndim, axis)]))


@implements("array_split")
def _array_split(x: Tracer, indices_or_sections: object, axis: int = 0) -> list[Tracer]:
    edges, size = shape_of(indices_or_sections), x.shape[axis_of(x.ndim, axis)]
    if isinstance(indices_or_sections, int | np.integer):
        if (parts := edges[0]) < 1:
            raise ValueError(f"cannot split an array into {parts} parts")
        edges = tuple(n * (size // parts) + sizes.minimum(n, size % parts) for n in range(1, parts))
    return [along(x, axis, slice(*pair)) for pair in itertools.pairwise([None, *edges, None])]


@implements("split")
def _split(x: Tracer, indices_or_sections: object, axis: int = 0) -> list[Tracer]:
    if not isinstance(count := indices_or_sections, int | np.integer) or count <= 1:
        return _array_split(x, indices_or_sections, axis)
    axis, count = axis_of(x.ndim, axis), int(count)
    if sizes.differ([x.shape[axis] % count], [0]):
        raise ValueError(f"cannot cut axis {axis} of shape {x.shape} into {count} equal parts")
    size = x.shape[axis] // count
    # Reshaping refuses a last part that is too long, also for a free axis when the model runs.
    parts = _array_split(x, [n * size for n in range(1, count)], axis)
    return [*parts[:-1], parts[-1].reshaped(resized(x.shape, axis, size))]


@implements("take")
def _take(x: Value, indices: Value, axis: int | None = None) -> Tracer:
    index = expression_of(indices)
    index = index if index.kind == "f" and index.size else astype(index, np.int64).expression
    return along(_ravel(x) if axis is None else tracer(x), axis or 0, Tracer(index)).copy()


def _index_along(x: Tracer, indices: Tracer, axis: int) -> tuple[Tracer, ...]:
    if indices.ndim != x.ndim:
        raise ValueError(
            f"expected indices with {x.ndim} axes, as shape {x.shape} has, "
            f"but got shape {indices.shape}. Add axes with None"
        )
    grid = [positions(n).reshape(n, *[1] * (x.ndim - at - 1)) for at, n in enumerate(x.shape)]
    grid[axis_of(x.ndim, axis)] = indices
    return tuple(grid)


@implements("take_along_axis")
def _take_along_axis(x: Value, indices: Value, axis: int | None = -1) -> Tracer:
    x = _ravel(x) if axis is None else tracer(x)
    return x[_index_along(x, tracer(indices), axis or 0)]


@implements("put_along_axis")
def _put_along_axis(arr: Value, indices: Value, values: Value, axis: int) -> None:
    if not isinstance(arr, Tracer):
        refuse("it puts traced values in a plain array. Make that array with xp.zeros")
    arr[_index_along(arr, tracer(indices), axis)] = values


@implements("lib.stride_tricks.sliding_window_view")
@read_only_view
def _sliding_window_view(x: Value, window_shape: object, axis: _Axes = None) -> Expression:
    result, widths = expression_of(x), list(map(operator.index, shape_of(window_shape)))
    axes = [
        axis_of(result.ndim, at)
        for at in shape_of(axes_of(result.ndim, None) if axis is None else axis)
    ]
    if len(widths) != len(axes) or min(widths, default=1) < 1:
        raise ValueError(f"expected a width of 1 or more for each of the axes {axes}, not {widths}")
    for at, width in zip(axes, widths, strict=True):
        result = operations.windows(result, Window(at, width, 1))
    return result


def _copies(x: Tracer, axis: int, count: int, *, interleaved: bool) -> Tracer:
    """Repeat an axis, or each element along it."""
    single = _expand_dims(x.copy(), axis + interleaved)
    spread = Tracer(_broadcast_to(single, resized(single.shape, axis + interleaved, count)))
    return spread.reshaped(resized(x.shape, axis, x.shape[axis] * count))


@implements("repeat")
def _repeat(x: Value, repeats: object, axis: int | None = None) -> Tracer:
    x = _ravel(x) if axis is None else tracer(x)
    axis, counts = axis_of(x.ndim, axis or 0), shape_of(repeats)
    if len(counts) != 1:
        if sizes.differ([len(counts)], [x.shape[axis]]):
            raise ValueError(
                f"expected a count for each of {x.shape[axis]} places, but got {counts}"
            )
        x = x.reshaped(resized(x.shape, axis, len(counts)))
        return along(x, axis, np.arange(len(counts)).repeat(counts))
    return _copies(x, axis, counts[0], interleaved=True)


@implements("tile")
def _tile(x: Value, reps: object) -> Tracer:
    counts = shape_of(reps)
    x = _at_least(len(counts), x).copy()
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = x if count == 1 else _copies(x, axis, count, interleaved=False)
    return x


@implements("roll")
def _roll(x: Tracer, shift: object, axis: _Axes = None) -> Tracer:
    if axis is None:
        return _roll(x.ravel(), sum(shape_of(shift)), 0).reshaped(x.shape)
    shifts, axes = shape_of(shift), shape_of(axis)
    count = max(len(shifts), len(axes))
    for by, at in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        size = x.shape[axis_of(x.ndim, at)]
        if isinstance(size, int) and isinstance(by, int):
            edge = -by % size if size else 0
            x = concatenate([along(x, at, slice(edge, None)), along(x, at, slice(edge))], at)
        else:
            x = along(x, at, (positions(size) - by) % size)
    return x


@implements("flip")
def _flip(x: Tracer, axis: _Axes = None) -> Tracer:
    axes = axes_of(x.ndim, axis)
    return x[tuple(slice(None, None, -1 if at in axes else None) for at in range(x.ndim))]


@implements("pad")
def _pad(
    x: Tracer, pad_width: ArrayLike, mode: str = "constant", *, constant_values: Value = 0
) -> Expression:
    def plain(width: object) -> object:
        if isinstance(width, tuple | list):
            return list(map(plain, width))
        return size_of(width) if is_traced(width) else width

    pairs = np.broadcast_to(np.array(plain(pad_width), object), (x.ndim, 2))
    widths = [shape_of(list(pair)) for pair in pairs]
    if any(sizes.lowest(-width) > 0 for pair in widths for width in pair):
        raise ValueError(f"pad expects widths of 0 or more, but got {pad_width!r}")
    fills = astype(constant_values, x.dtype)
    result, each = x.copy(), Tracer(_broadcast_to(fills, (x.ndim, 2)))
    for axis, (before, after) in enumerate(widths):
        if mode == "constant":
            ends = [
                _broadcast_to(each[axis, end], resized(result.shape, axis, n))
                for end, n in enumerate((before, after))
            ]
            result = concatenate([ends[0], result, ends[1]], axis)
        elif before or after:
            size = x.shape[axis]
            result = along(result, axis, padded_positions(size, before, after, mode))
    pads = tuple(pair[end] for end in (0, 1) for pair in widths)
    if fills.ndim or sizes.free_axes(pads) or mode == "symmetric":
        return result.expression
    return operations.fused(
        "pad", result.expression, x.expression, fills.expression, setting=(pads, mode)
    )


def padded_positions(size: int, before: int, after: int, mode: str) -> Tracer:
    """Return the position of an axis that each element of the padded axis repeats."""
    at = positions(before + size + after) - before
    if mode == "edge":
        return at.clip(0, size - 1)  # type: ignore[no-any-return]
    if mode == "wrap":
        return at % size  # type: ignore[no-any-return]
    if mode not in ("reflect", "symmetric"):
        refuse(f"padding in the mode {mode!r} cannot be traced. Use xp.concatenate")
    period = 2 * size if mode == "symmetric" else sizes.maximum(2 * size - 2, 1)
    return apply("minimum", at % period, period - (mode == "symmetric") - at % period)


def triangle(rows: int, columns: int, k: int) -> Tracer:
    """Return which elements lie on or below the `k`th diagonal."""
    return positions(columns) - positions(rows)[:, None] <= size_of(k)  # type: ignore[no-any-return]


def _last_two(x: Tracer) -> tuple[int, int]:
    return x.shape[-min(x.ndim, 2)], x.shape[-1]


implements("matrix_transpose", "linalg.matrix_transpose")(lambda x: x.mT)
FUNCTIONS.update(
    tril=lambda x, k=0: where(triangle(*_last_two(x), k), x, astype(0, x.dtype)),
    triu=lambda x, k=0: where(triangle(*_last_two(x), k - 1), astype(0, x.dtype), x),
    atleast_1d=lambda x: _at_least(1, x),
    atleast_2d=lambda x: _at_least(2, x),
    getitem=lambda x, key: tracer(x)[key],
    flatten=lambda x, order="C": _ravel(x, order).copy(),
    broadcast_to=read_only_view(_broadcast_to),
    setitem=lambda x, key, value: x.__setitem__(key, value),
    fill=lambda x, value: x.assign(value),
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    size=lambda x, axis=None: math.prod(x.shape[at] for at in axes_of(x.ndim, axis)),
    result_type=lambda *given: np.result_type(*(x.dtype if is_traced(x) else x for x in given)),
)
