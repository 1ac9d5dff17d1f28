"""exp, log and their kin in vector arithmetic, within a few units in the last place.

The system's maths library works on one number at a time. NaNs pass through all of these.
"""

import functools
import math
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.emitting import DOUBLE, WORD, Splat
from tapeloom_plugins.backends.numba.blocks.vectors import OPERATIONS

_FARTHEST_WAVE = 1e6  # Beyond it, sin and cos come from the system's library.
_ARCS = ("sin", "cos", "tan", "tan2", "sinh", "cosh")
ONE_BY_ONE = {"sin", "cos", "tan", "floor_divide", "remainder", *(f"arc{name}" for name in _ARCS)}
"""The functions that may call the system's library for each lane."""
_LONGEST_CHAIN = 7  # Terms of a polynomial. Beyond it, two halves run side by side.


class _Format(NamedTuple):
    """A floating-point format, and the lengths of the series that reach its precision."""

    mantissa: int
    bias: int
    exp_degree: int
    log_degree: int

    @property
    def rounder(self) -> float:
        """Adding this leaves a whole number in the lowest bits."""
        return float(1.5 * 2**self.mantissa)

    @property
    def limit(self) -> float:
        """Beyond this, the exponential is out of range."""
        return math.floor(self.bias * math.log(2)) + 0.0


_FORMATS = {4: _Format(23, 127, 6, 9), 8: _Format(52, 1023, 12, 19)}


def _polynomial(x: Any, coefficients: list[float]) -> Any:
    """Evaluate by Horner's rule, lowest power first."""
    if len(coefficients) > _LONGEST_CHAIN:
        square = x * x
        return _polynomial(square, coefficients[::2]) + x * _polynomial(square, coefficients[1::2])
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


def _exponential_parts(x: Any, extra_degree: int) -> tuple[Any, Any]:
    """With x = n·ln 2 + r and |r| ≤ ln(2)/2, return 2ⁿ and a Taylor series for exp(r) - 1."""
    own = _FORMATS[x.dtype.itemsize]
    rounded = x * math.log2(math.e) + (own.rounder + own.bias)
    n = rounded - (own.rounder + own.bias)
    bits = 2 ** (own.mantissa - 14)
    high = round(math.log(2) * bits) / bits  # Few enough bits that n times it is exact.
    r = x - n * high - n * float(Decimal(2).ln(Context(40)) - Decimal(high))
    powers = range(1, own.exp_degree + extra_degree + 1)
    series = _polynomial(r, [1 / math.factorial(power) for power in powers])
    return rounded.with_bits("shl", own.mantissa), r * series


def exp(x: Any) -> Any:
    """Return eˣ. Out of range, 2ⁿ comes out as the bits of 0 or of infinity."""
    limit = _FORMATS[x.dtype.itemsize].limit
    scale, excess = _exponential_parts(np.clip(x, -limit, limit + 1), 0)
    return scale * (excess + 1)


def expm1(x: Any) -> Any:
    """Return exp(x) - 1. Near 0 this is the Taylor series alone, so no digits cancel."""
    limit = _FORMATS[x.dtype.itemsize].limit
    scale, excess = _exponential_parts(np.clip(x, -limit, limit), 1)
    return np.where(x > limit, math.inf, scale * excess + (scale - 1))


def tanh(x: Any) -> Any:
    """Return t / (t + 2), where t = exp(2x) - 1. Beyond ±20 it is ±1 even in float64."""
    scale, excess = _exponential_parts(np.clip(x + x, -40.0, 40.0), 1)
    t = scale * excess + (scale - 1)
    return t / (t + 2)


def log(x: Any) -> Any:
    """Return ln(x).

    With x = 2ⁿ·m and m from √½ to √2, ln m = 2·artanh(s), where s = (m - 1)/(m + 1).
    """
    own, values = _FORMATS[x.dtype.itemsize], [1, math.sqrt(0.5)]
    one, root_half, rounder = (
        np.array([*values, own.rounder], x.dtype).view(f"i{x.dtype.itemsize}").tolist()
    )
    shifted = x.with_bits("add", one - root_half)
    m = shifted.with_bits("and_", 2**own.mantissa - 1).with_bits("add", root_half)
    n = shifted.with_bits("lshr", own.mantissa).with_bits("add", rounder) - (own.rounder + own.bias)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / power for power in range(1, own.log_degree + 1, 2)])
    special = np.where(x == 0, -math.inf, np.where(x < 0, math.nan, x))
    return np.where((x > 0) & (x < math.inf), n * math.log(2) + s * series, special)


def _from_library(name: str, *vectors: Any) -> Any:
    """Call a function of the system's maths library on each lane."""
    emitter, result = vectors[0].emitter, vectors[0].floats
    builder, name = emitter.builder, name + "f" * (vectors[0].dtype == np.float32)
    for lane in map(WORD, range(emitter.lanes)):
        arguments = (builder.extract_element(vector.floats, lane) for vector in vectors)
        result = builder.insert_element(
            result, emitter.call(name, emitter.element, *arguments), lane
        )
    return vectors[0].like(result)


def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    """Return a // b and a % b as NumPy has them, which is from the exact `fmod`."""
    rest = _from_library("fmod", a, b)
    is_opposed = (rest != 0) & np.logical_xor(rest < 0, b < 0)
    whole = np.where(b == 0, a / b, np.rint((a - rest) / b) - is_opposed)
    return whole, np.where(is_opposed, rest + b, rest)


def log1p(x: Any) -> Any:
    """Return ln(1 + x), corrected to first order for what is rounded away in 1 + x."""
    total = x + 1
    return log(total) + np.where((total > 0) & (x < 1), (x - (total - 1)) / total, 0.0)


def _wave(x: Any, name: str) -> Any:
    """Return the `sin` or `cos`. Half-turns are taken off in float64, which serves up to 10⁶."""
    if x.dtype == np.float64:
        return _from_library(name, x)
    emitter, builder, double = x.emitter, x.emitter.builder, DOUBLE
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
    """Multiply out an exponent of whole quarters, and take any other through logarithms."""
    if not isinstance(exponent.value, Splat):
        size = np.where((exponent == 0) | (x == 1), 1.0, exp(log(abs(x)) * exponent))
        size = np.where(exponent == 2, x * x, size)  # Squares are common, and should be exact.
        signed = np.where(np.floor(exponent / 2) * 2 == exponent, size, -size)
        return np.where(x < 0, np.where(np.floor(exponent) == exponent, signed, math.nan), size)
    if not float(4 * (number := exponent.value.number)).is_integer():
        return exp(log(x) * number)
    while number != round(number):
        x, number = np.sqrt(x), 2 * number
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
        np.floor_divide: lambda a, b: _divided(a, b)[0],
        np.remainder: lambda a, b: _divided(a, b)[1],
        **{
            getattr(np, f"arc{name}"): functools.partial(_from_library, f"a{name}")
            for name in _ARCS
        },
        np.logaddexp: lambda a, b: np.maximum(a, b) + log1p(exp(-abs(a - b))),
        np.arctanh: lambda x: (log1p(x) - log1p(-x)) / 2,
        np.cosh: lambda x: (exp(x) + exp(-x)) / 2,
        np.sinh: lambda x: (expm1(x) - expm1(-x)) / 2,
    }
)
