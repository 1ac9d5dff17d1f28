"""Building expressions, with NumPy's rules for shapes and types, and simplifying on the way."""

import contextvars
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.expressions import Cut, Expression, Kind, constant, dtype_of, make

_ON_NUMBERS = (
    "add subtract multiply negative absolute sign maximum minimum clip remainder floor_divide power"
)
_ON_FLOATS = (
    "divide exp expm1 log log1p sqrt sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh "
    "arcsinh arccosh arctanh floor ceil rint logaddexp sigmoid activate slope stop"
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
_FOR_TRUTHS = {
    **dict.fromkeys(("add", "maximum"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum"), "logical_and"),
}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}
_MOST_RUNS = 8  # Indices that make no more runs than this are taken as slices.
sizes_may_change = contextvars.ContextVar("sizes_may_change", default=False)
"""Whether a trace must hold at other sizes, at which a cut may end in another part of a join."""


def common_kind(operands: Iterable[Expression]) -> Kind:
    """Return the kind that can hold all of `operands`."""
    return max((operand.kind for operand in operands), key="bif".index)


def elementwise(name: str, *operands: Expression, setting: Any = None) -> Expression:
    """Apply an element-wise function. Operands broadcast, and are converted as it needs."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    compact = [unbroadcast(operand) for operand in operands]
    family, kind = _FAMILIES[name], common_kind(compact[name == "where" :])
    if kind == "b" and name in _FOR_TRUTHS:
        return elementwise(_FOR_TRUTHS[name], *operands)
    if family == _ON_FLOATS:
        kind = "f"
    elif family == _ON_TRUTHS:
        kind = "b"
    elif family == _ON_NUMBERS and kind == "b":
        kind = "i"
    converted = [
        cast(operand, "b" if name == "where" and position == 0 else kind)
        for position, operand in enumerate(compact)
    ]
    result = _simplified(name, converted) or make(
        name,
        converted,
        np.broadcast_shapes(*(operand.shape for operand in converted)),
        "b" if family == _COMPARISONS else kind,
        setting,
    )
    return broadcast(result, shape)


def _simplified(name: str, operands: list[Expression]) -> Expression | None:
    """Return a cheaper expression of the same value, if there is one. It may reorder `operands`."""
    if all(operand.operation == "constant" for operand in operands) and hasattr(np, name):
        with np.errstate(all="ignore"):
            return constant(getattr(np, name)(*(operand.value for operand in operands)))
    if name in ("add", "multiply", "maximum", "minimum") and operands[0].number is not None:
        operands.reverse()
    first, last = operands[0], operands[-1]
    if name in _NEUTRAL and last.number == _NEUTRAL[name]:
        return first
    if name == "multiply" and last.number == -1:
        return elementwise("negative", first)
    if name == "negative" and first.operation == "negative":
        return first.operands[0]
    if name == "where" and (first.number is not None or operands[1] is last):
        return operands[1] if first.number else last
    return None


def cast(x: Expression, kind: Kind) -> Expression:
    """Convert to another kind. Floats become integers by rounding toward zero."""
    source = unbroadcast(x)
    if x.kind == kind:
        return x
    if source.operation == "constant":
        return broadcast(constant(source.value.astype(dtype_of(kind, np.float64))), x.shape)
    if kind == "b":
        return elementwise("not_equal", x, constant(0))
    return broadcast(make("cast", [source], source.shape, kind), x.shape)


def unbroadcast(x: Expression) -> Expression:
    """Return what `x` was broadcast from, or else `x`."""
    return x.operands[0] if x.operation == "broadcast" else x


def broadcast(x: Expression, shape: tl.Shape) -> Expression:
    """Repeat along new leading axes and along axes of size 1."""
    if x.shape == shape:
        return x
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"could not broadcast shape {x.shape} into shape {shape}")
    return make("broadcast", [unbroadcast(x)], shape, x.kind)


def zeros(shape: tl.Shape, kind: Kind = "f") -> Expression:
    """Return zeros."""
    return broadcast(cast(constant(0), kind), shape)


def _moved(operation: str, x: Expression, shape: tl.Shape, setting: Any = None) -> Expression:
    """Rearrange `x`. Where it is one number repeated, only its shape changes."""
    if not unbroadcast(x).shape and (x.shape or x.operation == "constant"):
        return broadcast(unbroadcast(x), shape)
    return make(operation, [x], shape, x.kind, setting)


def reshape(x: Expression, shape: tl.Shape) -> Expression:
    """Give the same elements another shape."""
    source = x.operands[0] if x.operation == "reshape" else x
    if source.operation == "broadcast" and source.size == source.operands[0].size:
        return reshape(source.operands[0], shape)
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


def _resized(shape: tl.Shape, axis: int, size: int) -> tl.Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def cut(x: Expression, axis: int, positions: range) -> Expression:
    """Take evenly spaced positions along an axis."""
    if len(positions) <= 1:
        positions = range(positions[0], positions[0] + 1) if positions else range(0)
    if positions == range(x.shape[axis]):
        return x
    if x.operation == "slice" and x.setting.axis == axis:
        inner = x.setting.positions[Cut(0, positions).index[0]]
        return cut(x.operands[0], axis, inner)
    if x.operation == "concatenate" and x.setting == axis and positions and positions.step == 1:
        pieces, start = [], 0
        for part in x.operands:
            size = part.shape[axis]
            kept = range(max(positions.start - start, 0), min(positions.stop - start, size))
            pieces += [cut(part, axis, kept)] if kept else []
            start += size
        if not sizes_may_change.get() or all(piece in x.operands for piece in pieces):
            return concatenate(pieces, axis)
    return _moved("slice", x, _resized(x.shape, axis, len(positions)), Cut(axis, positions))


def concatenate(parts: Sequence[Expression], axis: int) -> Expression:
    """Join along an axis."""
    if len({_resized(part.shape, axis, 0) for part in parts}) != 1:
        raise ValueError(f"cannot join the shapes {[part.shape for part in parts]} on axis {axis}")
    kind, flat = common_kind(parts), list[Expression]()
    for part in (cast(part, kind) for part in parts if part.shape[axis]):
        flat += part.operands if (part.operation, part.setting) == ("concatenate", axis) else [part]
    if len(flat) <= 1:
        return (flat or parts)[0]
    shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in flat))
    return make("concatenate", flat, shape, kind, axis)


def gather(x: Expression, indices: Sequence[Expression]) -> Expression:
    """Return `x[i, j, ...]`, with an array of indices for each of the first axes."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    return make("gather", [x, *indices], shape + x.shape[len(indices) :], x.kind)


def scatter(values: Expression, indices: Sequence[Expression], shape: tl.Shape) -> Expression:
    """Return zeros of `shape`, with `values` added where `gather` would read them."""
    return make("scatter", [values, *indices], shape, values.kind)


def take(x: Expression, axis: int, positions: tl.Array) -> Expression:
    """Take a list of known positions, none of them negative, along an axis."""
    edges = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1), len(positions)]
    if len(edges) - 1 <= _MOST_RUNS and len(positions):
        runs = [range(positions[a], positions[b - 1] + 1) for a, b in itertools.pairwise(edges)]
        return concatenate([cut(x, axis, run) for run in runs], axis)
    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    return transpose(gather(transpose(x, order), [constant(positions)]), np.argsort(order).tolist())


