"""`estimate`: dividing the fits into blocks, among ranks, and choosing each one's best start."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, checked, import_extra, registry
from tapeloom_plugins.tasks.estimate.checkpoints import Folder
from tapeloom_plugins.tasks.estimate.items import need_items
from tapeloom_plugins.tasks.estimate.problem import Problem
from tapeloom_plugins.tasks.estimate.result import Estimate
from tapeloom_plugins.tasks.estimate.solving import FEW, STATUSES, Solver
from tapeloom_plugins.tasks.shared.cancelling import was_cancelled
from tapeloom_plugins.training.callbacks.cancellation import Cancellation
from tapeloom_plugins.training.callbacks.progress_bar import Bar, ProgressBar

_FIRST_BLOCK, _LARGEST_BLOCK = 64, 8192
_BLOCK_SECONDS = 5.0  # About as much work as a crash can lose.
_BLOCK_ELEMENTS = 2**22  # In one matrix for each of a block's fits.


def estimate(
    model: tl.Model,
    loss: object,
    data: object,
    *,
    each: bool = False,
    restarts: int = 0,
    sandwich: bool = False,
    max_iterations: int = 1000,
    callbacks: Sequence[tl.Callback] = (),
    checkpoints: str | os.PathLike[str] | None = None,
    strategy: Strategy | str | None = None,
) -> Estimate:
    """Find the parameters that minimise a loss, and their standard errors. `model` stays as it is.

    Args:
        model: Its present values are the start. Parameters with `trainable=False` keep theirs.
        loss: As a trainer takes it, but added up over the items. `"mse"` means least squares, and
            any other loss is each item's negative log-likelihood.
        data: As `Trainer.fit` takes it.
        each: Fit every row by itself. Every result then has a first axis of rows.
        restarts: How many more starts to try. They follow from the model's seed.
        sandwich: Give errors that hold even if the likelihood, or the equal variance, is wrong.
        max_iterations: The most evaluations of the loss from one start.
        callbacks: A `ProgressBar`, a `Cancellation`, or both.
        checkpoints: A folder that keeps finished fits. The same call then skips those.
        strategy: How processes share the fits and starts, such as `"mpi"`.

    Raises:
        NonFiniteError: If the loss is not finite at any start. With `each`, that row is marked.
    """
    import_extra("scipy.special", "estimate", "Estimation")
    callbacks = checked("callbacks", callbacks, tuple[ProgressBar | Cancellation, ...])
    if isinstance(strategy, str):
        strategy = registry.find("strategies", strategy)()
    strategy = checked("strategy", strategy, Strategy | None) or Strategy()
    assert isinstance(strategy, Strategy)
    with strategy.together():
        strategy.place(checked("The model to estimate", model, tl.Model).backend)
        problem = Problem(model, loss, data, each=checked("each", each, bool))
        if checked("sandwich", sandwich, bool):
            need_items(problem.objective, "The sandwich")
        limit = checked("max_iterations", max_iterations, tl.Positive[int])
        solver = Solver(problem, limit, sandwich, functools.partial(was_cancelled, callbacks))
        starts = _starts(problem, checked("restarts", restarts, tl.NonNegative[int]))
        folder = None if checkpoints is None else Folder(checkpoints, solver, starts)
        outcomes = solver.blank(len(problem.fits) * len(starts))
        outcomes = strategy.lead(lambda: folder.read(outcomes)) if folder else outcomes
        is_shown = strategy.rank == 0 and any(isinstance(x, ProgressBar) for x in callbacks)
        done = int(np.count_nonzero(outcomes["status"]))
        bar = Bar(total=len(outcomes), initial=done, unit="fit") if is_shown else None
        with contextlib.nullcontext() if bar is None else bar:
            _solve_all(solver, starts, outcomes, strategy, folder, bar)
    best = _best(outcomes.reshape(len(problem.fits), len(starts)))
    if not each and STATUSES[int(best["status"][0])] == "failed":
        raise tl.NonFiniteError(
            "The loss or its gradient is not finite at the start. Check the data for NaN, which a "
            "mask can leave out, or give other first values or restarts=."
        )
    saved = {name: best[name].copy() if each else best[name][0].copy() for name in best.dtype.names}  # type: ignore[union-attr]
    return Estimate._of(model, saved, problem.shapes)


@np.errstate(all="ignore")
def _starts(problem: Problem, restarts: int) -> tl.Array:
    """Return the model's own start, and others: anywhere between two bounds, or else around it."""
    start, low, high = problem.start, problem.low, problem.high
    is_wide, bound = (low > 0) & (high > 100 * low), np.where(low > -np.inf, low, high)
    sizes, found = problem.sizes(start), [start]
    gap = np.where(start == bound, np.where(low > -np.inf, sizes, -sizes), start - bound)
    for number in range(restarts):
        random = np.random.default_rng([problem.model.seed, number])
        share, noise = random.random(len(start)), random.standard_normal(len(start))
        between = np.where(is_wide, low * (high / low) ** share, low + (high - low) * share)
        around = np.where(np.isfinite(bound), bound + gap * np.exp(noise), start + sizes * noise)
        found.append(np.where(high - low < np.inf, between, around).clip(low, high))
    return np.array(found)


