"""A bounded quasi-Newton method, for many fits side by side.

Each fit has a matrix B for the curvature, and tries the step s that solves (B + λD)·s = -g within
its bounds, as in Levenberg and Marquardt's method. D is about the diagonal of B, so the units of a
parameter do not matter. A step that fails, or at which the model overflows, raises λ and so gets
shorter. B follows the gradients by BFGS.

A *turn* is one evaluation of every fit that is still going. No fit's numbers depend on another's.
"""

from collections.abc import Callable

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.estimate.problem import Problem

ROUNDING = 1e-12  # A smaller relative change of the loss is measured by the gradients.
_RESOLUTION = 1e-15  # A smaller relative gain brings a fit to rest.
_NEAR = 2e-2  # Within this part of its size, a parameter may go all the way to a bound.
_LEAST_DAMPING, _SLIGHT_DAMPING, FIRST_DAMPING = 1e-13, 1e-6, 1e-2


@attrs.define(slots=False)
class Fits:
    """Where some fits stand. Every array has them on its first axis.

    Attributes:
        pinned: The parameters that stay at a jump or a kink, as the loss rises on both sides.
        damping: λ.
        failures: How many steps in a row have failed.
        patience: How many more steps B serves for. One whose gain it misjudged counts as four.
        idle: How many descents in a row have gained next to nothing.
    """

    numbers: tl.Array
    point: tl.Array
    loss: tl.Array
    gradient: tl.Array
    pinned: tl.Array
    damping: tl.Array
    turns: tl.Array
    failures: tl.Array
    patience: tl.Array
    idle: tl.Array

    @staticmethod
    def at(problem: Problem, numbers: tl.Array, point: tl.Array) -> "Fits":
        """Return fits that start at these points."""
        pinned, damping = np.zeros(point.shape, bool), np.full(len(point), FIRST_DAMPING)
        counts = np.zeros((4, len(point)), int)
        return Fits(numbers, point, *problem.loss(point, numbers), pinned, damping, *counts)

    @property
    def is_finite(self) -> tl.Array:
        """Whether each one's loss and gradient are."""
        return np.isfinite(self.loss + self.gradient.sum(1))  # type: ignore[no-any-return]

    def __getitem__(self, rows: tl.Array | slice) -> "Fits":
        return Fits(*[array[rows] for array in vars(self).values()])

    def __setitem__(self, rows: tl.Array, other: "Fits") -> None:
        for name, array in vars(other).items():
            getattr(self, name)[rows] = array

    def move(self, where: tl.Array, point: tl.Array, loss: tl.Array, gradient: tl.Array) -> None:
        """Let some of the fits take these new values."""
        np.copyto(self.loss, loss, where=where)
        np.copyto(self.point, point, where=where[:, None])
        np.copyto(self.gradient, gradient, where=where[:, None])

    def held(self, problem: Problem) -> tl.Array:
        """Return which parameters are pinned or on a bound."""
        return self.pinned | (self.point <= problem.low) | (self.point >= problem.high)

    def fixed(self, problem: Problem, slope: tl.Array) -> tl.Array:
        """Return which parameters are pinned, or are pressed on a bound by this slope."""
        low, high = self.point <= problem.low, self.point >= problem.high
        return self.pinned | low & (high | (slope > 0)) | high & (slope < 0)

    def scale(self, diagonal: tl.Array) -> tl.Array:
        """Return what a change of the loss is small against. It is not 0 where a fit is perfect."""
        return abs(self.loss) + 1e-14 * np.vecdot(diagonal, self.point**2)  # type: ignore[no-any-return]


def guessed_diagonal(gradient: tl.Array, sizes: tl.Array) -> tl.Array:
    """Return the curvature at which a step would change the steepest parameter by its size."""
    return abs(gradient * sizes).max(-1, keepdims=True) / sizes**2  # type: ignore[no-any-return]


def descend(
    problem: Problem, fits: Fits, curvature: tl.Array, limit: int, stop: Callable[[], bool]
) -> None:
    """Move fits downhill until each is at rest, is out of patience or has had `limit` turns."""
    going, places = fits, np.arange(len(curvature))
    while len(places) and not stop():
        is_over = _turn(problem, going, curvature) | (going.patience <= 0) | (going.turns >= limit)
        if is_over.all():
            break
        if is_over.any():
            fits[places[is_over]], left = going[is_over], np.flatnonzero(~is_over)
            going, curvature, places = going[left], curvature[left], places[left]
    if going is not fits:
        fits[places] = going


