"""From starting points to outcomes, in rounds: judge by the exact curvature, and descend from it.

That is the Hessian, or 2·JᵀJ for least squares. A round is a few steps. If they gain next to
nothing, the next round feels for kinks and saddles, and is long, since BFGS alone does better among
kinks. If that gains nothing either, the fit has stalled.
"""

import contextlib
from collections.abc import Callable

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import import_extra
from tapeloom_plugins.tasks.estimate import kinks, probing
from tapeloom_plugins.tasks.estimate.curvature import GAIN, Verdict, equilibrated, examine
from tapeloom_plugins.tasks.estimate.descent import FIRST_DAMPING, Fits, descend, guessed_diagonal
from tapeloom_plugins.tasks.estimate.problem import Problem
from tapeloom_plugins.tasks.estimate.vectors import pack, unpack

STATUSES = ("cancelled", "converged", "stalled", "iteration limit", "failed", "unchecked")
NOTES = ("", "at lower bound", "at upper bound", "undetermined", "at a kink")
"""Files hold positions in these two, so they may only grow at their ends."""
FEW, _SOME, _MANY = 100, 500, 2000
"""Counts of parameters beyond which a matrix is too costly: at first, to polish, and to judge."""
_POLISHING = 50  # The patience of a fit that SciPy has brought near its optimum.
_HANDFUL = 8  # Beyond so many, the first steps are not worth a Hessian.
_SLOW, _STALLED = 1e-7, 1e-9  # Relative gains that are next to nothing, in a short or long round.


