"""What the curvature at a point says: whether it is an optimum, and how well it is determined."""

from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.estimate.descent import Fits
from tapeloom_plugins.tasks.estimate.problem import Problem

GAIN = 1e-8  # At an optimum, a Newton step would lower the loss by less than this part of it.
_STEP = 1e-3  # It would move no parameter by this part of its size, as it does along an asymptote.
_SWEEPS, _PRODUCTS, _CONJUGATE_STEPS = 6, 4, 12


class Verdict(NamedTuple):
    """Each fit's, on the first axis.

    Attributes:
        is_optimum: Whether nothing within the bounds nearby is lower.
        gain: How much lower a Newton step expects the loss to get. It is infinite at a saddle.
        positive: The curvature with its negative eigenvalues turned over, to descend by.
        inverse: That of the curvature, over the directions that the data determine.
        is_loose: For each parameter, whether it is part of a direction that they do not, or of an
            asymptote.
        rank: The number of directions that they do.
        downhill: At a saddle, a direction in which the loss bends down. Otherwise zeros.
    """

    is_optimum: tl.Array
    gain: tl.Array
    positive: tl.Array
    inverse: tl.Array
    is_loose: tl.Array
    rank: tl.Array
    downhill: tl.Array

    def of(self, rows: tl.Array) -> "Verdict":
        """Return the verdict on some of the fits."""
        return Verdict(*(array[rows] for array in self))


def examine(problem: Problem, fits: Fits, slope: tl.Array, curvature: tl.Array) -> Verdict:
    """Judge fits by a slope and the curvature, over the parameters that are not fixed."""
    is_fixed = fits.fixed(problem, slope)
    slope, diagonal = slope * ~is_fixed, abs(curvature.diagonal(0, 1, 2))
    units = np.where((diagonal > 0) & (diagonal < np.inf), diagonal, 1) ** -0.5
    scaled = (curvature + curvature.mT) / 2 * units[:, :, None] * units[:, None]
    scaled = np.where(is_fixed[:, :, None] | is_fixed[:, None], np.eye(slope.shape[1]), scaled)
    is_finite = np.isfinite(scaled).all((1, 2))
    values, vectors = np.linalg.eigh(np.where(is_finite.reshape(-1, 1, 1), scaled, 0))
    # A parameter that plays no part must get no rounding errors of the others, which would move it.
    stretched = vectors * (curvature.any(2) / units)[:, :, None]
    directions = vectors * (~is_fixed * units)[:, :, None]

    # Along a curved ridge, what is left of the gradient shows as a slight curvature.
    noise = 10 * np.fmax.reduce(abs(slope * units**2 / fits.point), 1, keepdims=True, initial=0)
    least = noise.clip(1e-13 if problem.is_exact else 1e-7, 1e-7)
    is_firm, is_saddle = values > least, values[:, 0] < -10 * least[:, 0]
    inverse = (directions * np.where(is_firm, 1 / values, 0)[:, None]) @ directions.mT
    gain = (np.vecmat(slope, directions) ** 2 / np.maximum(values, least)).sum(1) / 2
    is_level = gain <= GAIN * fits.scale(np.where(is_fixed, 0, diagonal))
    is_far = abs(np.matvec(inverse, slope)) > _STEP * problem.sizes(fits.point)
    is_sound = is_finite & ~is_saddle
    return Verdict(
        is_sound & is_level & ~is_far.any(1),
        np.where(is_sound, gain, np.inf),
        (stretched * abs(values)[:, None]) @ stretched.mT,
        inverse,
        (np.matvec(vectors**2, ~is_firm) > 1e-8) | is_far & is_level[:, None],
        is_firm.sum(1) - is_fixed.sum(1),
        directions[:, :, 0] * is_saddle[:, None],
    )


def equilibrated(problem: Problem, fit: Fits, units: tl.Array) -> tl.Array:
    """Return powers of two in which each row of one fit's Hessian has a length of about 1.

    This is Ruiz's iteration, with lengths from products with a few random vectors. A loss that
    bends down somewhere keeps its `units`: a network's curvature at the start says little of later.
    """

    def times(ways: tl.Array) -> tl.Array:
        return problem.hessian(fit.point, fit.numbers, ways * found)[0] * found  # type: ignore[no-any-return]

    random, found = np.random.default_rng(0), units
    for _ in range(_SWEEPS):
        products = times(random.standard_normal((_PRODUCTS, len(units))))
        powers = np.log2(np.mean(products**2, 0)) / -4
        found = found * 2 ** np.where(np.isfinite(powers), powers.round(), 0)
    rest = way = products[0]
    for _ in range(_CONJUGATE_STEPS):  # Conjugate gradients soon meet a negative curvature.
        (pushed,), before = times(way[None]), rest @ rest
        if way @ pushed < -1e-6 * (way @ way):
            return units
        rest = rest - before / (way @ pushed) * pushed
        way = rest + rest @ rest / before * way
    return found
