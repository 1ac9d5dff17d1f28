"""What the curvature at a point says: whether it is an optimum, and how well it is determined."""

import itertools
from typing import NamedTuple, Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.estimate.problem import Problem

_GAIN = 1e-8  # At an optimum, a Newton step would lower the loss by less than this part of it.
_PROBE = 1e-6  # The part of its size by which a parameter is moved, to feel for a kink.
_STEP = 1e-3  # It would move no parameter by this part of its size, as it does along an asymptote.


@attrs.define
class Points:
    """Where some fits stand, after so many turns. Every array has them on its first axis.

    A parameter is `pinned` at a kink or a jump of the loss, which rises on both sides of it.
    """

    fits: tl.Array
    point: tl.Array
    loss: tl.Array
    gradient: tl.Array
    turns: tl.Array
    pinned: tl.Array

    @staticmethod
    def at(problem: Problem, fits: tl.Array, point: tl.Array, turns: tl.Array) -> "Points":
        """Return fits that stand at these points."""
        return Points(fits, point, *problem.loss(point, fits), turns, np.zeros(point.shape, bool))

    @property
    def is_finite(self) -> tl.Array:
        """Whether each one's loss and gradient are."""
        return np.isfinite(self.loss + self.gradient.sum(1))  # type: ignore[no-any-return]

    def fixed(self, problem: Problem) -> tl.Array:
        """Return which parameters are pinned, or press on a bound."""
        low, high = self.point <= problem.low, self.point >= problem.high
        return self.pinned | low & (high | (self.gradient > 0)) | high & (self.gradient < 0)

    def __getitem__(self, rows: tl.Array) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in attrs.fields(type(self))))

    def __setitem__(self, rows: tl.Array, other: "Points") -> None:
        for field in attrs.fields(Points):
            getattr(self, field.name)[rows] = getattr(other, field.name)


class Verdict(NamedTuple):
    """Each fit's, on the first axis.

    Attributes:
        is_optimum: Whether nothing within the bounds nearby is lower.
        gain: How much lower a Newton step expects the loss to get. It is infinite at a saddle,
            and along an asymptote.
        inverse: That of the curvature, over the directions that the data determine.
        is_loose: For each parameter, whether it is part of a direction that they do not.
        rank: The number of directions that they do.
        downhill: At a saddle, a direction in which the loss bends down. Otherwise zeros.
    """

    is_optimum: tl.Array
    gain: tl.Array
    inverse: tl.Array
    is_loose: tl.Array
    rank: tl.Array
    downhill: tl.Array


def typical_sizes(problem: Problem, point: tl.Array) -> tl.Array:
    """Return what would be a large change of each parameter, to judge by its values and bounds."""
    sizes, width = np.maximum(abs(point), abs(problem.start)), problem.high - problem.low
    unknown = np.where((width > 0) & (width < np.inf), width, 1)
    return np.where(problem.start == 0, np.maximum(sizes, unknown), sizes)  # type: ignore[no-any-return]


def loss_scale(loss: tl.Array, point: tl.Array, diagonal: tl.Array) -> tl.Array:
    """Return what a change of the loss is small against. It is not 0 where a fit is perfect."""
    return abs(loss) + 1e-14 * np.vecdot(abs(diagonal), point * point)  # type: ignore[no-any-return]


def _eigen(matrix: tl.Array) -> tuple[tl.Array, tl.Array, tl.Array]:
    """Return units in which the diagonal is ±1, and the eigenvalues and vectors in those."""
    diagonal = abs(matrix.diagonal(0, 1, 2))
    units = np.where(diagonal > 0, diagonal, 1) ** -0.5
    scaled = (matrix + matrix.mT) / 2 * units[:, :, None] * units[:, None]
    return units, *np.linalg.eigh(np.where(np.isfinite(scaled), scaled, 0))


