"""Element-wise arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations, stable
from tapeloom_plugins.formulas.expressions import (
    BOOL,
    FLOAT,
    Expression,
)
from tapeloom_plugins.formulas.tracer import (
    FUNCTIONS,
    Tracer,
    Value,
    as_dtype,
    expression_of,
    implements,
    refuse,
    tracer,
)

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_WIDE = np.dtype(np.float64)


def alike(*values: Value) -> list[Expression]:
    """Return operands in which Python's own numbers, and sizes, have the others' dtype."""
    found = list(map(expression_of, values))
    weak = [type(value) in (int, float, sizes.Size) for value in values]
    if all(weak) or not any(weak):
        return found
    dtype = operations.common_dtype(
        x for x, is_weak in zip(found, weak, strict=True) if not is_weak
    )
    for at, value in enumerate(values):
        if weak[at] and (dtype.kind in "Vf" or (dtype.kind in "iu" and found[at].kind == "i")):
            if dtype.kind in "iu" and type(value) is int:
                np.array(value, dtype)  # It raises NumPy's error for a number that does not fit.
            found[at] = operations.cast(found[at], dtype)
    return found


def apply(name: str, *values: Value) -> Tracer:
    """Apply an element-wise primitive."""
    return Tracer(stable.apply(name, *alike(*values)))


@implements("where")
def where(condition: Value, a: Value, b: Value) -> Tracer:
    """Return `a` where a condition holds, and `b` elsewhere."""
    return Tracer(operations.elementwise("where", expression_of(condition), *alike(a, b)))


def floating(x: Value) -> Tracer:
    """Return floats: the model's, unless `x` holds others."""
    contents = expression_of(x)
    return Tracer(contents if contents.kind == "f" else operations.cast(contents, FLOAT))


def _primitive(name: str) -> Callable[..., Tracer]:
    return lambda *operands: apply(name, *operands)


def _compare(name: str, a: Value, b: Value) -> Expression:
    """Compare in a type that holds both: float32 lacks most integers beyond 2²⁴."""
    left, right = expression_of(a), expression_of(b)
    for whole, other in ((left, right), (right, left)):
        source = operations.unbroadcast(whole)
        is_large = source.operation != "constant" or abs(source.value).max(initial=0) > 2**24
        if whole.kind == "i" and other.kind == "f" and is_large and whole.dtype.itemsize > 2:
            left, right = (operations.cast(x, as_dtype(_WIDE)) for x in (left, right))
    if "f" in (left.kind, right.kind) and left.dtype != right.dtype != _WIDE != left.dtype:
        left, right = alike(a, b)
    return operations.elementwise(name, left, right)


def _on_truths(name: str, *operands: Value) -> Tracer:
    if any(expression_of(operand).kind != "b" for operand in operands):
        refuse(
            "&, |, ^ and ~ take booleans. Put comparisons in brackets, as in (x > 0) & (x < 1), "
            "or convert with astype(bool)"
        )
    return apply(name, *operands)


def _keeping_integers(function: Callable[[Tracer], Tracer]) -> Callable[[Value], Tracer]:
    return lambda x: function(tracer(x)) if tracer(x).dtype.kind == "f" else copy(x)


@implements("astype")
def astype(
    x: Value,
    dtype: DTypeLike | None,
    order: str = "K",
    casting: str = "unsafe",
    *,
    copy: bool = True,
) -> Tracer:
    """Convert. Truth values are exact in any float, so they become the model's."""
    contents, wanted = expression_of(x), as_dtype(dtype)
    wanted = FLOAT if contents.kind == "b" and wanted.kind == "f" else wanted
    return (
        tracer(x)
        if not copy and wanted == contents.dtype
        else Tracer(operations.cast(contents, wanted))
    )


@implements("positive", "copy")
def copy(x: Value, order: str = "K") -> Tracer:
    """Return the same values in memory of their own."""
    return Tracer(x.expression if isinstance(x, Tracer) else expression_of(x))


@implements("clip")
def _clip(
    x: Value,
    a_min: "Value | None" = None,
    a_max: "Value | None" = None,
    *,
    min: "Value | None" = None,
    max: "Value | None" = None,
) -> Tracer:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    given = [expression_of(each) for each in (x, low, high) if each is not None]
    if any(each.kind == "f" for each in given):
        return apply(
            "clip", x, -math.inf if low is None else low, math.inf if high is None else high
        )
    x = copy(x) if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


