"""The normal distribution function and erf from array arithmetic alone, since NumPy has no erf."""

import functools
import math
from typing import Any

import numpy as np

_LARGEST = 6.0  # erfc(6) is 2e-17.
_DEGREES = {4: 7, 8: 20}  # By bytes in a float: enough to reach its rounding error.


def _warp(z: Any) -> Any:
    """Map [0, 6] onto [1, -1], giving most of the room to small z."""
    return (2 - z * 5 / 3) / (2 + z)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Interpolate the smooth factor exp(z²)·erfc(z), highest power first."""

    def factor(points: Any) -> Any:
        return [math.exp(z * z) * math.erfc(z) for z in 2 * (1 - points) / (points + 5 / 3)]

    series = np.polynomial.chebyshev.chebinterpolate(factor, degree)
    return [float(value) for value in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


def normal_cdf(xp: Any, x: Any) -> Any:
    """Return Φ(x) = (1 + erf(x/√2)) / 2, within 3e-7 in float32 and 1e-14 in float64."""
    z = xp.where(x > 0, x, -x) * math.sqrt(0.5)  # The slope of `abs` would be 0 at 0.
    point = _warp(xp.minimum(z, _LARGEST))
    first, *others = _coefficients(_DEGREES.get(x.dtype.itemsize, 7))
    factor = first
    for coefficient in others:
        factor = factor * point + coefficient
    tail = 0.5 * factor * xp.exp(-z * z)
    return xp.where(x > 0, 1 - tail, tail)


def erf(xp: Any, x: Any) -> Any:
    """Return the error function. Near 0 digits would cancel, so a series takes over."""
    square = x * x
    series = x * (2 / math.sqrt(math.pi)) * (1 - square * (1 / 3 - square / 10))
    return xp.where(square < 1e-4, series, 2 * normal_cdf(xp, x * math.sqrt(2)) - 1)
