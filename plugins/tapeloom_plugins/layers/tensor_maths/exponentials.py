"""Exponentials, logarithms and quotients, rewritten where a step on the way would overflow.

The chain rule through `1 / (1 + exp(-x))` gives NaN at -100. So a logarithm or a quotient looks
at how its operand was made. If that is a sum or a product of exponentials, it works with their
exponents, and the exponentials themselves are never computed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import origin_of
from tapeloom_plugins.layers.tensor_maths.operands import (
    FLOAT,
    FUNCTIONS,
    Value,
    Wired,
    alike,
    axes_of,
    count,
    floating,
    implements,
    refuse_identity_test,
    xp,
)

_DEPTH = 6  # How many nodes back a pattern may reach, which bounds the time to look for one.
_SIGMOID, _SOFTPLUS = tl.layers.Activation("sigmoid"), tl.layers.Activation("softplus")
_PURE = (
    tl.layers.Constant,
    tl.layers.Add,
    tl.layers.Subtract,
    tl.layers.Multiply,
    tl.layers.Divide,
    tl.layers.Negate,
    tl.layers.Exp,
    tl.layers.Gather,
    tl.layers.Slice,
)


class _Logarithm(NamedTuple):
    """The logarithm of a tensor that is known to be positive.

    Attributes:
        wire: Adds its nodes. For a constant, it returns an array.
        overflows: Whether the tensor is made from an exponential, which has no upper limit.
    """

    wire: Callable[[], Any]
    overflows: bool = False


def _origin(x: Any) -> tuple[Any, tuple[Any, ...]]:
    return origin_of(x) if isinstance(x, tl.Tensor) else (None, ())


def _is_one(x: Wired) -> bool:
    layer, _ = _origin(x)
    return type(layer) is tl.layers.Constant and not x.ndim and bool(layer.value == 1)


def _is_sigmoid(layer: Any) -> bool:
    return (
        type(layer) is tl.layers.Activation
        and type(tl.Activation.resolve(layer.function)) is tl.activations.Sigmoid
    )


def _same(a: Any, b: Any, depth: int = _DEPTH) -> bool:
    """Whether two tensors are surely equal, as when `np.exp(-x)` is written twice."""
    (layer, inputs), (other, others) = _origin(a), _origin(b)
    return a is b or (
        depth > 0
        and type(layer) in _PURE
        and (layer, len(inputs)) == (other, len(others))
        and all(_same(*pair, depth - 1) for pair in zip(inputs, others, strict=True))
    )


def _logarithm(x: Wired, depth: int = _DEPTH) -> _Logarithm | None:
    """Return how to take the logarithm of `x` from its exponents, if it is made that way."""
    layer, inputs = _origin(x)
    kind = type(layer)
    if kind is tl.layers.Constant:
        positive = np.all((layer.value > 0) & np.isfinite(layer.value))
        return _Logarithm(lambda: np.log(layer.value.astype(FLOAT))) if positive else None
    if kind is tl.layers.Exp:
        return _Logarithm(lambda: inputs[0], overflows=True)
    if kind is tl.layers.Softmax:
        return _Logarithm(lambda: tl.layers.LogSoftmax(layer.axis)(*inputs))
    if _is_sigmoid(layer):
        return _Logarithm(lambda: -_SOFTPLUS(-inputs[0]))
    if kind is tl.layers.Subtract and _is_one(inputs[0]) and _is_sigmoid(_origin(inputs[1])[0]):
        return _Logarithm(lambda: -_SOFTPLUS(*_origin(inputs[1])[1]))

    combine: Callable[..., Any]
    if kind in (tl.layers.ReduceSum, tl.layers.ReduceMean) and len(inputs) == 1:
        combine = functools.partial(_log_of_reduction, layer)
    elif kind is tl.layers.Add:
        combine = lambda *terms: functools.reduce(_logaddexp, terms)  # noqa: E731
    elif kind in (tl.layers.Multiply, tl.layers.Divide):
        combine = np.add if kind is tl.layers.Multiply else np.subtract
    else:
        return None
    parts = [part for one in inputs if depth and (part := _logarithm(one, depth - 1))]
    if len(parts) < len(inputs):
        return None
    return _Logarithm(
        lambda: combine(*(part.wire() for part in parts)), any(part.overflows for part in parts)
    )


def _log_of_reduction(layer: Any, exponents: Value) -> Any:
    x = floating(exponents)
    total = _logsumexp(x, layer.axes, keepdims=layer.keepdims)
    if type(layer) is tl.layers.ReduceMean:
        return total - np.log(count(x, axes_of(x, layer.axes)))
    return total


@implements("logaddexp.reduce")
def _logsumexp(x: Wired, axis: Any = 0, *, keepdims: bool = False) -> Wired:
    x, axes = floating(x), axes_of(x, axis)
    largest = x.max(axes, keepdims=True)
    shifted = x - xp.where(np.isfinite(largest), largest, 0)
    # The sum is 1 or more unless every term is -inf, where the limit keeps the gradient finite.
    total = tl.layers.Exp()(shifted).sum(axes, keepdims=True).clip(0.5)
    result = largest + tl.layers.Log()(total)
    return result if keepdims else result.squeeze(axes)


@implements("logaddexp")
def _logaddexp(a: Value, b: Value) -> Any:
    if not isinstance(a, Wired):
        a, b = b, a
    if not isinstance(a, Wired):
        return np.logaddexp(a, b)
    if isinstance(b, int | float | np.floating) and b == 0:
        return _SOFTPLUS(floating(a))
    a, b = alike(a, b, least=FLOAT)
    gap = xp.where(np.equal(a, b), 0, -abs(a - b))  # Equal infinities have no difference.
    return np.maximum(a, b) + _SOFTPLUS(gap)


@implements("log")
def _log(x: Value) -> Wired:
    x = floating(x)
    known = _logarithm(x)
    return floating(known.wire()) if known else tl.layers.Log()(x)


@implements("log1p")
def _log1p(x: Value) -> Wired:
    x = floating(x)
    layer, inputs = _origin(x)
    if type(layer) is tl.layers.Negate and _is_sigmoid(_origin(inputs[0])[0]):
        return _log(1 - inputs[0])
    known = _logarithm(x)
    return (
        floating(_logaddexp(known.wire(), 0)) if known and known.overflows else tl.layers.Log1p()(x)
    )


@implements("divide", "true_divide")
def divide(a: Value, b: Value) -> Wired:
    """Return a / b in floating point."""
    refuse_identity_test(a, b)
    a, b = alike(a, b, least=FLOAT)
    below = _logarithm(b)
    return (
        _over_exponentials(a, b, below) if below and below.overflows else tl.layers.Divide()(a, b)
    )


def _over_exponentials(a: Wired, b: Wired, below: _Logarithm, depth: int = 2) -> Wired:
    """Return a / b, where b is made of exponentials and `below` is its logarithm."""
    (above_layer, factors), (layer, terms) = _origin(a), _origin(b)
    if type(layer) is tl.layers.Add and len(terms) == 2:
        for term, other in (terms, terms[::-1]):
            if _same(a, term):
                return _share(term, other)
    if type(layer) is tl.layers.ReduceSum and layer.keepdims and _same(a, terms[0]):
        axes = axes_of(a, layer.axes)
        if len(axes) == len(terms) == 1:
            return tl.layers.Softmax(*axes)(_log(a))
    above = _logarithm(a)
    if above and above.overflows:
        return tl.layers.Exp()(above.wire() - below.wire())
    if type(above_layer) is tl.layers.Multiply and depth:  # As in x * exp(x) / (1 + exp(x)).
        for factor, other in (factors, factors[::-1]):
            if (known := _logarithm(factor)) and known.overflows:
                return floating(other * _over_exponentials(factor, b, below, depth - 1))
    if type(layer) is tl.layers.Add and len(terms) == 2:
        for term, other in (terms, terms[::-1]):
            if _is_one(term):
                return a * _share(term, other)
    return a * tl.layers.Exp()(-below.wire())


def _share(part: Wired, rest: Wired) -> Wired:
    """Return part / (part + rest), as a sigmoid."""
    if _is_one(rest):
        return _SIGMOID(_log(part))
    if not _is_one(part):
        return _SIGMOID(_log(part) - _log(rest))
    exponent = _log(rest)
    layer, inputs = _origin(exponent)
    return _SIGMOID(inputs[0] if type(layer) is tl.layers.Negate else -exponent)


FUNCTIONS.update(
    exp=lambda x: tl.layers.Exp()(floating(x)),
    exp2=lambda x: 2.0**x,
    expm1=lambda x: tl.layers.Expm1()(floating(x)),
    log2=lambda x: _log(x) / math.log(2),
    log10=lambda x: _log(x) / math.log(10),
    sinh=lambda x: (np.expm1(x) - np.expm1(-floating(x))) / 2,
    cosh=lambda x: (np.exp(x) + np.exp(-floating(x))) / 2,
    reciprocal=lambda x: divide(1, x),
    expit=lambda x: _SIGMOID(floating(x)),
)