@implements("nan_to_num")
def _nan_to_num(
    x: Tracer,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tracer:
    if x.dtype.kind != "f":
        return x.copy() if copy else x
    largest = float(np.finfo(x.dtype).max)
    result = where(x == math.inf, largest if posinf is None else posinf, x)
    result = where(
        x != x, nan, where(x == -math.inf, -largest if neginf is None else neginf, result)
    )
    if not copy:
        x.assign(result)
    return result if copy else x


@implements("round", "around")
def _round(x: Tracer, decimals: int = 0) -> Tracer:
    if x.dtype.kind == "f":
        scale = 10.0 ** abs(decimals)
        if decimals < 0:
            return apply("rint", x / scale) * scale  # type: ignore[no-any-return]
        return apply("rint", x * scale) / scale if decimals else apply("rint", x)
    if decimals >= 0:
        return x.copy()
    unit, wide = 10**-decimals, x.astype(np.int64)
    below, rest = wide // unit, wide % unit
    nearest = below + ((2 * rest > unit) | ((2 * rest == unit) & (below % 2 == 1)))
    return astype(nearest * unit, x.dtype)


@implements("hypot")
def _hypot(a: Value, b: Value) -> Tracer:
    """Divide by the larger first, so that the squares neither overflow nor vanish."""
    a, b = (floating(each) for each in alike(a, b))
    larger = apply("stop", apply("maximum", abs(a), abs(b)))
    scale = where((larger > 0) & (larger < math.inf), larger, 1.0)
    length = scale * apply("sqrt", (a / scale) ** 2 + (b / scale) ** 2)
    return where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)  # Even beside NaN.


def _is_negative(x: Tracer) -> Tracer:
    """Return the sign bit. The reciprocal tells -0 from 0."""
    return (x < 0) | (1 / x < 0)  # type: ignore[no-any-return]


def _fmod(a: Tracer, b: Tracer) -> Tracer:
    if a.dtype.kind == "f" or b.dtype.kind == "f":
        return where(a < 0, -(-a % abs(b)), a % abs(b))
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _reciprocal(x: Tracer) -> Tracer:
    return 1 / x if x.dtype.kind == "f" else where(abs(x) == 1, x, 0)


_COMPOSED: dict[str, Callable[..., Tracer]] = {
    "absolute": lambda x: x.copy() if x.dtype == BOOL else apply("absolute", x),
    "fabs": lambda x: abs(floating(x)),
    "square": lambda x: x * x if x.dtype != BOOL else x.astype(np.int8),
    "reciprocal": _reciprocal,
    "float_power": lambda x, y: floating(x) ** y,
    "cbrt": lambda x: apply("sign", x) * abs(floating(x)) ** (1 / 3),
    "exp2": lambda x: apply("exp", x * math.log(2)),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "expit": lambda x: apply("sigmoid", x),  # SciPy's, as `erf` is.
    "trunc": _keeping_integers(lambda x: where(x < 0, apply("ceil", x), apply("floor", x))),
    "fmod": _fmod,
    "signbit": lambda x: _is_negative(floating(x)),
    "copysign": lambda x, y: where(_is_negative(floating(y)), -abs(floating(x)), abs(floating(x))),
    "heaviside": lambda x, at_zero: where(
        x == 0, at_zero, apply("maximum", apply("sign", floating(x)), 0)
    ),
    "fmax": lambda x, y: where(x != x, y, where(y != y, x, apply("maximum", x, y))),
    "fmin": lambda x, y: where(x != x, y, where(y != y, x, apply("minimum", x, y))),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(floating(x)) == math.inf,
    "isfinite": lambda x: abs(floating(x)) < math.inf,
}


def _composed(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    return lambda *operands: function(*map(Tracer, alike(*operands)))


_INTERNAL = {"cast", "where", "clip", "activate", "slope"}
FUNCTIONS.update({name: _primitive(name) for name in operations.ELEMENTWISE - _INTERNAL})
FUNCTIONS.update({name: _composed(function) for name, function in _COMPOSED.items()})
FUNCTIONS.update({name: functools.partial(_compare, name) for name in _COMPARISONS})
FUNCTIONS.update({name: _keeping_integers(_primitive(name)) for name in ("floor", "ceil")})
FUNCTIONS.update(
    {f"bitwise_{n}": functools.partial(_on_truths, f"logical_{n}") for n in ("and", "or", "xor")},
    invert=functools.partial(_on_truths, "logical_not"),
)
