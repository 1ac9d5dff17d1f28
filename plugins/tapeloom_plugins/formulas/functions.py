"""NumPy's arithmetic, reductions and products on stand-ins. `arranging` has the rest.

Each function takes NumPy's own arguments. Most are written in terms of a few others, so that the
derivatives and the targets need know only those few.
"""

import functools
import math
import operator
import string
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapeloom_plugins.formulas import operations, stable
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.stand_ins import (
    FUNCTIONS,
    StandIn,
    deliver,
    expression_of,
    refuse,
    stand_in,
)


def _lifted(build: Callable[..., Expression]) -> Callable[..., StandIn]:
    return lambda *operands: StandIn(build(*map(expression_of, operands)))


def _composed(function: Callable[..., Any]) -> Callable[..., StandIn]:
    return lambda *operands: stand_in(function(*map(stand_in, operands)))


def _on_truths(name: str) -> Callable[..., StandIn]:
    def apply(*operands: Any) -> StandIn:
        if any(expression_of(operand).kind != "b" for operand in operands):
            refuse("&, |, ^ and ~ can be traced only on truth values. Compare first")
        return stand_in(FUNCTIONS[name](*operands))

    return apply


def sigmoid(x: Any) -> Any:
    """Return 1 / (1 + exp(-x)) of a stand-in, as the one operation."""
    return FUNCTIONS["sigmoid"](x)


def _truncated(x: Any) -> Any:
    return np.where(x < 0, np.ceil(x), np.floor(x))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any) -> StandIn:
    low, high = named.get("min", a_min), named.get("max", a_max)
    limits = -math.inf if low is None else low, math.inf if high is None else high
    if expression_of(x).kind != "f" and (low is None or high is None):
        limits = x if low is None else low, np.iinfo(np.int64).max if high is None else high
    return deliver(operations.elementwise("clip", *map(expression_of, (x, *limits))), out)


def _nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> StandIn:
    largest = float(np.finfo(x.dtype).max)
    result = np.where(x == math.inf, largest if posinf is None else posinf, x)
    result = np.where(x == -math.inf, -largest if neginf is None else neginf, result)
    return deliver(np.where(x != x, nan, result), None if copy else x)


FUNCTIONS.update(
    {
        name: _lifted(functools.partial(operations.elementwise, name))
        for name in operations.ELEMENTWISE - {"cast"}
    }
)
FUNCTIONS.update({n: _lifted(getattr(stable, n)) for n in ("divide", "log", "log1p", "power")})
FUNCTIONS.update({f"bitwise_{n}": _on_truths(f"logical_{n}") for n in ("and", "or", "xor")})
FUNCTIONS.update(clip=_clip, nan_to_num=_nan_to_num, invert=_on_truths("logical_not"))
_COMPOSED: dict[str, Callable[..., Any]] = {
    "positive": lambda x: StandIn(x.expression),
    "fabs": np.absolute,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "float_power": lambda x, y: (1.0 * x) ** y,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "trunc": _truncated,
    "fmod": lambda x, y: np.sign(x) * (abs(x) % abs(y)),
    "copysign": lambda x, y: np.where(y < 0, -abs(x), abs(x)),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, 1.0 * (x > 0)),
    "fmax": lambda x, y: np.where((x >= y) | (y != y), x, y),
    "fmin": lambda x, y: np.where((x <= y) | (y != y), x, y),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "expit": sigmoid,  # SciPy's.
}
FUNCTIONS.update({name: _composed(function) for name, function in _COMPOSED.items()})
FUNCTIONS["round"] = FUNCTIONS["around"] = lambda x, decimals=0, out=None: deliver(
    np.rint(x * 10.0**decimals) / 10.0**decimals if x.dtype.kind == "f" else +x, out
)