def made_positive(hessian: tl.Array) -> tl.Array:
    """Return Hessians with their negative eigenvalues turned over."""
    units, values, vectors = _eigen(hessian)
    # A parameter that plays no part must get no rounding errors of the others, which would move it.
    vectors = vectors * (hessian.any(2) / units)[:, :, None]
    found = (vectors * abs(values)[:, None]) @ vectors.mT
    return np.where(np.isfinite(found).all((1, 2), keepdims=True), found, 0)


def pinned_at_kinks(problem: Problem, points: Points, curvature: tl.Array) -> tl.Array:
    """Return the parameters at a jump of the loss, or at a kink that lies across no other.

    A kink across several may lead downhill, though none of them does alone.
    """
    size, probes = len(problem.start), _PROBE * typical_sizes(problem, points.point)
    is_lowest, is_rough, jumps = np.ones_like(points.pinned), *np.zeros((2, *probes.shape), bool)
    for at, sign in itertools.product(range(size), (1, -1)):
        trial = (points.point + sign * probes * (np.arange(size) == at)).clip(
            problem.low, problem.high
        )
        step, rise = (
            (trial - points.point)[:, at],
            problem.loss(trial, points.fits)[0] - points.loss,
        )
        surprise = (
            abs(rise - points.gradient[:, at] * step) - 10 * abs(curvature[:, at, at]) * step**2
        )
        is_rough[:, at] |= surprise > 1e-13 * abs(points.loss)
        jumps[:, at] |= surprise > 10 * _PROBE * abs(points.loss)
        is_lowest[:, at] &= rise >= 0
    return is_lowest & (jumps | is_rough & (is_rough.sum(1, keepdims=True) == 1))  # type: ignore[no-any-return]


def examine(problem: Problem, points: Points, curvature: tl.Array) -> Verdict:
    """Judge points by their curvature, over the parameters that are not fixed."""
    point, loss, gradient, is_fixed = (
        points.point,
        points.loss,
        points.gradient,
        points.fixed(problem),
    )
    gradient, is_aside = np.where(is_fixed, 0, gradient), is_fixed[:, :, None] | is_fixed[:, None]
    scale = loss_scale(loss, point, np.where(is_fixed, 0, curvature.diagonal(0, 1, 2)))
    curvature = np.where(is_aside, np.eye(point.shape[1]), curvature)
    units, values, vectors = _eigen(curvature)

    # Along a curved ridge, what is left of the gradient shows as a slight curvature.
    noise = 10 * np.fmax.reduce(abs(gradient * units**2 / point), 1, keepdims=True, initial=0)
    least = noise.clip(1e-13, 1e-7) if problem.is_exact else np.full_like(noise, 1e-7)
    is_firm, along = values > least, np.vecmat(gradient * units, vectors)
    vectors_in_units = vectors * units[:, :, None]
    inverse = (vectors_in_units * np.where(is_firm, 1 / values, 0)[:, None]) @ vectors_in_units.mT
    gain = (along**2 / np.maximum(values, least)).sum(1) / 2
    step = abs(np.matvec(inverse, gradient)) / typical_sizes(problem, point)
    is_saddle = values[:, 0] < -10 * least[:, 0]
    is_adrift = (gain <= _GAIN * scale) & (step.max(1) > _STEP)
    # A fit that has run on until its loss is level in every way has only met an underflow.
    is_adrift |= (points.turns > 2) & ~curvature.any((1, 2))
    gain = np.where(np.isfinite(curvature).all((1, 2)) & ~is_saddle & ~is_adrift, gain, np.inf)
    return Verdict(
        (gain <= _GAIN * scale) & (points.pinned.sum(1) <= 1),
        gain,
        np.where(is_aside, 0, inverse),
        np.where(is_firm[:, None], 0, vectors**2).sum(2) > 1e-8,
        is_firm.sum(1) - is_fixed.sum(1),
        np.where(is_saddle[:, None], vectors_in_units[:, :, 0], 0),
    )
