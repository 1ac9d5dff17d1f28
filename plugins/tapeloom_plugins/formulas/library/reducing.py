"""Sums, means, extremes and norms along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tapeloom_plugins.formulas import operations, scans, stable
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.library.arithmetic import apply, astype, floating, where
from tapeloom_plugins.formulas.library.arranging import (
    along,
    axes_of,
    axis_of,
    concatenate,
)
from tapeloom_plugins.formulas.library.matrices import diagonal
from tapeloom_plugins.formulas.tracer import (
    FUNCTIONS,
    Tracer,
    Value,
    expression_of,
    implements,
    refuse,
    tracer,
)

Axes: TypeAlias = int | Sequence[int] | None
_Along: TypeAlias = Callable[[Expression, tuple[int, ...]], Expression]


def _reduced(function: _Along | str, x: Value, axis: Axes, keepdims: bool) -> Tracer:
    """Apply a primitive, or a function that keeps the axes, and drop them unless `keepdims`."""
    contents = expression_of(x)
    axes = axes_of(contents.ndim, axis)
    function = (
        functools.partial(operations.reduce, function) if isinstance(function, str) else function
    )
    result = function(contents, axes)
    kept = tuple(size for at, size in enumerate(result.shape) if keepdims or at not in axes)
    return Tracer(operations.reshape(result, kept))


def _widened(x: Value, dtype: DTypeLike | None) -> Tracer:
    """Return `x` as `dtype`, by default the type in which NumPy adds it up."""
    x = tracer(x)
    whole = np.uint64 if x.dtype.kind == "u" else np.int64
    return astype(x, dtype or (x.dtype if x.dtype.kind == "f" else whole))


def _count(x: Tracer | Expression, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _reversed(x: Tracer) -> Tracer:
    """Return values in the opposite order. Negating the lowest integer would overflow."""
    kind = x.dtype.kind
    if kind == "u":
        return np.iinfo(x.dtype).max - x  # type: ignore[no-any-return]
    return -x if kind == "f" else ~x if kind == "b" else -1 - x  # type: ignore[no-any-return]


@implements("sum")
def _sum(
    x: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tracer:
    total = _reduced("sum", _widened(x, dtype), axis, keepdims)
    return total if dtype is None else astype(total, dtype)


@implements("prod")
def _prod(
    x: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tracer:
    return _reduced("prod", _widened(x, dtype), axis, keepdims)


@implements("mean")
def _mean(
    x: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tracer:
    def mean(x: Expression, axes: tuple[int, ...]) -> Expression:
        result = expression_of(floating(_sum(x, axes, keepdims=True)) / _count(x, axes))
        return operations.fused("mean", result, x, setting=axes) if x.kind == "f" else result

    result = _reduced(mean, floating(x) if dtype is None else astype(x, dtype), axis, keepdims)
    return result if dtype is None else astype(result, dtype)


@implements("average")
def _average(
    x: Value, axis: Axes = None, weights: "Value | None" = None, *, keepdims: bool = False
) -> Tracer:
    x = floating(x)
    if weights is None:
        return _mean(x, axis, keepdims=keepdims)
    weights, axes = floating(weights), axes_of(x.ndim, axis)
    if weights.ndim == len(axes) == 1:
        weights = weights[(..., *[None] * (x.ndim - 1 - axes[0]))]
    elif weights.ndim != x.ndim:
        raise ValueError(
            f"average expects weights of shape {x.shape}, or a vector for one axis, "
            f"but got shape {weights.shape}"
        )
    total = _sum(operations.broadcast(weights.expression, x.shape), axes, keepdims=keepdims)
    return _sum(x * weights, axes, keepdims=keepdims) / total  # type: ignore[no-any-return]


@implements("max", "amax")
def _max(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    if (x := tracer(x)).dtype.kind == "b":
        return _any(x, axis, keepdims=keepdims)
    return _reduced("max", x, axis, keepdims)


@implements("min", "amin")
def _min(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    def least(x: Expression, axes: tuple[int, ...]) -> Expression:
        result = _reversed(_max(_reversed(Tracer(x)), axes, keepdims=True)).expression
        return result if x.kind == "b" else operations.fused("min", result, x, setting=axes)

    return _reduced(least, x, axis, keepdims)


@implements("ptp")
def _ptp(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return _max(x, axis, keepdims=keepdims) - _min(x, axis, keepdims=keepdims)  # type: ignore[no-any-return]


@implements("count_nonzero")
def _count_nonzero(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return _sum(astype(x, bool), axis, keepdims=keepdims)


@implements("any")
def _any(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return _count_nonzero(x, axis, keepdims=keepdims) > 0  # type: ignore[no-any-return]


@implements("all")
def _all(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return ~_any(~astype(x, bool), axis, keepdims=keepdims)  # type: ignore[no-any-return]


@implements("var")
def _var(
    x: Value,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tracer:
    x = floating(x if dtype is None else astype(x, dtype))
    squares = (x - _mean(x, axis, keepdims=True)) ** 2
    if not ddof:
        return _mean(squares, axis, keepdims=keepdims)
    freedom = apply("maximum", floating(_count(x, axes_of(x.ndim, axis))) - ddof, 0)
    return _sum(squares, axis, keepdims=keepdims) / freedom  # type: ignore[no-any-return]


@implements("std")
def _std(
    x: Value,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tracer:
    return apply("sqrt", _var(x, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements("linalg.norm")
def _norm(
    x: Value, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tracer:
    x = floating(x)
    axes = axes_of(x.ndim, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return apply("sqrt", _sum(x * x, axes, keepdims=keepdims))
    if len(axes) != 1 or isinstance(ord, str):
        refuse(
            "norm takes a number as ord along one axis, or 'fro' along two, "
            f"but got ord={ord!r} for axes {axes}"
        )
    if math.isinf(ord):
        return (_max if ord > 0 else _min)(abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return _sum(abs(x) if ord else floating(x != 0), axes, keepdims=keepdims)
    total = _sum(abs(x) ** ord, axes, keepdims=keepdims)
    return where(total == 0, 0.0, total ** (1 / ord))  # So that the slope at 0 is 0.


@implements("argmax")
def _argmax(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    x = astype(x, np.int64) if tracer(x).dtype.kind == "b" else tracer(x)
    if axis is not None:
        return _reduced("argmax", x, axis_of(x.ndim, axis), keepdims)
    return _argmax(x.ravel(), 0).reshape((1,) * x.ndim * keepdims)


@implements("argmin")
def _argmin(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    return _argmax(_reversed(tracer(x)), axis, keepdims=keepdims)


def _running(
    name: str, x: Value, axis: int | None = None, dtype: DTypeLike | None = None
) -> Expression:
    x = _widened(x, dtype)
    x = x.ravel() if axis is None else x
    return operations.accumulate(name, x.expression, axis_of(x.ndim, axis or 0))


def _running_maximum(x: Value, axis: int = 0) -> Tracer:
    def step(largest: scans.Several, now: scans.Several) -> tuple[scans.Several, scans.Several]:
        following = [operations.elementwise("maximum", *largest, *now)]
        return following, following

    x = tracer(x)
    axis = axis_of(x.ndim, axis)
    steps = x.swapaxes(0, axis)
    found = scans.scan(step, [steps[0].expression], [steps.expression], steps.shape[0])
    result = Tracer(found.outputs[0]).swapaxes(0, axis).expression
    return Tracer(operations.fused("cummax", result, x.expression, setting=axis))


def _running_minimum(x: Value, axis: int = 0) -> Tracer:
    return _reversed(_running_maximum(_reversed(tracer(x)), axis))


@implements("trace")
def _trace(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return _sum(diagonal(x, offset, axis1, axis2), -1)


@implements("linalg.trace")
def _trace_of_each(x: Value, *, offset: int = 0) -> Tracer:
    return _trace(x, offset, -2, -1)


@implements("diff")
def _diff(
    x: Value,
    n: int = 1,
    axis: int = -1,
    prepend: "Value | None" = None,
    append: "Value | None" = None,
) -> Tracer:
    x = tracer(x)
    if n < 0:
        raise ValueError(f"diff expects an order of 0 or more, but got {n}")
    if n and (prepend is not None or append is not None):
        row = operations.resized(x.shape, axis_of(x.ndim, axis), 1)
        parts = [expression_of(part) for part in (prepend, x, append) if part is not None]
        x = concatenate([p if p.ndim else operations.broadcast(p, row) for p in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later ^ earlier if x.dtype.kind == "b" else later - earlier
    return x


def _log_sum_exp(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return _reduced(stable.log_sum_exp, floating(x), axis, keepdims)


def _along_first_axis(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    return lambda x, axis=0, **options: function(x, axis, **options)


_OF_UFUNCS = {
    "add": _sum,
    "multiply": _prod,
    "maximum": _max,
    "minimum": _min,
    "logaddexp": _log_sum_exp,
}
FUNCTIONS.update({name: functools.partial(_running, name) for name in ("cumsum", "cumprod")})
FUNCTIONS.update({"maximum.accumulate": _running_maximum, "minimum.accumulate": _running_minimum})
FUNCTIONS.update({f"{name}.reduce": _along_first_axis(each) for name, each in _OF_UFUNCS.items()})
