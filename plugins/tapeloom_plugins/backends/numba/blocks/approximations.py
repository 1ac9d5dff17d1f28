"""exp, log and their kin in vector arithmetic, within 5e-7 of the true value relatively.

The system's maths library works on one number at a time. NaNs pass through all of these.
"""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.vectors import OPERATIONS

_MANTISSA_BITS, _BIAS = 23, 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # Adding it leaves a whole number in the lowest bits.
_LN2_HIGH = round(math.log(2) * 512) / 512  # Few enough bits that n times it is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_FARTHEST_WAVE = 1e6  # Beyond it, sin and cos come from the system's library.
_ONE, _ROOT_HALF = (int(np.float32(value).view(np.int32)) for value in (1, math.sqrt(0.5)))


def _polynomial(x: Any, coefficients: list[float]) -> Any:
    """Evaluate by Horner's rule, lowest power first."""
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


def _exponential_parts(x: Any, degree: int) -> tuple[Any, Any]:
    """With x = n·ln 2 + r and |r| ≤ ln(2)/2, return 2ⁿ and a Taylor series for exp(r) - 1."""
    rounded = x * math.log2(math.e) + (_ROUNDER + _BIAS)
    n = rounded - (_ROUNDER + _BIAS)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = _polynomial(r, [1 / math.factorial(power) for power in range(1, degree + 1)])
    return rounded.with_bits("shl", _MANTISSA_BITS), r * series


def exp(x: Any) -> Any:
    """Return eˣ. Beyond float32's range, 2ⁿ comes out as the bits of 0 or of infinity."""
    scale, excess = _exponential_parts(np.clip(x, -88.0, 89.0), 6)
    return scale * (excess + 1)


def expm1(x: Any) -> Any:
    """Return exp(x) - 1. Near 0 this is the Taylor series alone, so no digits cancel."""
    scale, excess = _exponential_parts(np.clip(x, -88.0, 88.0), 7)
    return np.where(x > 88, math.inf, scale * excess + (scale - 1))


def tanh(x: Any) -> Any:
    """Return t / (t + 2), where t = exp(2x) - 1. Beyond ±10 it is ±1 in float32."""
    scale, excess = _exponential_parts(np.clip(x + x, -20.0, 20.0), 7)
    t = scale * excess + (scale - 1)
    return t / (t + 2)


def log(x: Any) -> Any:
    """Return ln(x).

    With x = 2ⁿ·m and m from √½ to √2, ln m = 2·artanh(s), where s = (m - 1)/(m + 1).
    """
    shifted = x.with_bits("add", _ONE - _ROOT_HALF)
    m = shifted.with_bits("and_", 2**_MANTISSA_BITS - 1).with_bits("add", _ROOT_HALF)
    rounder = int(np.float32(_ROUNDER).view(np.int32))
    n = shifted.with_bits("lshr", _MANTISSA_BITS).with_bits("add", rounder) - (_ROUNDER + _BIAS)
    s = (m - 1) / (m + 1)
    result = n * math.log(2) + s * _polynomial(s * s, [2 / power for power in (1, 3, 5, 7, 9)])
    special = np.where(x == 0, -math.inf, np.where(x < 0, math.nan, x))
    return np.where((x > 0) & (x < math.inf), result, special)


def log1p(x: Any) -> Any:
    """Return ln(1 + x), corrected to first order for what is rounded away in 1 + x."""
    total = x + 1
    return log(total) + np.where((total > 0) & (x < 1), (x - (total - 1)) / total, 0.0)


def _wave(x: Any, name: str) -> Any:
    """Return the `sin` or `cos`. Half-turns are taken off in float64, which serves up to 10⁶."""
    emitter, builder = x.emitter, x.emitter.builder
    double = ir.DoubleType()
    turns = builder.fpext(x.floats, ir.VectorType(double, emitter.lanes))
    turns = builder.fmul(turns, emitter.constant(1 / math.pi, double))
    turns = builder.fadd(turns, emitter.constant(0.5 * (name == "cos"), double))

    def beyond_whole(value: Any) -> Any:
        whole = emitter.call(f"llvm.rint.v{emitter.lanes}f64", value.type, value)
        return builder.fsub(value, whole)

    halves = builder.fmul(turns, emitter.constant(0.5, double))
    rest, side = (x.like(builder.fptrunc(beyond_whole(v), emitter.vector)) for v in (turns, halves))
    angle = abs(rest) * math.pi
    series = [(-1) ** term / math.factorial(2 * term + 1) for term in range(7)]
    near: Any = np.copysign(angle * _polynomial(angle * angle, series), side).floats
    far = builder.bitcast((abs(x) > _FARTHEST_WAVE).truths, ir.IntType(emitter.lanes))
    before = builder.block
    with builder.if_then(builder.icmp_unsigned("!=", far, far.type(0)), likely=False):
        exact: Any = np.where(
            abs(x) > _FARTHEST_WAVE, x.like(emitter.math(name, x.floats)), x.like(near)
        )
        slow = builder.block
    result = builder.phi(emitter.vector)
    result.add_incoming(near, before)
    result.add_incoming(exact.floats, slow)
    return x.like(result)


def power(x: Any, exponent: Any) -> Any:
    """Multiply out a small whole exponent, and take any other through logarithms."""
    if not isinstance(exponent.value, ir.Constant):
        size = np.where((exponent == 0) | (x == 1), 1.0, exp(log(abs(x)) * exponent))
        size = np.where(exponent == 2, x * x, size)  # Squares are common, and should be exact.
        signed = np.where(np.floor(exponent / 2) * 2 == exponent, size, -size)
        return np.where(x < 0, np.where(np.floor(exponent) == exponent, signed, math.nan), size)
    number = exponent.value.constant[0].constant
    if number != round(number):
        return np.sqrt(x) if number == 0.5 else exp(log(x) * number)
    result = functools.reduce(np.multiply, [x] * abs(round(number)), x.like(1))
    return 1 / result if number < 0 else result


OPERATIONS.update(
    {
        np.exp: exp,
        np.expm1: expm1,
        np.tanh: tanh,
        np.log: log,
        np.log1p: log1p,
        np.sin: functools.partial(_wave, name="sin"),
        np.cos: functools.partial(_wave, name="cos"),
        np.power: power,
        np.logaddexp: lambda a, b: np.maximum(a, b) + log1p(exp(-abs(a - b))),
        np.arctanh: lambda x: (log1p(x) - log1p(-x)) / 2,
        np.cosh: lambda x: (exp(x) + exp(-x)) / 2,
        np.sinh: lambda x: (expm1(x) - expm1(-x)) / 2,
    }
)
