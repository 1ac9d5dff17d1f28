"""Sums, means, extremes and norms along axes."""

import math
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.tensor_maths.operands import (
    FLOAT,
    FUNCTIONS,
    Axes,
    Value,
    Wired,
    as_tensor,
    axes_of,
    axis_of,
    count,
    dtype_of,
    floating,
    implements,
    tensor,
    xp,
)


def _widened(x: Wired, dtype: Any = None) -> Wired:
    """Return `x` as `dtype`, by default a type in which its sum does not overflow."""
    return as_tensor(x, dtype or (FLOAT if dtype_of(x) == FLOAT else "int64"))


@implements("sum")
def _sum(x: Wired, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Wired:
    return tl.layers.ReduceSum(axes_of(x, axis), bool(keepdims))(_widened(x, dtype))


@implements("mean")
def _mean(x: Wired, axis: Axes = None, *, keepdims: bool = False) -> Wired:
    return tl.layers.ReduceMean(axes_of(x, axis), bool(keepdims))(floating(x))


@implements("average")
def _average(
    x: Value, axis: Axes = None, weights: Value = None, *, keepdims: bool = False
) -> Wired:
    x = floating(x)
    if weights is None:
        return _mean(x, axis, keepdims=keepdims)
    weights, axes = floating(weights), axes_of(x, axis)
    if weights.ndim == len(axes) == 1:
        weights = weights[(..., *[None] * (x.ndim - 1 - axes[0]))]
    elif weights.ndim != x.ndim:
        raise tl.UsageError(
            f"average expects weights of shape {x.shape}, or a vector for one axis, "
            f"but got shape {weights.shape}."
        )
    total = _sum(weights * np.ones_like(x), axes, keepdims=keepdims)
    return _sum(x * weights, axes, keepdims=keepdims) / total


@implements("max", "amax")
def _max(x: Wired, axis: Axes = None, *, keepdims: bool = False) -> Wired:
    return as_tensor(tl.layers.ReduceMax(axes_of(x, axis), bool(keepdims))(_widened(x)), x.dtype)


@implements("min", "amin")
def _min(x: Wired, axis: Axes = None, *, keepdims: bool = False) -> Wired:
    return as_tensor(tl.layers.ReduceMin(axes_of(x, axis), bool(keepdims))(_widened(x)), x.dtype)


@implements("any")
def _any(x: Wired, axis: Axes = None, *, keepdims: bool = False) -> Wired:
    return _sum(as_tensor(x, bool), axis, keepdims=keepdims) > 0


@implements("all")
def _all(x: Wired, axis: Axes = None, *, keepdims: bool = False) -> Wired:
    return ~_any(~as_tensor(x, bool), axis, keepdims=keepdims)


@implements("prod")
def _prod(x: Wired, axis: Axes = None, *, keepdims: bool = False) -> Wired:
    return tl.layers.ReduceProd(axes_of(x, axis), bool(keepdims))(_widened(x))


@implements("var")
def _var(x: Wired, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Wired:
    squares = (x - _mean(x, axis, keepdims=True)) ** 2
    if not ddof:
        return _mean(squares, axis, keepdims=keepdims)
    freedom = np.maximum(count(x, axes_of(x, axis)) - ddof, 0)
    return _sum(squares, axis, keepdims=keepdims) / floating(freedom)


def root(x: Wired, degree: float = 2) -> Any:
    """Return a root whose slope at 0 is 0, as PyTorch's norms have, and not infinite."""
    zero = x <= 0
    safe = xp.where(zero, 1, x)
    return xp.where(zero, 0, np.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@implements("std")
def _std(x: Wired, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return root(_var(x, axis, ddof=ddof, keepdims=keepdims))


@implements("norm")
def _norm(x: Wired, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    x, axes = floating(x), axes_of(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return root(_sum(x * x, axes, keepdims=keepdims))
    if len(axes) != 1 or isinstance(ord, str):
        raise tl.UsageError(
            f"On tensors, norm takes a number as ord along one axis, or 'fro' along two, "
            f"but got ord={ord!r} for axes {axes}."
        )
    if math.isinf(ord):
        return (_max if ord > 0 else _min)(abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return _sum(abs(x) if ord else as_tensor(x, bool), axes, FLOAT, keepdims=keepdims)
    return root(_sum(abs(x) ** ord, axes, keepdims=keepdims), ord)


@implements("argmax")
def _argmax(x: Wired, axis: int | None = None, *, keepdims: bool = False) -> Wired:
    if axis is not None:
        return tl.layers.ArgMax(axis_of(x, axis), bool(keepdims))(_widened(x))
    position = _argmax(x.ravel(), 0)
    return position.reshape((1,) * x.ndim) if keepdims else position


@implements("argmin")
def _argmin(x: Wired, axis: int | None = None, *, keepdims: bool = False) -> Wired:
    return _argmax(-_widened(x), axis, keepdims=keepdims)


@implements("cumsum")
def _cumsum(x: Wired, axis: int | None = None, dtype: Any = None) -> Wired:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(x, axis))
    return tl.layers.CumSum(axis)(_widened(x, dtype))


@implements("diff")
def _diff(x: Value, n: int = 1, axis: int = -1, prepend: Value = None, append: Value = None) -> Any:
    x = tensor(x)
    before = (slice(None),) * axis_of(x, axis)
    if n < 0:
        raise tl.UsageError(f"diff expects an order of 0 or more, but got {n}.")
    if n and (prepend is not None or append is not None):
        parts = [tensor(part) for part in (prepend, x, append) if part is not None]
        row = np.zeros_like(x[(*before, slice(1))])
        x = np.concatenate([part if part.ndim else row + part for part in parts], axis)
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later ^ earlier if x.dtype == "bool" else later - earlier
    return x


FUNCTIONS.update(
    ptp=lambda x, axis=None, *, keepdims=False: (
        _max(x, axis, keepdims=keepdims) - _min(x, axis, keepdims=keepdims)
    ),
    count_nonzero=lambda x, axis=None, *, keepdims=False: _sum(
        as_tensor(x, bool), axis, keepdims=keepdims
    ),
)
