"""Trying the loss some way off, where the derivatives at a point say too little."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.estimate.descent import ROUNDING, Fits
from tapeloom_plugins.tasks.estimate.problem import Problem

_LENGTHS = np.outer(4.0 ** np.arange(-13, 3), [1, -1]).reshape(-1, 1)
_MOST_UNUSED = 8  # More are a network's dead units, which are not worth a search each.
_CLOSE = 1e-3  # Within this part of its size, a parameter may be on its way to a bound.


def tried(problem: Problem, fits: Fits, steps: tl.Array) -> Fits:
    """Return where some steps lead, (fits, steps, parameters), with each fit's together."""
    points = (fits.point[:, None] + steps).clip(problem.low, problem.high)
    return Fits.at(problem, fits.numbers.repeat(steps.shape[1]), np.concatenate(points))


def search(problem: Problem, fits: Fits, ways: tl.Array, margin: tl.Array | float = 0) -> tl.Array:
    """Move each fit to the lowest point found along its way. Return which gained over `margin`."""
    has_moved = np.zeros(len(ways), bool)
    if (rows := np.flatnonzero(ways.any(1))).size:
        found, best = tried(problem, fits[rows], _LENGTHS * ways[rows, None]), fits[~has_moved]
        losses = np.where(found.is_finite, found.loss, np.inf).reshape(len(rows), -1)
        best[rows] = found[losses.argmin(1) + len(_LENGTHS) * np.arange(len(rows))]
        has_moved = best.is_finite & (best.loss < fits.loss - margin)
        fits.move(has_moved, best.point, best.loss, best.gradient)
    return has_moved


def leave_plateau(problem: Problem, fits: Fits, is_unused: tl.Array, margin: tl.Array) -> tl.Array:
    """Search along parameters that have no derivatives, as beyond a threshold or at a root of 0."""
    ways = problem.sizes(fits.point) * is_unused * (is_unused.sum(1, keepdims=True) <= _MOST_UNUSED)
    has_moved = np.zeros(len(ways), bool)
    for column in np.flatnonzero(ways.any(0)):
        has_moved |= search(problem, fits, ways * (np.arange(ways.shape[1]) == column), margin)
    return has_moved


def settle_on_bounds(problem: Problem, fits: Fits) -> None:
    """Put on its bound what is as good there. Steps only approach one at which the slope is 0."""
    for bound in (problem.low, problem.high):
        gaps, rounding = abs(fits.point - bound), ROUNDING * abs(fits.loss)
        is_close = (gaps > 0) & (gaps < _CLOSE * problem.sizes(fits.point))
        is_close &= gaps * abs(fits.gradient) < rounding[:, None]
        for column in np.flatnonzero(is_close.any(0)):
            own = fits[rows := is_close[:, column]]
            there = np.where(np.arange(len(bound)) == column, bound, own.point)
            found = Fits.at(problem, own.numbers, there)
            is_level = found.is_finite & (found.loss <= own.loss + rounding[rows])
            own.move(is_level, there, found.loss, found.gradient)
            fits[rows] = own


def has_run_off(problem: Problem, fits: Fits, ways: tl.Array, margin: tl.Array) -> tl.Array:
    """Return which fits have come down an asymptote: the loss is level ahead, but higher behind.

    `ways` are how far they have come in the directions in which the loss is flat.
    """
    ways = ways * np.isinf(np.where(ways > 0, problem.high, problem.low))
    room = abs(np.where(ways > 0, problem.low, problem.high) - fits.point)
    back = np.fmin.reduce(room / abs(ways), 1, keepdims=True, initial=1) * -ways
    rises = np.zeros((len(ways), 2))
    if (rows := np.flatnonzero(ways.any(1))).size:
        found = tried(problem, fits[rows], np.stack([ways, back], 1)[rows])
        rises[rows] = found.loss.reshape(-1, 2) - fits.loss[rows, None]
    return (rises[:, 0] <= margin) & ~(rises[:, 1] <= 1e3 * margin)
