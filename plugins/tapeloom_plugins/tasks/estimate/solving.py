"""From starting points to outcomes: descending, judging where that ended, and trying again."""

import contextlib
from collections.abc import Callable

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import import_extra
from tapeloom_plugins.tasks.estimate.curvature import (
    Points,
    Verdict,
    examine,
    pinned_at_kinks,
    typical_sizes,
)
from tapeloom_plugins.tasks.estimate.descent import descend
from tapeloom_plugins.tasks.estimate.problem import Problem
from tapeloom_plugins.tasks.estimate.vectors import pack, unpack

STATUSES = ("cancelled", "converged", "stalled", "iteration limit", "failed", "unchecked")
NOTES = ("", "at lower bound", "at upper bound", "undetermined", "at a kink")
"""Files hold positions in these two, so they may only grow at their ends."""
FEW, _SOME, _MANY = 100, 500, 2000
"""Counts of parameters beyond which a matrix is too costly: at first, to polish, and to judge."""
_RETRIES, _POLISHING_TURNS = 3, 50


@attrs.frozen
class Solver:
    """The solver of a problem, which gives each fit at most `limit` turns."""

    problem: Problem
    limit: int
    sandwich: bool
    stop: Callable[[], bool]

    def blank(self, count: int) -> tl.Array:
        """Return zeroed outcomes: records of float64, in which a status of 0 is work yet to do."""
        size = len(self.problem.start)
        kept = size if size <= (FEW if self.problem.each else _MANY) else 0
        shapes = dict.fromkeys(("point", "errors", "notes"), (size,)) | {"covariance": (kept, kept)}
        numbers = dict.fromkeys(("loss", "status", "iterations", "freedom"), ())
        return np.zeros(count, [(name, float, shape) for name, shape in (shapes | numbers).items()])

    @np.errstate(all="ignore")
    def solve(self, fits: tl.Array, starts: tl.Array) -> tl.Array:
        """Return the outcome of each fit from its start."""
        problem, size, outcomes = self.problem, len(self.problem.start), self.blank(len(fits))
        points = Points.at(problem, fits, starts.copy(), np.zeros(len(fits), int))
        if size <= FEW:
            descend(problem, points, self.limit, self.stop, renew=True)
        else:
            self._by_scipy(points)
        outcomes["errors"] = outcomes["covariance"] = np.nan
        rows, is_optimum = (
            np.flatnonzero(points.is_finite & (size <= _MANY)),
            np.zeros(len(fits), bool),
        )
        for retry in range(_RETRIES + 1):
            rows = rows[points.turns[rows] < self.limit]
            if not rows.size or self.stop():
                break
            verdict = self._judge(judged := points[rows])
            self._note_errors(outcomes, rows, judged, verdict)
            is_optimum[rows], again = verdict.is_optimum, ~verdict.is_optimum
            if retry == _RETRIES or size > _SOME or not again.any():
                break
            new = self._retry(old := judged[again], verdict.downhill[again], renew=retry != 1)
            is_lower, rows = new.loss <= old.loss + 1e-12 * abs(old.loss), rows[again]
            points.turns[rows], rows = new.turns, rows[is_lower]
            points[rows] = new[is_lower]
        reasons = {
            "converged": is_optimum,
            "failed": ~points.is_finite,
            "cancelled": np.full(len(fits), self.stop()),
            "iteration limit": points.turns >= self.limit,
            "unchecked": np.full(len(fits), size > _MANY),
        }
        codes = list(map(STATUSES.index, reasons))
        outcomes["status"] = np.select([*reasons.values()], codes, STATUSES.index("stalled"))
        outcomes["point"] = point = np.where(points.is_finite[:, None], points.point, np.nan)
        outcomes["loss"] = np.where(points.is_finite, points.loss, np.nan)
        outcomes["iterations"] = points.turns
        is_cut = (points.turns >= self.limit) & ~is_optimum  # It has moved since it was judged.
        outcomes["errors"][is_cut] = outcomes["covariance"][is_cut] = np.nan
        outcomes["notes"][is_cut] = 0
        outcomes["notes"][point >= problem.high] = NOTES.index("at upper bound")
        outcomes["notes"][point <= problem.low] = NOTES.index("at lower bound")
        return outcomes

    def _judge(self, points: Points) -> Verdict:
        """Return the verdict, after pinning what has stalled at a kink."""
        problem = self.problem
        if problem.is_least_squares:
            curvature = 2 * problem.outer_product("residuals", points.point, points.fits)
        else:
            curvature = problem.hessian(points.point, points.fits)
        points.pinned[...] = False
        verdict = examine(problem, points, curvature)
        if (rows := np.flatnonzero(~verdict.is_optimum)).size:
            points.pinned[rows] = pinned_at_kinks(problem, points[rows], curvature[rows])
            verdict = examine(problem, points, curvature)
        # JᵀJ cannot tell a saddle. A descent ends on one only by a symmetry, or by never moving.
        is_suspect = verdict.is_loose.any(1) | (points.turns <= 2)
        if (
            rows := np.flatnonzero(verdict.is_optimum & is_suspect & problem.is_least_squares)
        ).size:
            hessian = problem.hessian(points.point[rows], points.fits[rows])
            downhill = examine(problem, points[rows], hessian).downhill
            verdict.downhill[rows], verdict.is_optimum[rows] = downhill, ~downhill.any(1)
            verdict.gain[rows[downhill.any(1)]] = np.inf
        return verdict

    def _retry(self, old: Points, downhill: tl.Array, *, renew: bool) -> Points:
        """Descend again, after a nudge off any saddle."""
        problem = self.problem
        reach = (abs(downhill) / typical_sizes(problem, old.point)).max(1, keepdims=True)
        nudge = np.where((reach > 0) & ~old.pinned, 1e-3 * downhill / reach, 0)
        ahead, behind = ((old.point + x).clip(problem.low, problem.high) for x in (nudge, -nudge))
        is_free = (ahead == old.point + nudge).all(1, keepdims=True)
        new = Points.at(problem, old.fits, np.where(is_free, ahead, behind), old.turns)
        new.pinned, is_large = old.pinned, len(problem.start) > FEW  # Large fits come singly.
        limit = min(self.limit, old.turns[0] + _POLISHING_TURNS) if is_large else self.limit
        descend(problem, new, limit, self.stop, renew=renew)
        return new

    def _note_errors(
        self, outcomes: tl.Array, rows: tl.Array, points: Points, verdict: Verdict
    ) -> None:
        """Fill in the errors at each optimum, and where kinks stop a fit within an error of one."""
        problem, point, fits, inverse = self.problem, points.point, points.fits, verdict.inverse
        freedom, dispersion = np.full(len(rows), np.inf), np.ones(len(rows))
        if problem.is_least_squares:
            freedom = problem.count(point, fits) - verdict.rank
            dispersion = 2 * points.loss / freedom
        is_close = verdict.gain < np.minimum(dispersion / 2, abs(points.loss) / 100)
        is_known, covariance = (
            (verdict.is_optimum | is_close)[:, None],
            inverse * dispersion[:, None, None],
        )
        if self.sandwich:
            covariance = inverse @ problem.outer_product("losses", point, fits) @ inverse
        is_loose = is_known & (verdict.is_loose | (freedom <= 0)[:, None])
        has_none = (
            ~is_known | is_loose | points.pinned | (point <= problem.low) | (point >= problem.high)
        )
        covariance = np.where(has_none[:, :, None] | has_none[:, None], np.nan, covariance)
        kept, codes = (
            outcomes["covariance"].shape[1],
            map(NOTES.index, ("at a kink", "undetermined")),
        )
        outcomes["covariance"][rows] = covariance[:, :kept, :kept]
        outcomes["errors"][rows] = np.sqrt(covariance.diagonal(0, 1, 2))
        outcomes["notes"][rows] = np.select([points.pinned, is_loose], list(codes))
        outcomes["freedom"][rows] = freedom

    def _by_scipy(self, points: Points) -> None:
        """Move one fit by L-BFGS-B, whose work and memory follow the number of parameters."""
        optimize, problem = import_extra("scipy.optimize", "estimate", "Estimation"), self.problem
        # Powers of two, so that a point on a bound stays exactly on it. Weights keep their own.
        runs = unpack(points.point[0], problem.shapes).values()
        sizes = pack(np.full(np.shape(run), abs(run).max(initial=0) or 1) for run in runs)
        units = 2.0 ** (8 * np.round(np.log2(sizes) / 8))

        def evaluate(scaled: tl.Array) -> tuple[float, tl.Array]:
            trial = Points.at(problem, points.fits, (scaled * units)[None], points.turns + 1)
            points.turns += 1
            if trial.is_finite[0] and trial.loss[0] <= points.loss[0]:
                points[np.zeros(1, int)] = trial
            if self.stop() or points.turns[0] >= self.limit:
                raise StopIteration
            ceiling = points.loss[0] + abs(points.loss[0]) + 1
            if trial.is_finite[0] and trial.loss[0] < 1e6 * abs(ceiling):
                return trial.loss[0], trial.gradient[0] * units
            return ceiling, np.zeros_like(units)  # Its line search cannot shorten a step from ∞.

        if points.is_finite[0]:
            bounds = optimize.Bounds(problem.low / units, problem.high / units)
            options = {"maxiter": self.limit, "maxfun": self.limit, "ftol": 1e-15, "gtol": 0}
            with contextlib.suppress(StopIteration):
                first = points.point[0] / units
                optimize.minimize(
                    evaluate, first, (), "L-BFGS-B", True, bounds=bounds, options=options
                )