def reduce(name: str, x: Expression, axes: Iterable[int]) -> Expression:
    """Take the `sum`, `max` or `argmax` along axes, which stay with size 1."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1 or name == "argmax"))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    x = cast(x, "i") if name == "sum" and x.kind == "b" else x
    if not axes:
        return x
    if name == "sum" and x.operation == "broadcast" and x.operands[0].size == 1:
        total = elementwise(
            "multiply", x.operands[0], constant(math.prod(x.shape[a] for a in axes))
        )
        return broadcast(total, shape)
    return make(name, [x], shape, "i" if name == "argmax" else x.kind, axes)


def sum_to(x: Expression, shape: tl.Shape) -> Expression:
    """Undo broadcasting: add `x` up over the axes along which `shape` was repeated."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, [axis for axis, size in enumerate(padded) if size == 1]), shape)


def cumulative_sum(x: Expression, axis: int) -> Expression:
    """Return the running sum along an axis."""
    x = cast(x, "i") if x.kind == "b" else x
    return x if x.shape[axis] == 1 else make("cumsum", [x], x.shape, x.kind, axis)


def matmul(left: Expression, right: Expression) -> Expression:
    """Multiply matrices, or stacks of them that broadcast."""
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
    kind, stack = common_kind([left, right]), np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*stack, left.shape[-2], right.shape[-1])
    return make("matmul", [cast(left, kind), cast(right, kind)], shape, kind)