@attrs.frozen
class Solver:
    """The solver of a problem, which gives each fit at most `limit` turns."""

    problem: Problem
    limit: int
    sandwich: bool
    stop: Callable[[], bool]

    @property
    def _kept(self) -> int:
        """The size of the covariance matrix in an outcome."""
        size = len(self.problem.start)
        return size if size <= (FEW if self.problem.each else _MANY) else 0

    def blank(self, count: int) -> tl.Array:
        """Return zeroed outcomes: records of float64, in which a status of 0 is work yet to do."""
        size, kept = len(self.problem.start), self._kept
        shapes = dict.fromkeys(("point", "errors", "notes"), (size,)) | {"covariance": (kept, kept)}
        numbers = dict.fromkeys(("loss", "status", "iterations", "freedom"), ())
        return np.zeros(count, [(name, float, shape) for name, shape in (shapes | numbers).items()])

    @np.errstate(all="ignore")
    def solve(self, numbers: tl.Array, starts: tl.Array) -> tl.Array:
        """Return the outcome of each fit from its start."""
        problem, size, outcomes = self.problem, len(self.problem.start), self.blank(len(numbers))
        outcomes[["point", "errors", "covariance", "loss"]] = np.nan
        outcomes["status"] = STATUSES.index("failed")
        fits = Fits.at(problem, numbers, starts)
        fits = fits[places := np.flatnonzero(fits.is_finite)]
        if size > FEW and places.size:
            self._by_scipy(fits)
            fits.idle += 2 * (size > _SOME)
        elif size > _HANDFUL and not problem.is_least_squares:
            guess = guessed_diagonal(fits.gradient, problem.sizes(fits.point))
            fits.patience += 4 * size
            descend(problem, fits, guess[:, None] * np.eye(size), self.limit, self.stop)
            fits.patience[:], fits.damping[:] = 0, FIRST_DAMPING
        while places.size:
            outcomes["point"][places], outcomes["loss"][places] = fits.point, fits.loss
            outcomes["iterations"][places], ending = fits.turns, "cancelled" * self.stop()
            if not ending and (is_cut := fits.turns >= self.limit).any():
                outcomes["status"][places[is_cut]] = STATUSES.index("iteration limit")
                fits, places = fits[~is_cut], places[~is_cut]
            elif ending or size > _MANY:
                outcomes["status"][places] = STATUSES.index(ending or "unchecked")
                break
            else:
                fits, places = self._round(fits, places, outcomes)
        outcomes["notes"][outcomes["point"] >= problem.high] = NOTES.index("at upper bound")
        outcomes["notes"][outcomes["point"] <= problem.low] = NOTES.index("at lower bound")
        return outcomes

    def _round(self, fits: Fits, places: tl.Array, outcomes: tl.Array) -> tuple[Fits, tl.Array]:
        """Conclude the fits that are over. Move the others, and return them with their places."""
        problem, size = self.problem, len(self.problem.start)
        verdict, steps, is_rough = self._judge(fits)
        is_settled = (fits.patience > 0) | (verdict.gain <= 1e-17 * abs(fits.loss))
        if (is_over := verdict.is_optimum & is_settled | (fits.idle > 1)).any():
            ended = fits[is_over], verdict.of(is_over), is_rough[is_over]
            for name, values in self._concluded(*ended).items():
                outcomes[name][places[is_over]] = values
            left = np.flatnonzero(~is_over)
            fits, verdict, steps, places = fits[left], verdict.of(left), steps[left], places[left]
        before, is_idle = fits.loss.copy(), fits.idle > 0
        for ways in (steps, verdict.downhill) if is_idle.any() else ():
            probing.search(problem, fits, ways * (is_idle & ~verdict.is_optimum)[:, None])
        fits.damping[is_idle], fits.failures[:] = FIRST_DAMPING, 0
        short = 1 + size // 8 if problem.is_least_squares else 2 * size
        fits.patience[:] = np.where(is_idle, 40 * size + 80, short) if size <= FEW else _POLISHING
        descend(problem, fits, verdict.positive, self.limit, self.stop)
        is_slow = before - fits.loss <= np.where(is_idle, _STALLED, _SLOW) * abs(before)
        fits.idle = np.where(is_slow | (size > FEW), fits.idle + 1, 0)
        return fits, places

    def _judge(self, fits: Fits) -> tuple[Verdict, tl.Array, tl.Array]:
        """Return the verdict, and among kinks a step downhill and the parameters that have one."""
        probing.settle_on_bounds(problem := self.problem, fits)
        if problem.is_least_squares:
            curvature = 2 * problem.outer_product("residuals", fits.point, fits.numbers)
        else:
            curvature = problem.hessian(fits.point, fits.numbers)
        verdict, is_flat = examine(problem, fits, fits.gradient, curvature), ~curvature.any((1, 2))
        slopes, steps = fits.gradient.copy(), np.zeros(fits.point.shape)
        is_rough = np.zeros(steps.shape, bool)
        fits.idle = np.maximum(fits.idle, is_flat)
        is_stuck = (fits.idle > 0) & (is_flat | ~verdict.is_optimum) | fits.pinned.any(1)
        if len(problem.start) <= FEW and is_stuck.any():
            for row in np.flatnonzero(is_stuck):
                felt = kinks.feel(problem, fits[row : row + 1], verdict.positive[row])
                slopes[row], steps[row], is_rough[row] = felt
            verdict = examine(problem, fits, slopes, curvature)
            # Where a search found no way down a saddle, kinks or bounds are in the way.
            is_blocked = verdict.downhill.any(1) & (fits.idle > 1)
            if (is_sharp := (is_rough | fits.held(problem)) & is_blocked[:, None]).any():
                curvature = np.where(is_sharp[:, :, None] | is_sharp[:, None], 0, curvature)
                verdict = examine(problem, fits, slopes, curvature)
        is_fixed = fits.fixed(problem, slopes)
        if ((is_held := fits.held(problem)) != is_fixed).any():  # The slope at a bound may be 0.
            known = examine(problem, attrs.evolve(fits, pinned=is_held), slopes, curvature)
            verdict = verdict._replace(inverse=known.inverse, rank=known.rank)
        # A loss that is level in every way has met an underflow, or has no data.
        verdict.is_optimum[is_flat & ~(is_rough | is_fixed).any(1)] = False
        # JᵀJ cannot tell a saddle. A descent ends on one only by a symmetry, or by never moving.
        is_suspect = verdict.is_optimum & (verdict.is_loose.any(1) | (fits.turns <= 2))
        if problem.is_least_squares and is_suspect.any():
            own = fits[is_suspect]
            hessian = problem.hessian(own.point, own.numbers)
            verdict.downhill[is_suspect] = examine(
                problem, own, slopes[is_suspect], hessian
            ).downhill
        is_wrong = verdict.downhill.any(1)
        verdict.is_optimum[is_wrong], verdict.gain[is_wrong] = False, np.inf
        if (is_loose := verdict.is_loose & verdict.is_optimum[:, None]).any():
            margin = GAIN * fits.scale(abs(curvature.diagonal(0, 1, 2)))
            come = (fits.point - problem.start) * ~is_fixed
            come = is_loose * (come - np.matvec(verdict.inverse, np.matvec(curvature, come)))
            verdict.is_optimum[probing.has_run_off(problem, fits, come, margin)] = False
            has_moved = probing.leave_plateau(problem, fits, is_loose & ~curvature.any(2), margin)
            verdict.is_optimum[has_moved], fits.idle[has_moved] = False, 0
        return verdict, steps, is_rough

    def _concluded(self, fits: Fits, verdict: Verdict, is_rough: tl.Array) -> dict[str, tl.Array]:
        """Return the outcomes. There are errors at an optimum, and within one error of it."""
        problem, point, numbers, inverse = self.problem, fits.point, fits.numbers, verdict.inverse
        freedom, dispersion = np.full(len(point), np.inf), np.ones(len(point))
        if problem.is_least_squares:
            freedom = problem.count(point, numbers) - verdict.rank
            dispersion = 2 * fits.loss / freedom
        covariance = inverse * dispersion[:, None, None]
        if self.sandwich:  # The gradients add up to 0, so too few of them would give errors of 0.
            freedom[problem.count(point, numbers) <= verdict.rank] = 0
            covariance = inverse @ problem.outer_product("losses", point, numbers) @ inverse
        is_close = verdict.gain <= np.fmin(dispersion / 2, abs(fits.loss) / 100)
        is_known = (verdict.is_optimum | is_close)[:, None]
        is_loose = is_known & (verdict.is_loose | (freedom <= 0)[:, None])
        has_one = is_known & ~is_loose & ~fits.held(problem)
        covariance = np.where(has_one[:, :, None] & has_one[:, None], covariance, np.nan)
        at_kink, undetermined = map(NOTES.index, ("at a kink", "undetermined"))
        return {
            "point": point,
            "errors": np.sqrt(covariance.diagonal(0, 1, 2)),
            "covariance": covariance[:, : self._kept, : self._kept],
            "notes": np.where(fits.pinned | is_loose & is_rough, at_kink, is_loose * undetermined),
            "status": np.where(verdict.is_optimum, *map(STATUSES.index, ("converged", "stalled"))),
            "freedom": freedom,
        }

    def _by_scipy(self, fit: Fits) -> None:
        """Move one fit by L-BFGS-B, whose work and memory follow the number of parameters."""
        optimize, problem = import_extra("scipy.optimize", "estimate", "Estimation"), self.problem
        # Powers of two, so that a point on a bound stays exactly on it. Weights keep their own.
        runs = unpack(fit.point[0], problem.shapes).values()
        sizes = pack(np.full(np.shape(run), abs(run).max(initial=0) or 1) for run in runs)
        units = 2.0 ** (8 * np.round(np.log2(sizes) / 8))
        units = units if problem.is_recurrent else equilibrated(problem, fit, units)

        def evaluate(scaled: tl.Array) -> tuple[float, tl.Array]:
            trial = Fits.at(problem, fit.numbers, (scaled * units)[None])
            is_lower = trial.is_finite & (trial.loss <= fit.loss)
            fit.move(is_lower, trial.point, trial.loss, trial.gradient)
            fit.turns += 1
            if self.stop() or fit.turns[0] >= self.limit:
                raise StopIteration
            ceiling = fit.loss[0] + abs(fit.loss[0]) + 1
            if trial.is_finite[0] and trial.loss[0] < 1e6 * abs(ceiling):
                return trial.loss[0], trial.gradient[0] * units
            return ceiling, np.zeros_like(units)  # Its line search cannot shorten a step from ∞.

        first, bounds = (
            fit.point[0] / units,
            optimize.Bounds(problem.low / units, problem.high / units),
        )
        options = {"maxiter": self.limit, "maxfun": self.limit, "ftol": 1e-15, "gtol": 0}
        with contextlib.suppress(StopIteration):
            optimize.minimize(evaluate, first, (), "L-BFGS-B", True, bounds=bounds, options=options)
