"""The primitives: building expressions with NumPy's rules for shapes and types, and simplifying.

A size may follow a free axis, so `==` on sizes means "surely equal", and an error is raised only
for sizes that surely differ. `specialising` builds the expressions again at the real sizes.
"""

import bisect
import contextvars
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas.expressions import (
    BOOL,
    FLOAT,
    INTEGER,
    Cut,
    DType,
    Expression,
    Window,
    constant,
    make,
)

_ON_NUMBERS = (
    "add subtract multiply negative absolute sign maximum minimum clip remainder floor_divide power"
)
_ON_FLOATS = (
    "divide exp expm1 log log1p sqrt sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh "
    "arcsinh arccosh arctanh floor ceil rint logaddexp sigmoid erf activate slope chain stop "
    "surrogate"
)
_COMPARISONS = "less less_equal greater greater_equal equal not_equal"
_ON_TRUTHS = "logical_and logical_or logical_xor logical_not"
_FAMILIES = {
    name: family
    for family in (_ON_NUMBERS, _ON_FLOATS, _COMPARISONS, _ON_TRUTHS, "where", "cast")
    for name in family.split()
}
ELEMENTWISE = frozenset(_FAMILIES)
"""The operations whose every element follows from the same element of each operand."""
MOVES = frozenset({"broadcast", "reshape", "transpose", "slice", "windows", "gather"})
"""The operations whose every element is one of their first operand's."""
_FOR_TRUTHS = {
    **dict.fromkeys(("add", "maximum"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum"), "logical_and"),
}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}
_MOST_RUNS = 8  # Indices that make no more runs than this are taken as slices.
_MOST_PARTS = 32  # Beyond it joins stay nested, or filling an array step by step is quadratic.

batch_in_step = contextvars.ContextVar[sizes.Size | None]("batch_in_step", default=None)
"""While a scan's step is wired, the free size of its batch, which no fixed size can stand for."""
verbatim = contextvars.ContextVar("verbatim", default=False)
"""Whether operations are kept as they are written, since each is to become a node of a graph."""


def fused(name: str, result: Expression, *operands: Expression, setting: Hashable) -> Expression:
    """Return `result`, or for a graph the one operation that it defines, which has a layer."""
    return make(name, operands, result.shape, result.dtype, setting) if verbatim.get() else result


def common_dtype(operands: Iterable[Expression]) -> DType:
    """Return the dtype that can hold all of `operands`. Integers never widen floats."""
    operands = list(operands)
    dtypes = {x.dtype for x in operands if x.kind == "f"} or {x.dtype for x in operands}
    if len(dtypes) == 1:
        return dtypes.pop()
    if FLOAT in dtypes:
        return np.dtype(np.float64) if np.dtype(np.float64) in dtypes else FLOAT
    return np.result_type(*dtypes)


def broadcast_shapes(*shapes: tl.Shape) -> tl.Shape:
    """Return the shape that all of these broadcast to."""
    distinct = set(shapes) - {()}
    if len(distinct) > 1 and (batch := batch_in_step.get()) is not None:
        for aligned in itertools.zip_longest(*map(reversed, distinct), fillvalue=1):
            has_rows = any(size != 0 and size // batch * batch == size for size in aligned)
            if has_rows and any(isinstance(size, int) and size != 1 for size in aligned):
                raise ValueError(
                    "the batch axis meets one of a fixed size. In a step the batch comes first: "
                    "write x[:, None] to spread a row's number, and h[:, 0] for its first item"
                )
    return sizes.broadcast(*shapes) if len(distinct) > 1 else distinct.pop() if distinct else ()


def elementwise(name: str, *operands: Expression, setting: Hashable = None) -> Expression:
    """Apply an element-wise function. Operands broadcast, and are converted as it needs."""
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    compact = [unbroadcast(operand) for operand in operands]
    family, dtype = _FAMILIES[name], common_dtype(compact[name == "where" :])
    if dtype == BOOL and name in _FOR_TRUTHS:
        return elementwise(_FOR_TRUTHS[name], *operands)
    if name == "chain" and (simpler := _simple_chain(*compact)):
        return broadcast(simpler, shape)
    if family == _ON_FLOATS and dtype.kind in "biu":
        dtype = FLOAT
    elif family == _ON_TRUTHS:
        dtype = BOOL
    elif family == _ON_NUMBERS and dtype == BOOL:
        dtype = INTEGER
    converted = [
        cast(operand, BOOL if name == "where" and position == 0 else dtype)
        for position, operand in enumerate(compact)
    ]
    dtype = BOOL if family == _COMPARISONS else dtype
    if all(operand.operation == "constant" for operand in converted) and hasattr(np, name):
        with np.errstate(all="ignore"):
            result = constant(getattr(np, name)(*(each.value for each in converted)), dtype)
    elif verbatim.get() or (result := _simplified(name, converted)) is None:  # type: ignore[assignment]
        own = broadcast_shapes(*(operand.shape for operand in converted))
        result = make(name, converted, own, dtype, setting)
    return broadcast(result, shape)


def _simple_chain(first: Expression, second: Expression) -> Expression | None:
    """Return a chain in which one factor is a mask or a number, and so needs no test."""
    for factor, other in ((first, second), (second, first)):
        if factor.kind == "b":
            return elementwise("where", factor, other, constant(0.0))
        if factor.number == 0:
            return constant(0.0)
        if factor.number is not None and math.isfinite(factor.number):
            return elementwise(
                "multiply", other if other.kind == "f" else cast(other, FLOAT), factor
            )
    return None


def _simplified(name: str, operands: list[Expression]) -> Expression | None:
    """Return a cheaper expression of the same value, if there is one. It may reorder `operands`."""
    if name in ("add", "multiply", "maximum", "minimum") and operands[0].number is not None:
        operands.reverse()
    first, last = operands[0], operands[-1]
    if name in _NEUTRAL and last.number == _NEUTRAL[name]:
        return first
    if name == "stop" and first.operation == "constant":
        return first
    if name == "multiply" and last.number == -1:
        return elementwise("negative", first)
    if name == "negative" and first.operation == "negative":
        return first.operands[0]
    if name == "where" and (first.number is not None or operands[1] is last):
        return operands[1] if first.number else last
    return None


def total(terms: Iterable[Expression]) -> Expression:
    """Add up one or more terms, from the first."""
    return functools.reduce(functools.partial(elementwise, "add"), terms)


def cast(x: Expression, dtype: DType) -> Expression:
    """Convert to another dtype. Floats become integers by rounding toward zero."""
    if x.dtype == dtype:
        return x
    if (source := unbroadcast(x)).operation == "constant":
        return broadcast(constant(source.value, dtype), x.shape)
    if dtype == BOOL and not verbatim.get():
        return elementwise("not_equal", x, constant(0, x.dtype))
    return broadcast(make("cast", [source], source.shape, dtype), x.shape)


def of_size(size: sizes.Length) -> Expression:
    """Return a size as an integer of no axes."""
    return make("size", (), (), INTEGER, size) if isinstance(size, sizes.Size) else constant(size)


def arange(count: int) -> Expression:
    """Return 0, 1, 2 and so on."""
    is_free = isinstance(count, sizes.Size)
    return make("arange", (), (count,), INTEGER) if is_free else constant(np.arange(count))


def unbroadcast(x: Expression) -> Expression:
    """Return what `x` was broadcast from, or else `x`."""
    return x.operands[0] if x.operation == "broadcast" else x


def broadcast(x: Expression, shape: tl.Shape) -> Expression:
    """Repeat along new leading axes and along axes of size 1."""
    if x.shape == shape:
        return x
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(
        own != new and sizes.differ([own], [new]) and sizes.differ([own], [1]) for own, new in pairs
    ):
        raise ValueError(f"could not broadcast shape {x.shape} into shape {shape}")
    return make("broadcast", [unbroadcast(x)], shape, x.dtype)


def zeros(shape: tl.Shape, dtype: DType = FLOAT) -> Expression:
    """Return zeros."""
    return broadcast(constant(0, dtype), shape)


def _moved(operation: str, x: Expression, shape: tl.Shape, setting: Hashable = None) -> Expression:
    """Rearrange `x`. Where it is one number repeated, only its shape changes."""
    if not (source := unbroadcast(x)).shape and (x.shape or not x.operands):
        return broadcast(source, shape)
    return make(operation, [x], shape, x.dtype, setting)


def reshape(x: Expression, shape: tl.Shape) -> Expression:
    """Give the same elements another shape."""
    if x.shape == shape:
        return x
    if x.size != math.prod(shape) and sizes.differ([x.size], [math.prod(shape)]):
        raise ValueError(f"cannot reshape an array of shape {x.shape} into shape {shape}")
    source = x.operands[0] if x.operation == "reshape" and x.size == x.operands[0].size else x
    if source.operation == "broadcast" and source.size == source.operands[0].size:
        return reshape(source.operands[0], shape)
    if source.operation == "constant" and not sizes.free_axes(shape):
        return constant(source.value.reshape(shape), x.dtype)
    return source if source.shape == shape else _moved("reshape", source, shape)


def transpose(x: Expression, axes: Sequence[int]) -> Expression:
    """Put the axes in another order."""
    if x.operation == "transpose":
        x, axes = x.operands[0], [x.setting[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return x
    return _moved("transpose", x, tuple(x.shape[axis] for axis in axes), tuple(axes))


def swap_last(x: Expression) -> Expression:
    """Transpose each matrix of a stack."""
    return transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def resized(shape: tl.Shape, axis: int, size: int) -> tl.Shape:
    """Return a shape with one size replaced."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def cut(x: Expression, axis: int, bounds: slice) -> Expression:
    """Take a slice along an axis."""
    first, count = sizes.sliced(x.shape[axis], bounds)
    step, shape = bounds.step or 1, resized(x.shape, axis, count)
    if (first, count, step) == (0, x.shape[axis], 1):
        return x
    is_onward = count != 0 and step > 1 and sizes.lowest(start := bounds.start or 0) >= 0
    if x.operation == "windows" and x.setting.axis == axis and is_onward:
        # Whatever reads the windows, and their gradient, then has only those that are taken.
        later = cut(x.operands[0], axis, slice(start * x.setting.step, None))
        taken = windows(later, Window(axis, x.setting.width, x.setting.step * step))
        return taken if bounds.stop is None else cut(taken, axis, slice(count))
    if verbatim.get() or sizes.free_axes([first, count, x.shape[axis]]):
        return _moved("slice", x, shape, Cut(axis, bounds.start, bounds.stop, bounds.step))
    positions = range(first, first + count * step, step)
    if x.operation == "slice" and x.setting.axis == axis and not sizes.free_axes(_lengths(x, axis)):
        x, positions = x.operands[0], range(_lengths(x, axis)[0])[x.setting.bounds][bounds]
    if len(positions) <= 1:
        positions = range(positions[0], positions[0] + 1) if positions else range(0)
    if positions == range(x.shape[axis]):
        return x
    start, stop, step = positions.start, positions.stop, positions.step
    is_join = (x.operation, x.setting, step) == ("concatenate", axis, 1)
    if is_join and positions and not sizes.free_axes(x.edges[-1:]):
        parts = range(bisect.bisect_right(x.edges, start) - 1, bisect.bisect_left(x.edges, stop))
        own = (slice(max(start - x.edges[at], 0), stop - x.edges[at]) for at in parts)
        return concatenate([cut(x.operands[at], axis, next(own)) for at in parts], axis)
    return _moved("slice", x, shape, Cut(axis, start, None if stop < 0 else stop, step))


def _lengths(x: Expression, axis: int) -> list[int]:
    return [operand.shape[axis] for operand in x.operands]


def concatenate(parts: Sequence[Expression], axis: int, most: float = _MOST_PARTS) -> Expression:
    """Join along an axis. Parts that are joins themselves are opened, up to `most` parts in all."""
    rests = {resized(part.shape, axis, 0): None for part in parts}
    if len({part.ndim for part in parts}) != 1 or any(
        sizes.differ(r, min(rests, key=len)) for r in rests
    ):
        raise ValueError(f"cannot join the shapes {[part.shape for part in parts]} on axis {axis}")
    dtype, flat = common_dtype(parts), list[Expression]()
    for part in (cast(part, dtype) for part in parts if part.shape[axis]):
        is_join = (part.operation, part.setting) == ("concatenate", axis) and not verbatim.get()
        flat += part.operands if is_join and len(part.operands) + len(parts) <= most else [part]
    if len(flat) <= 1:
        return flat[0] if flat else cast(parts[0], dtype)
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in flat))
    return make("concatenate", flat, shape, dtype, axis)


def gather(x: Expression, indices: Sequence[Expression], axis: int = 0) -> Expression:
    """Return `x[..., i, j, ...]`, with an array of indices for each axis from `axis` on."""
    own = broadcast_shapes(*(index.shape for index in indices))
    shape = (*x.shape[:axis], *own, *x.shape[axis + len(indices) :])
    for index, size in zip(map(unbroadcast, indices), x.shape[axis:], strict=False):
        if index.operation == "constant" and index.size and isinstance(size, int):
            low, high = int(index.value.min()), int(index.value.max())
            if low < -size or high >= size:
                wrong = low if low < -size else high
                raise IndexError(f"index {wrong} is out of range for an axis of size {size}")
    index, size = unbroadcast(indices[0]), x.shape[axis]
    if len(indices) == 1 and not verbatim.get() and len(parts := _unravelled(index, size)) > 1:
        x = reshape(x, (*x.shape[:axis], *(n for _, n in parts), *x.shape[axis + 1 :]))
        return broadcast(gather(x, [each for each, _ in parts], axis), shape)
    is_known = len(indices) == 1 and index.operation == "constant" and not verbatim.get()
    if is_known and not sizes.free_axes([size, *own]) and index.size:
        positions = np.broadcast_to(index.value, own).reshape(-1) % size
        if x.operation == "constant":
            return constant(x.value.take(positions, axis).reshape(shape), x.dtype)
        if len(steps := set(np.diff(positions).tolist())) == 1 and min(steps) > 0:
            return reshape(cut(x, axis, slice(positions[0], positions[-1] + 1, *steps)), shape)
        edges = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
        if len(edges) - 1 <= _MOST_RUNS:
            runs = ((positions[a], positions[b - 1] + 1) for a, b in itertools.pairwise(edges))
            return reshape(concatenate([cut(x, axis, slice(*run)) for run in runs], axis), shape)
    return make("gather", [x, *(cast(index, INTEGER) for index in indices)], shape, x.dtype, axis)


def _unravelled(index: Expression, size: int) -> list[tuple[Expression, int]]:
    """Return the index and the size of each axis that a flat index was made from, or else nothing.

    A node indexes one axis, by `row * columns + column`. With the axes apart again, a compiler
    can see that each row reads only itself.
    """
    if index.operation == "gather" and index.operands[0].shape == (size,):  # Its range is checked.
        return [(index.operands[1], size)] if index.operands[0] is arange(size) else []
    if index.operation == "constant":
        is_within = (index.value >= 0) & (index.value < sizes.lowest(size))
        return [(index, size)] if is_within.all() else []
    if index.operation != "add" or index.operands[0].operation != "multiply":
        return []
    (row, columns), column = index.operands[0].operands, index.operands[1]
    if (count := int(columns.number or 0)) < 1 or size // count * count != size:
        return []
    first, last = _unravelled(row, size // count), _unravelled(column, count)
    return [*first, *last] if first and last else []


def scatter(
    values: Expression, indices: Sequence[Expression], shape: tl.Shape, axis: int = 0
) -> Expression:
    """Return zeros of `shape`, with `values` added where `gather` would read them."""
    return make("scatter", [values, *indices], shape, values.dtype, axis)


def reduce(name: str, x: Expression, axes: Iterable[int]) -> Expression:
    """Take the `sum`, `prod`, `max` or `argmax` along axes, which stay with size 1."""
    is_kept = name == "argmax" or verbatim.get()
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1 or is_kept))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if name in ("max", "argmax") and 0 in (x.shape[axis] for axis in axes):
        raise ValueError(f"there is nothing to choose from on axes {axes} of shape {x.shape}")
    x = cast(x, INTEGER) if name == "sum" and x.kind == "b" else x
    if not axes:
        return x
    if name == "sum" and x.operation == "broadcast" and x.operands[0].size == 1:
        count = cast(of_size(math.prod(x.shape[axis] for axis in axes)), x.dtype)
        return broadcast(elementwise("multiply", x.operands[0], count), shape)
    if name == "prod" and not is_kept and all(type(x.shape[a]) is int and x.shape[a] for a in axes):
        for axis in axes:  # Multiplying halves together can be compiled, and is exact at zeros.
            while half := x.shape[axis] // 2:
                low, high, odd = (
                    cut(x, axis, slice(*pair))
                    for pair in ((0, half), (half, 2 * half), (2 * half, None))
                )
                x = concatenate([elementwise("multiply", low, high), odd], axis)
        return x
    return make(name, [x], shape, INTEGER if name == "argmax" else x.dtype, axes)


def sum_to(x: Expression, shape: tl.Shape) -> Expression:
    """Undo broadcasting: add `x` up over the axes along which `shape` was repeated."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    for axis, size in enumerate(padded):
        if isinstance(size, sizes.Size) and size != x.shape[axis]:  # Only a run shows if it is 1.
            is_single = elementwise("equal", of_size(size), constant(1))
            x = elementwise("where", is_single, reduce("sum", x, [axis]), x)
            x = reshape(cut(x, axis, slice(size)), resized(x.shape, axis, size))
    return reshape(reduce("sum", x, [axis for axis, size in enumerate(padded) if size == 1]), shape)


def accumulate(name: str, x: Expression, axis: int) -> Expression:
    """Return the `cumsum` or the `cumprod` along an axis."""
    size = x.shape[axis]
    if name == "cumprod" and size in range(2, _MOST_PARTS + 1) and not verbatim.get():
        factors = (cut(x, axis, slice(at, at + 1)) for at in range(size))  # These can be compiled.
        products = itertools.accumulate(factors, lambda a, b: elementwise("multiply", a, b))
        return concatenate(list(products), axis)
    return x if size == 1 else make(name, [x], x.shape, x.dtype, axis)


def windows(x: Expression, window: Window) -> Expression:
    """Return the windows along an axis. That axis then counts them, and each lies on a new last."""
    axis, size = window.axis, x.shape[window.axis]
    if sizes.lowest(window.width - size) > 0:
        raise ValueError(f"a window of {window.width} does not fit in axis {axis} of {x.shape}")
    count = (size - window.width) // window.step + 1
    return make("windows", [x], (*resized(x.shape, axis, count), window.width), x.dtype, window)


def matmul(left: Expression, right: Expression) -> Expression:
    """Multiply matrices, or stacks of them that broadcast."""
    if sizes.differ(left.shape[-1:], right.shape[-2:-1]):
        raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
    dtype, stack = common_dtype([left, right]), broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if dtype == BOOL:
        return cast(matmul(cast(left, INTEGER), right), BOOL)
    shape = (*stack, left.shape[-2], right.shape[-1])
    return make("matmul", [cast(left, dtype), cast(right, dtype)], shape, dtype)
