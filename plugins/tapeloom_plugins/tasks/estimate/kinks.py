"""Feeling around one fit that has stalled, as it does where the loss has a kink or a jump.

No gradient at a kink is small. It is an optimum if some mean of the gradients around it is, and
otherwise the shortest mean points uphill: see Burke, Lewis and Overton (2005), gradient sampling.
"""

import numpy as np

import tapeloom as tl
from tapeloom.extend import import_extra
from tapeloom_plugins.tasks.estimate.descent import ROUNDING, Fits, guessed_diagonal
from tapeloom_plugins.tasks.estimate.probing import tried
from tapeloom_plugins.tasks.estimate.problem import Problem

_PROBE = 1e-6  # The part of its size by which a parameter is moved, to feel for a kink.
_MOST_PROBES, _MOST_NARROWINGS = 40, 4


def feel(problem: Problem, fit: Fits, positive: tl.Array) -> tuple[tl.Array, tl.Array, tl.Array]:
    """Pin what is held at a jump, or at a kink that lies across no other parameter.

    Returns:
        The shortest mean of the gradients, or NaN if that would prove nothing. Newton's step for
        that mean and the curvature `positive`. Which parameters have a kink.
    """
    (point,), (gradient,), rounding = fit.point, fit.gradient, ROUNDING * abs(fit.loss)
    sizes = problem.sizes(point)
    for _ in range(_MOST_NARROWINGS):
        reach = _PROBE * sizes
        around = tried(problem, fit, np.concatenate([np.diag(reach), np.diag(-reach)])[None])
        ends = around.gradient.reshape(2, len(point), -1)
        # A first value may be orders too large. What changes the whole loss is large enough.
        steepest = np.fmax(*abs(ends.diagonal(0, 1, 2)))
        large = (abs(fit.loss) + abs(point) @ np.nan_to_num(steepest)) / steepest
        if not (is_wide := (large > 0) & (10 * large < sizes)).any():
            break
        sizes = np.where(is_wide, large, sizes)
    rises = around.loss.reshape(2, -1) - fit.loss
    jumps = ~(abs(rises) <= 10 * reach * (abs(gradient) + abs(ends.diagonal(0, 1, 2))) + rounding)
    # Whether moving one parameter changes another's slope by more than the curvature could.
    smooth = reach * np.sqrt(positive.diagonal())
    bends = reach * abs(ends[0] - ends[1]) > 10 * np.outer(smooth, smooth) + rounding
    is_rough, is_lowest = bends.diagonal(), ~(rises < 0).any(0)
    is_pressed = (jumps & ~jumps[::-1] & (rises[::-1] > rounding)).any(0)  # Unlike mere noise.
    fit.pinned[0] = is_lowest & (is_pressed | is_rough & (bends.sum(1) == 1))
    slopes = np.concatenate([fit.gradient, around.gradient[around.is_finite & ~jumps.ravel()]])
    try:
        mean, step = _shortest_mean(problem, fit, positive, slopes, reach / _PROBE)
    except (ValueError, RuntimeError):  # The algebra overflowed, which must not end the other fits.
        mean, step = gradient, np.zeros_like(gradient)
    if not bends.any():  # In a smooth, narrow valley, a mean could hide the slope along it.
        mean = gradient
    # Two parameters may be at the same jump, along which the loss may fall.
    return mean if (is_lowest & jumps.any(0)).sum() <= 1 else mean * np.nan, step, is_rough


def _shortest_mean(
    problem: Problem, fit: Fits, positive: tl.Array, slopes: tl.Array, sizes: tl.Array
) -> tuple[tl.Array, tl.Array]:
    """Add to `slopes` the gradient along each step that turns out to meet another kink."""
    nnls = import_extra("scipy.optimize", "estimate", "Estimation").nnls
    (point,), (pinned,) = fit.point, fit.pinned
    floor = 1e-3 * guessed_diagonal(abs(slopes).max(0), sizes) + 1e-8 * positive.diagonal()
    # Lengths are measured by the inverse of the curvature, which is root·rootᵀ.
    root = np.linalg.inv(np.linalg.cholesky(positive + np.diag(np.where(floor, floor, 1)))).T
    # A bound takes up any amount of the slope that presses on it.
    walls = np.vstack(
        [-root[pinned | (point <= problem.low)], root[pinned | (point >= problem.high)]]
    )
    walls /= np.linalg.norm(walls, axis=1, keepdims=True)
    unit, wanted = abs(slopes @ root).max() or 1, np.eye(len(point) + 1)[-1]
    for _ in range(_MOST_PROBES):
        vectors = np.vstack([slopes @ root / unit, walls])
        is_slope = np.arange(len(vectors)) < len(slopes)
        shares = nnls(np.vstack([vectors.T, is_slope]), wanted, maxiter=100 * len(vectors))[0]
        shares /= shares[is_slope].sum()
        mean, step = shares[is_slope] @ slopes, -unit * ~pinned * (root @ (shares @ vectors))
        ahead = tried(problem, fit, _PROBE * step[None, None] / (abs(step / sizes).max() or 1))
        if not (ahead.is_finite and ahead.gradient @ step > mean @ step / 2):
            break
        slopes = np.vstack([slopes, ahead.gradient])
    return mean, step