def _turn(problem: Problem, fits: Fits, curvature: tl.Array) -> tl.Array:
    """Try one step in each fit, and return which of them are at rest."""
    point, gradient = fits.point, fits.gradient
    diagonal, sizes = curvature.diagonal(0, 1, 2), problem.sizes(point)
    # The floor keeps a parameter on which the loss barely depends from being thrown far away.
    metric = np.maximum(diagonal, 1e-2 * guessed_diagonal(gradient, sizes))
    trial = _trial(problem, fits, curvature, np.where(metric > 0, metric, 1), sizes)
    step, (loss, slope) = trial - point, problem.loss(trial, fits.numbers)
    pushed, change, scale = np.matvec(curvature, step), slope - gradient, fits.scale(diagonal)
    bend, downhill = np.vecdot(step, pushed), -np.vecdot(gradient, step)
    rise, expected, gain = np.vecdot(change, step), abs(downhill - bend / 2), fits.loss - loss
    gain = np.where(abs(gain) <= ROUNDING * scale, downhill - rise / 2, gain)
    ratio = np.where(np.isfinite(loss + rise), gain / expected, np.nan)
    is_good, is_tiny = ratio > 1e-4, ~(expected > _RESOLUTION * scale)
    is_resting = is_tiny & ((fits.damping <= _SLIGHT_DAMPING) | (fits.failures > 0))

    # A step that went badly wrong misleads B, but is just what shows a kink to a fit that is idle.
    if (learns := (fits.patience > 1) & ((ratio > -10) | (fits.idle > 0))).any():
        _learn(curvature, change, pushed, np.where(learns, rise, np.nan), bend)
    eased = fits.damping * np.maximum(np.where(fits.failures, 0.5, 0.1), 1 - (2 * ratio - 1) ** 3)
    felt = np.fmax(fits.damping, bend / np.vecdot(step, metric * step) / 2)
    damping = np.where(is_good, eased, felt * 2.0 ** (fits.failures + 1))
    fits.damping = np.where(is_tiny, 0, damping).clip(_LEAST_DAMPING, 1e100)
    fits.failures = np.where(is_good | is_tiny, 0, fits.failures + 1)
    fits.patience -= (is_good & ~is_resting) * np.where(abs(ratio - 1) > 0.1, 4, 1)
    fits.turns += 1
    fits.move(is_good, trial, loss, slope)
    return is_resting  # type: ignore[no-any-return]


def _trial(
    problem: Problem, fits: Fits, curvature: tl.Array, metric: tl.Array, sizes: tl.Array
) -> tl.Array:
    """Return the next points. They go half of the way to a bound at most: models may fail there."""
    units = np.ldexp(1.0, np.frexp(metric)[1] // -2)  # Powers of two, to land exactly on a bound.
    damped = curvature + (fits.damping[:, None] * metric)[:, None] * np.eye(len(problem.start))
    matrix, pull = damped * units[:, :, None] * units[:, None], -fits.gradient * units
    room = np.array([problem.low - fits.point, problem.high - fits.point])
    low, high = np.where(abs(room) < _NEAR * sizes, room, room / 2) / units
    step = _within(matrix, pull, low, high, fits.fixed(problem, fits.gradient), np.zeros(low.shape))
    return (fits.point + step * units).clip(problem.low, problem.high)  # type: ignore[no-any-return]


def _within(
    matrix: tl.Array, pull: tl.Array, low: tl.Array, high: tl.Array, held: tl.Array, step: tl.Array
) -> tl.Array:
    """Solve matrix·s = pull, with s = `step` where `held`. What meets a limit first is held too."""
    system = np.where(held[:, :, None], np.eye(pull.shape[1]), matrix)
    wanted = np.linalg.solve(system, np.where(held, step, pull)[..., None])[..., 0]
    wanted = np.where(held | ~np.isfinite(wanted), step, wanted)
    allowed: tl.Array = wanted.clip(low, high)
    if (crosses := allowed != wanted).any():
        shares, rows = np.where(crosses, allowed / wanted, 1), crosses.any(1)
        held = held | (shares == shares.min(1, keepdims=True))
        allowed[rows] = _within(*(x[rows] for x in (matrix, pull, low, high, held, allowed)))
    return allowed


def _learn(
    curvature: tl.Array, change: tl.Array, pushed: tl.Array, rise: tl.Array, bend: tl.Array
) -> None:
    """Update B by BFGS, with Powell's damping, which keeps it positive. A `rise` of NaN does not.

    For a step s, `change` is that of the gradient, y. `pushed` is B·s, `rise` sᵀy and `bend` sᵀB·s.
    """
    share = np.where(rise < 0.2 * bend, 0.8 * bend / (bend - rise), 1)[:, None]
    added = (share * change + (1 - share) * pushed) / np.sqrt(np.maximum(rise, 0.2 * bend))[:, None]
    taken = pushed / np.sqrt(np.where(bend > 0, bend, np.inf))[:, None]
    update = added[:, :, None] * added[:, None] - taken[:, :, None] * taken[:, None]
    curvature += np.where(np.isfinite(np.vecdot(added, added))[:, None, None], update, 0)