def _reduction(along: Callable[[Any, tuple[int, ...]], Any]) -> Callable[..., StandIn]:
    """Give NumPy's arguments to a function of (array, axes) that keeps the axes."""

    def apply(
        x: Any, axis: Any = None, *, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> StandIn:
        x = stand_in(x) if dtype is None else stand_in(x).astype(dtype)
        axes = normalize_axis_tuple(tuple(range(x.ndim)) if axis is None else axis, x.ndim)
        result = expression_of(along(x, axes))
        kept = tuple(size for at, size in enumerate(result.shape) if keepdims or at not in axes)
        return deliver(operations.reshape(result, kept), out)

    return apply


def _sum(x: Any, axes: tuple[int, ...]) -> Any:
    return StandIn(operations.reduce("sum", x.expression, axes))


def _max(x: Any, axes: tuple[int, ...]) -> Any:
    if x.dtype.kind == "b":
        return _sum(x, axes) > 0
    return StandIn(operations.reduce("max", x.expression, axes))


def _min(x: Any, axes: tuple[int, ...]) -> Any:
    return ~_max(~x, axes) if x.dtype.kind == "b" else -_max(-x, axes)


def _count(x: Any, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _product(x: Any, axes: tuple[int, ...]) -> Any:
    """Multiply halves together until one element is left, which is exact at zeros too."""
    for axis in axes:
        x = np.moveaxis(x, axis, 0)
        while (half := len(x) // 2) > 0:
            x = np.concatenate([x[:half] * x[half : 2 * half], x[2 * half :]])
        x = np.moveaxis(x, 0, axis)
    return +x


def _variance(x: Any, axis: Any = None, *, ddof: float = 0, **options: Any) -> StandIn:
    def along(x: Any, axes: tuple[int, ...]) -> Any:
        centred = x - _sum(x, axes) / _count(x, axes)
        return _sum(centred * centred, axes) / (_count(x, axes) - ddof)

    return _reduction(along)(x, axis, **options)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and (isinstance(axis, tuple) or (axis is None and x.ndim > 1)):
        refuse("of the matrix norms, only Frobenius's can be traced. Name one axis")
    if ord == math.inf:
        return abs(x).max(axis, keepdims=keepdims)
    power = 2 if ord in (None, "fro") else ord
    total = (x * x if power == 2 else abs(x) ** power).sum(axis, keepdims=keepdims)
    return np.where(total == 0, 0.0, total ** (1 / power))  # So that the gradient at 0 is 0.


def _argmax(x: Any, axis: int | None = None, **options: Any) -> StandIn:
    along = _reduction(lambda x, axes: operations.reduce("argmax", x.expression, axes))
    return along(x.ravel() if axis is None else x, axis or 0, **options)


def _cumsum(x: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> StandIn:
    source = expression_of(x.ravel() if axis is None else x)
    return deliver(
        operations.cumulative_sum(source, normalize_axis_index(axis or 0, source.ndim)), out
    )


_REDUCTIONS: dict[str, Callable[[Any, tuple[int, ...]], Any]] = {
    "sum": _sum,
    "prod": _product,
    "mean": lambda x, axes: _sum(x, axes) / _count(x, axes),
    "max": _max,
    "amax": _max,
    "min": _min,
    "amin": _min,
    "any": lambda x, axes: _max(x.astype(bool), axes),
    "all": lambda x, axes: _min(x.astype(bool), axes),
}
FUNCTIONS.update({name: _reduction(along) for name, along in _REDUCTIONS.items()})
_UFUNC_REDUCTIONS = {
    "add": _sum,
    "maximum": _max,
    "minimum": _min,
    "logaddexp": lambda x, axes: np.log(_sum(np.exp(x), axes)),
}
for _name, _along in _UFUNC_REDUCTIONS.items():
    FUNCTIONS[f"{_name}.reduce"] = functools.partial(
        lambda reduce, x, axis=0, **options: reduce(x, axis, **options), _reduction(_along)
    )
FUNCTIONS.update(
    var=_variance,
    std=lambda x, axis=None, *, out=None, **options: deliver(
        _variance(x, axis, **options) ** 0.5, out
    ),
    norm=_norm,
    argmax=_argmax,
    argmin=lambda x, axis=None, **options: _argmax(-x, axis, **options),
    cumsum=_cumsum,
)


def _matmul(left: Any, right: Any) -> StandIn:
    a, b = expression_of(left), expression_of(right)
    if not a.ndim or not b.ndim:
        raise ValueError("a matrix product needs operands with at least one axis")
    product = operations.matmul(
        a if a.ndim > 1 else operations.reshape(a, (1, a.size)),
        b if b.ndim > 1 else operations.reshape(b, (b.size, 1)),
    )
    *stack, rows, columns = product.shape
    shape = (*stack, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
    return StandIn(operations.reshape(product, shape))


def _dot(left: Any, right: Any, out: Any = None) -> StandIn:
    left, right = stand_in(left), stand_in(right)
    if not left.ndim or not right.ndim:
        return deliver(left * right, out)
    return deliver(left @ right if right.ndim <= 2 else _tensordot(left, right, (-1, -2)), out)


def _tensordot(left: Any, right: Any, axes: Any = 2) -> StandIn:
    left, right = stand_in(left), stand_in(right)
    own, other = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first = list(string.ascii_lowercase[: left.ndim])
    second = list(string.ascii_uppercase[: right.ndim])
    for a, b in zip(np.ravel(own).tolist(), np.ravel(other).tolist(), strict=True):
        second[b] = first[a]
    result = [label for label in first + second if (first + second).count(label) == 1]
    return _einsum(f"{''.join(first)},{''.join(second)}->{''.join(result)}", left, right)


def _einsum(equation: str, *operands: Any, out: Any = None, optimize: Any = None) -> StandIn:
    arrays = list(map(stand_in, operands))
    given, arrow, result = equation.replace(" ", "").partition("->")
    labels = given.split(",")
    counts = [
        array.ndim - len(own.replace("...", "")) for array, own in zip(arrays, labels, strict=True)
    ]
    spare = string.digits[: max(counts)]  # Labels for the axes that an ellipsis stands for.
    labels = [
        own.replace("...", spare[len(spare) - n :]) for own, n in zip(labels, counts, strict=True)
    ]
    if any(len(set(own)) != len(own) for own in labels):
        refuse("einsum cannot trace a diagonal. Multiply by xp.eye, and add up")
    once = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
    result = result.replace("...", spare) if arrow else spare + "".join(once)
    x, own = arrays[0], labels[0]
    for position in range(1, len(arrays)):
        later = result + "".join(labels[position + 1 :])
        x, own = _contract(x, own, arrays[position], labels[position], later)
    return deliver(+_ordered(x, own, result), out)


def _ordered(x: Any, labels: str, wanted: str) -> Any:
    """Add up the axes that are not `wanted`, and put the rest in that order."""
    x = x.sum(tuple(axis for axis, label in enumerate(labels) if label not in wanted))
    kept = [label for label in labels if label in wanted]
    return x.transpose([kept.index(label) for label in wanted if label in kept])


def _contract(x: Any, own: str, y: Any, other: str, needed: str) -> tuple[Any, str]:
    """Multiply two labelled arrays, adding up what is not `needed`. Return it with its labels."""
    stack = "".join(label for label in own if label in other and label in needed)
    depth = "".join(label for label in own if label in other and label not in needed)
    rows = "".join(label for label in own if label not in other and label in needed)
    columns = "".join(label for label in other if label not in own and label in needed)
    x, y = _ordered(x, own, stack + rows + depth), _ordered(y, other, stack + depth + columns)
    row_shape = x.shape[len(stack) : len(stack + rows)]
    column_shape = y.shape[len(stack + depth) :]
    x = x.reshape(*x.shape[: len(stack)], math.prod(row_shape), -1)
    y = y.reshape(*y.shape[: len(stack)], -1, math.prod(column_shape))
    if not depth:
        product = x * y
    else:
        product = x @ y if rows or columns else (x * y.mT).sum(-1, keepdims=True)
    return product.reshape(product.shape[:-2] + row_shape + column_shape), stack + rows + columns


FUNCTIONS.update(
    matmul=_matmul,
    dot=_dot,
    tensordot=_tensordot,
    einsum=_einsum,
    inner=lambda x, y: _tensordot(x, y, (-1, -1)),
    vecdot=lambda x, y, axis=-1: operator.mul(stand_in(x), y).sum(axis),
    outer=lambda x, y: stand_in(x).ravel()[:, None] * stand_in(y).ravel(),
)
