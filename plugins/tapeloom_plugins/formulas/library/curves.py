"""Functions that are computed from a series or a table: `gammaln` and `interp`."""

import math

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.library.arithmetic import apply, floating, where
from tapeloom_plugins.formulas.tracer import Tracer, Value, implements, tracer

_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
"""B₂ₖ / (2k·(2k - 1)), from k = 7 down. From 8 on, the next term is below float64's rounding."""
_MOST_SEGMENTS = 32  # Up to it every segment is tried, which can be compiled.


@implements("gammaln")
def _gammaln(x: Value) -> Expression:
    """Stirling's series, reached by Γ(w + 8) = w·(w + 1)···(w + 7)·Γ(w) and by reflection."""
    x = floating(x)
    w = abs(x)
    is_small, pair = w < 8, w * (w + 7)
    z = where(is_small, w + 8, w)
    rising = where(is_small, pair * (pair + 6) * (pair + 10) * (pair + 12), 1.0)
    inverse, series = 1 / z, tracer(_STIRLING[0])
    square = inverse * inverse
    for coefficient in _STIRLING[1:]:
        series = series * square + coefficient
    shifted = (z - 0.5) * (apply("log", z) - 1) + (series * inverse + math.log(math.tau) / 2 - 0.5)
    # Γ(x)·Γ(-x) = -π / (x·sin πx). One logarithm serves for that factor and for the shift.
    sine = abs(apply("sin", math.pi * (w - apply("rint", w))))
    result = shifted - apply("log", where(x < 0, rising / w * math.pi / sine, rising))
    result = where(x < 0, -result, result)
    return operations.fused("gammaln", result.expression, x.expression, setting=None)


@implements("interp")
def _interp(
    x: Value, xp: Value, fp: Value, left: "Value | None" = None, right: "Value | None" = None
) -> Tracer:
    x, knots, values = floating(x), floating(xp), floating(fp)
    if knots.ndim != 1 or sizes.differ(knots.shape, values.shape) or knots.shape == (0,):
        raise ValueError(
            f"interp expects xp and fp as equal vectors, not {knots.shape} and {values.shape}"
        )
    starts, ends, heights = knots[:-1], knots[1:], values[:-1]
    slopes = (values[1:] - heights) / (ends - starts)
    if isinstance(count := starts.shape[0], int) and count > _MOST_SEGMENTS:
        at = tracer(0)
        for bit in reversed(range((count - 1).bit_length())):  # Bisection.
            further = apply("minimum", at + 2**bit, count - 1)
            at = where(x >= starts[further], further, at)
        inside = heights[at] + slopes[at] * (x - starts[at])
    else:
        each = x[..., None]
        is_outside = (each < starts) | (each >= ends)
        inside = where(is_outside, 0.0, heights + slopes * (each - starts)).sum(-1)
    inside = where(x >= knots[-1], values[-1], inside)
    inside = inside if right is None else where(x > knots[-1], right, inside)
    return where(x < knots[0], values[0] if left is None else left, inside)