def _solve_all(
    solver: Solver,
    starts: tl.Array,
    outcomes: tl.Array,
    strategy: Strategy,
    folder: Folder | None,
    bar: Bar | None,
) -> None:
    """Fill in the outcomes that are still to do, in blocks that take a few seconds each."""
    problem, count = solver.problem, len(starts)
    jobs = (problem.fits[:, None] * count + np.arange(count)).ravel()
    jobs, parameters = jobs[outcomes["status"][jobs] == 0], len(problem.start)
    largest = (
        problem.workers
        if parameters > FEW
        else min(_LARGEST_BLOCK, _BLOCK_ELEMENTS // parameters**2)
    )
    size = min(_FIRST_BLOCK, largest)
    for name in ("point", "errors", "covariance", "loss"):
        outcomes[name][jobs] = np.nan
    while len(jobs):
        began, (block, jobs) = time.monotonic(), np.split(jobs, [size * strategy.size])
        found, own = solver.blank(len(block)), strategy.shard(len(block))
        found[own] = _in_threads(solver, block[own] // count, starts[block[own] % count])
        strategy.sum(found.view(np.float64))
        outcomes[block], finished = found, block[found["status"] != 0]
        if folder and finished.size:
            strategy.lead(functools.partial(folder.write, finished, outcomes[finished]))
        if bar is not None:
            bar.update(len(finished))
        if strategy.any(solver.stop()):
            break
        is_quick = not strategy.any(time.monotonic() - began > _BLOCK_SECONDS / 4)
        size = min(size * 4, largest) if is_quick else size


def _in_threads(solver: Solver, fits: tl.Array, starts: tl.Array) -> tl.Array:
    """Solve a block. Each thread takes some of its fits all the way, the solver's part included."""
    problem, is_over = solver.problem, threading.Event()
    fewest = 1 if len(problem.start) > FEW else _FIRST_BLOCK
    workers = max(1, min(problem.workers, len(fits) // fewest))

    def solve(rows: tl.Array) -> tl.Array:
        own = attrs.evolve(
            solver, problem=problem.share(workers), stop=lambda: is_over.is_set() or solver.stop()
        )
        return own.solve(fits[rows], starts[rows])

    first, *others = np.array_split(np.arange(len(fits)), workers)
    with ThreadPoolExecutor(workers) as pool:
        try:
            found = pool.map(solve, others)
            return np.concatenate([solve(first), *found])
        finally:
            is_over.set()  # After an error or Ctrl-C, the pool need not be waited for.


def _best(outcomes: tl.Array) -> tl.Array:
    """Return each fit's lowest outcome. Of those that are equal to rounding, one that converged."""
    losses, is_optimum = outcomes["loss"], outcomes["status"] == STATUSES.index("converged")
    ranks = np.where(np.isnan(losses), np.inf, losses - 1e-8 * abs(losses) * is_optimum)
    best: tl.Array = outcomes[np.arange(len(outcomes)), ranks.argmin(1)]
    is_cut_short = (outcomes["status"] == 0).any(1)
    best["status"][is_cut_short] = STATUSES.index("cancelled")
    return best
