"""A bounded quasi-Newton method, for many fits side by side.

Each fit has a matrix B for the curvature, and tries the step s that solves (B + λD)·s = -g within
its bounds, as in Levenberg and Marquardt's method. D is about the diagonal of B, so the units of a
parameter do not matter. A step that fails, or at which the model overflows, raises λ and so gets
shorter. B follows the gradients by BFGS, and every few steps starts again from exact derivatives:
2·JᵀJ for least squares, and otherwise the Hessian with its eigenvalues made positive.

A turn is one evaluation of every fit that is still going. No fit's numbers depend on another's.
"""

from collections.abc import Callable

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.estimate.curvature import (
    Points,
    loss_scale,
    made_positive,
    typical_sizes,
)
from tapeloom_plugins.tasks.estimate.problem import Problem

_RESOLUTION = 1e-15  # A smaller relative gain ends a descent.
_WINDOW, _CREEPING = 50, 1e-7  # So does a smaller one over so many turns.
_ROUNDING = 1e-12  # A smaller relative change of the loss is measured by the gradients.
_STRIDE, _NEAR = 0.5, 2e-2  # Parts of the way to a bound, and of a parameter's size.
_LEAST_DAMPING, _SLIGHT_DAMPING, _FIRST_DAMPING = 1e-13, 1e-6, 1e-2


@attrs.define
class _Going(Points):
    """Fits under way: with their places among all, B, λ, B's age, and their latest failures."""

    places: tl.Array
    curvature: tl.Array
    damping: tl.Array
    age: tl.Array
    failures: tl.Array


