"""Element-wise arithmetic, comparisons and logic."""

import functools
import math
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.tensor_maths.exponentials import divide
from tapeloom_plugins.layers.tensor_maths.operands import (
    FLOAT,
    FUNCTIONS,
    Value,
    Wired,
    alike,
    as_tensor,
    dtype_of,
    floating,
    implements,
    refuse_identity_test,
    tensor,
)


def _binary(layer: tl.Layer, on_booleans: tl.Layer | None, a: Value, b: Value) -> Wired:
    refuse_identity_test(a, b)
    a, b = alike(a, b)
    return on_booleans(a, b) if on_booleans and a.dtype == "bool" else layer(a, b)


def _comparison(layer: tl.Layer, a: Value, b: Value) -> Wired:
    # A narrow integer type can be compared with a number that it cannot hold.
    has_number = type(a) is int or type(b) is int
    return layer(*alike(a, b, least="int64" if has_number else bool))


def _logic(layer: tl.Layer, *values: Value) -> Wired:
    refuse_identity_test(*values)
    return layer(*(as_tensor(tensor(x), bool) for x in values))


def _bitwise(logical: str, *values: Value) -> Any:
    if any(tensor(x).dtype != "bool" for x in values):
        raise tl.UsageError(
            "On tensors, &, |, ^ and ~ take booleans. Put comparisons in brackets, as in "
            "(x > 0) & (x < 1), or convert with astype(bool)."
        )
    return FUNCTIONS[logical](*values)


def _on_floats(layer: tl.Layer, x: Value) -> Wired:
    return layer(floating(x))


def _rounding(layer: tl.Layer, x: Wired) -> Wired:
    return layer(floating(x)) if dtype_of(x) == FLOAT else x


FUNCTIONS.update(
    add=functools.partial(_binary, tl.layers.Add(), tl.layers.Or()),
    subtract=functools.partial(_binary, tl.layers.Subtract(), None),
    multiply=functools.partial(_binary, tl.layers.Multiply(), tl.layers.And()),
    maximum=functools.partial(_binary, tl.layers.Maximum(), tl.layers.Or()),
    minimum=functools.partial(_binary, tl.layers.Minimum(), tl.layers.And()),
    remainder=functools.partial(_binary, tl.layers.Remainder(), None),
    fmod=functools.partial(_binary, tl.layers.Remainder(truncated=True), None),
    equal=functools.partial(_comparison, tl.layers.Equal()),
    less=functools.partial(_comparison, tl.layers.Less()),
    less_equal=functools.partial(_comparison, tl.layers.LessOrEqual()),
    greater=functools.partial(_comparison, tl.layers.Greater()),
    greater_equal=functools.partial(_comparison, tl.layers.GreaterOrEqual()),
    not_equal=lambda a, b: ~np.equal(a, b),
    logical_and=functools.partial(_logic, tl.layers.And()),
    logical_or=functools.partial(_logic, tl.layers.Or()),
    logical_not=functools.partial(_logic, tl.layers.Not()),
    logical_xor=lambda a, b: ~_logic(tl.layers.Equal(), a, b),
    bitwise_and=functools.partial(_bitwise, "logical_and"),
    bitwise_or=functools.partial(_bitwise, "logical_or"),
    bitwise_xor=functools.partial(_bitwise, "logical_xor"),
    invert=functools.partial(_bitwise, "logical_not"),
    isnan=functools.partial(_on_floats, tl.layers.IsNaN()),
    isinf=lambda x: np.equal(abs(x), math.inf),
    isfinite=lambda x: abs(x) < math.inf,
    positive=lambda x: x,
    negative=lambda x: tl.layers.Negate()(tensor(x)),
    absolute=lambda x: x if x.dtype == "bool" else tl.layers.Abs()(tensor(x)),
    fabs=functools.partial(_on_floats, tl.layers.Abs()),
    sign=lambda x: as_tensor(x > 0, x.dtype) - as_tensor(x < 0, x.dtype),
    square=lambda x: x * x,
    sqrt=functools.partial(_on_floats, tl.layers.Sqrt()),
    hypot=lambda a, b: np.sqrt(floating(a) ** 2 + floating(b) ** 2),
    sin=functools.partial(_on_floats, tl.layers.Sin()),
    cos=functools.partial(_on_floats, tl.layers.Cos()),
    tan=lambda x: np.sin(x) / np.cos(x),
    tanh=functools.partial(_on_floats, tl.layers.Activation("tanh")),
    erf=functools.partial(_on_floats, tl.layers.Erf()),
    floor=functools.partial(_rounding, tl.layers.Floor()),
    ceil=functools.partial(_rounding, tl.layers.Ceil()),
    trunc=lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
)


@implements("floor_divide")
def _floor_divide(a: Value, b: Value) -> Wired:
    a, b = alike(a, b)
    quotient = tl.layers.Divide()(a - a % b, b)
    # A float quotient is whole but for rounding. floor(a / b) would give 10 for 1 // 0.1, not 9.
    return tl.layers.Floor()(quotient + 0.5) if dtype_of(a) == FLOAT else quotient


@implements("rint", "round", "around")
def _round(x: Wired) -> Wired:
    if dtype_of(x) != FLOAT:
        return x
    below = tl.layers.Floor()(x)
    rest = x - below
    return below + ((rest > 0.5) | ((rest >= 0.5) & (below % 2 > 0)))  # Halves go to even.


@implements("power")
def _power(base: Value, exponent: Value) -> Any:
    if isinstance(exponent, int | float):
        if exponent == 2:
            return alike(base, exponent, least="int8")[0] * base
        if exponent == -1 and dtype_of(base) == FLOAT:
            return divide(1, base)
    if isinstance(base, float) and base == math.e:
        return tl.layers.Exp()(floating(exponent))
    return _binary(tl.layers.Power(), None, base, exponent)


@implements("where")
def _where(condition: Value, a: Value, b: Value) -> Wired:
    refuse_identity_test(condition)
    mask, (chosen, other) = as_tensor(tensor(condition), bool), alike(a, b)
    if chosen.dtype == "bool":  # ONNX Runtime has no Where for booleans.
        return (mask & chosen) | (~mask & other)
    return tensor(tl.layers.Where()(mask, chosen, other))


@implements("clip")
def _clip(
    x: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None
) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    x = tensor(x)
    if dtype_of(x) == FLOAT and all(isinstance(v, int | float | None) for v in (low, high)):
        low = None if low == -math.inf else low
        return tl.layers.Clip(low, None if high == math.inf else high)(x)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@implements("nan_to_num")
def _nan_to_num(
    x: Wired, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Wired:
    if dtype_of(x) != FLOAT:
        return x
    largest = float(np.finfo("float32").max)  # It is finite in a model of either precision.
    y = _where(tl.layers.IsNaN()(x), nan, x)
    y = _where(x >= math.inf, largest if posinf is None else posinf, y)
    return _where(x <= -math.inf, -largest if neginf is None else neginf, y)