def descend(
    problem: Problem, points: Points, limit: int, stop: Callable[[], bool], *, renew: bool
) -> None:
    """Move `points` downhill until they gain no more or have had `limit` turns.

    Without `renew`, B is seldom exact. BFGS alone does better where the loss has kinks.
    """
    places, size = np.flatnonzero(points.is_finite & (points.turns < limit)), len(problem.start)
    period = (1 + size // 8 if problem.is_least_squares else size) if renew else 10 * size + 20
    going = _Going(
        **attrs.asdict(points[places], recurse=False),
        places=places,
        curvature=np.empty((len(places), size, size)),
        damping=np.full(len(places), _FIRST_DAMPING),
        age=np.full(len(places), period),
        failures=np.zeros(len(places), int),
    )
    turn, marks = 0, points.loss.copy()
    while len(going.places) and not stop():
        if (old := np.flatnonzero(going.age >= period)).size:
            going.curvature[old] = _exact_curvature(problem, going.point[old], going.fits[old])
            going.age[old] = 0
        is_over = _turn(problem, going, learn=period > 1, haste=4 if renew else 1)
        is_over |= going.turns >= limit
        if (turn := turn + 1) % _WINDOW == 0:  # Among kinks, steps can get nowhere for ever.
            is_over |= marks[going.places] - going.loss <= _CREEPING * abs(going.loss)
            marks[going.places] = going.loss
        if is_over.any():
            points[going.places[is_over]] = going[is_over]
            going = going[~is_over]
    points[going.places] = going


def _exact_curvature(problem: Problem, point: tl.Array, fits: tl.Array) -> tl.Array:
    if not problem.is_least_squares:
        return made_positive(problem.hessian(point, fits))
    found = 2 * problem.outer_product("residuals", point, fits)
    return np.where(np.isfinite(found).all((1, 2), keepdims=True), found, 0)


def _turn(problem: Problem, going: _Going, *, learn: bool, haste: int) -> tl.Array:
    """Try one step in each fit, and return which of them can gain no more.

    B is updated if they `learn`, and grows older by `haste` where it foretold a step badly.
    """
    point, gradient, curvature = going.point, going.gradient, going.curvature
    diagonal, sizes = curvature.diagonal(0, 1, 2), typical_sizes(problem, point)
    # The floor keeps a parameter on which the loss barely depends from being thrown far away.
    metric = np.maximum(diagonal, 1e-2 * abs(gradient * sizes).max(1, keepdims=True) / sizes**2)
    trial = _trial(problem, going, np.where(metric > 0, metric, 1), sizes)
    step, (loss, slope) = trial - point, problem.loss(trial, going.fits)
    pushed = np.matvec(curvature, step)
    bend, downhill = np.vecdot(step, pushed), -np.vecdot(gradient, step)
    scale, change = loss_scale(going.loss, point, diagonal), slope - gradient
    rise, expected, gain = np.vecdot(change, step), downhill - bend / 2, going.loss - loss
    gain = np.where(abs(gain) <= _ROUNDING * scale, downhill - rise / 2, gain)
    is_finite = np.isfinite(loss + rise)
    is_good = is_finite & (expected > 0) & (gain > 1e-4 * expected)
    is_tiny = ~(abs(expected) > _RESOLUTION * scale)
    is_over = is_tiny & ((going.damping <= _SLIGHT_DAMPING) | (going.failures > 0))

    if learn:
        _learn(curvature, change, pushed, rise, bend, is_finite & (gain > -10 * abs(expected)))
    eased = going.damping * np.maximum(
        np.where(going.failures, 0.5, 0.1), 1 - (2 * gain / expected - 1) ** 3
    )
    felt = np.fmax(going.damping, bend / np.vecdot(step, metric * step) / 2)
    damping = np.where(is_good, eased, felt * 2.0 ** (going.failures + 1))
    going.damping = np.where(is_tiny, _LEAST_DAMPING, damping).clip(_LEAST_DAMPING, 1e100)
    going.failures = np.where(is_good | is_tiny, 0, going.failures + 1)
    going.loss = np.where(is_good, loss, going.loss)
    going.point = np.where(is_good[:, None], trial, point)
    going.gradient = np.where(is_good[:, None], slope, gradient)
    is_surprising = abs(gain / expected - 1) > 0.1
    going.age += is_good * np.where(is_surprising, haste, 1)
    going.turns += 1
    return is_over  # type: ignore[no-any-return]


def _trial(problem: Problem, going: _Going, metric: tl.Array, sizes: tl.Array) -> tl.Array:
    """Return the next points. A parameter stops where it meets its limit, and the others adapt.

    The limit is half of the way to a bound, until that is near: models often fail there.
    """
    point, units, identity = going.point, metric**-0.5, np.eye(len(problem.start))
    low, high = (
        np.where(abs(bound - point) < _NEAR * sizes, bound, point + _STRIDE * (bound - point))
        for bound in (problem.low, problem.high)
    )
    matrix = going.curvature * units[:, :, None] * units[:, None]
    matrix += going.damping[:, None, None] * identity
    trial, is_held, pull = point.copy(), going.fixed(problem), -going.gradient * units
    rows: tl.Array | slice = slice(None)
    while True:
        held, reached, start = is_held[rows], trial[rows], point[rows]
        moves = np.where(held, (reached - start) / units[rows], pull[rows])
        steps = np.linalg.solve(
            np.where(held[:, :, None], identity, matrix[rows]), moves[..., None]
        )
        wanted = start + steps[..., 0] * units[rows]
        wanted = np.where(held | ~np.isfinite(wanted), reached, wanted)
        allowed = wanted.clip(low[rows], high[rows])
        if not (crosses := allowed != wanted).any():
            trial[rows] = wanted
            return trial
        shares = np.where(crosses, (allowed - reached) / (wanted - reached), 1)
        share = shares.min(1, keepdims=True)
        is_first = crosses & (shares == share)
        partway = (reached + share * (wanted - reached)).clip(low[rows], high[rows])
        trial[rows] = np.where(is_first | (share == 1), allowed, partway)
        is_held[rows] |= is_first
        rows = np.arange(len(point))[rows][crosses.any(1)]


def _learn(
    curvature: tl.Array,
    change: tl.Array,
    pushed: tl.Array,
    rise: tl.Array,
    bend: tl.Array,
    is_trusted: tl.Array,
) -> None:
    """Update B by BFGS, with Powell's damping, which keeps it positive.

    For a step s, `change` is that of the gradient, y. `pushed` is B·s, `rise` sᵀy and `bend` sᵀB·s.
    """
    share = np.where(rise < 0.2 * bend, 0.8 * bend / (bend - rise), 1)[:, None]
    added = (share * change + (1 - share) * pushed) / np.sqrt(np.maximum(rise, 0.2 * bend))[:, None]
    for sign, vector in ((1, added), (-1, pushed / np.sqrt(bend)[:, None])):
        vector = np.where((is_trusted & np.isfinite(np.vecdot(vector, vector)))[:, None], vector, 0)
        curvature += vector[:, :, None] * (sign * vector[:, None])
