"""Taking the steps between two events of `fit` in one call of compiled code."""

import math
import time
from collections.abc import Callable, Iterable

import numpy as np

import tapeloom as tl
from tapeloom.internal import Totals, added, compiled_steps, state_of
from tapeloom_plugins.formulas.contracts import is_built_in
from tapeloom_plugins.training.metrics.classes import ClassMetric
from tapeloom_plugins.training.sources.arrays import Epoch

_SECONDS = 0.02  # That one call should take, as neither Ctrl-C nor `stop` is seen during it.
_MOST_BYTES = 2**19  # Of batches that wait, so that they are still in the cache.
_EVERY_STEP = "should_stop", "on_gradients", "on_step", "on_settled"


def listens(callback: tl.Callback, event: str, *idle: type[tl.Callback]) -> bool:
    """Whether a callback's method for an event is not the base's, nor that of an `idle` class."""
    function = getattr(getattr(callback, event), "__func__", None)
    return all(function is not getattr(cls, event) for cls in (tl.Callback, *idle))


def intervals(callbacks: Iterable[tl.Callback]) -> list[int]:
    """Return the numbers of steps at whose multiples the callbacks must be told of a step."""
    found = []
    for callback in callbacks:
        idle: list[type[tl.Callback]] = [tl.callbacks.EarlyStopping, tl.callbacks.Cancellation]
        if callback.resumes and isinstance(callback, tl.callbacks.Checkpoints):
            idle.append(tl.callbacks.Checkpoints)
            found += [callback.every] if callback.every else []
        found += [1] * any(listens(callback, event, *idle) for event in _EVERY_STEP)
    return found


def take_steps(trainer: tl.Trainer, epoch: Epoch, most: float, note: Callable[[int], None]) -> int:
    """Take up to `most` steps from the run's position, and return how many.

    That is 0 where the next one has to be taken alone. `note` is told the number with the rest of
    the run's state, and so even if an interrupt comes. It may be told twice.
    """
    state, steps = state_of(trainer), compiled_steps(trainer)
    shortcut, objective, progress = state.runner.shortcut, state.runner.objective, state.progress
    if not (steps and shortcut and shortcut.takes_rows) or shortcut.carrier:
        return 0
    data, size = objective.arrange(epoch.source.data), epoch.source.batch_size
    for array, feed in zip(data, shortcut.feeds, strict=False):
        kind = ((size, *array.shape[1:]), array.dtype) if array is not None else (None, None)
        if kind != (feed.shape, feed.dtype) or hasattr(array, "mask"):
            return 0
    if data[-1] is not None or data[-2] is not None or state.kept.get("average"):
        return 0
    metrics = (metric for each in objective.metrics.values() for metric in each.values())
    if any(_may_fail(metric, data[-3]) for metric in metrics):
        return 0  # It would be measured too late to stop the run at its step.
    buffers, outputs = [feed.buffer for feed in shortcut.feeds], shortcut.binding.outputs
    room = _MOST_BYTES // sum(each.nbytes for each in (*buffers, *outputs) if each is not None)
    left = epoch.source.count // size - progress.position
    if (count := int(min(most, left, room, math.ceil(_SECONDS / shortcut.seconds)))) < 1:
        return 0

    started = time.perf_counter()
    rows = epoch.rows(progress.position, count)
    batches = [None if array is None else _taken(array, rows) for array in data]
    with np.errstate(all="ignore"):
        stacks = [
            np.ascontiguousarray(batch, buffer.dtype).reshape(count, *buffer.shape)
            for batch, buffer in zip(batches, buffers, strict=False)
            if buffer is not None
        ]
    results = [np.empty((count, *output.shape), output.dtype) for output in outputs]
    first, updates, done = progress.steps, progress.updates, state.updater.count
    totals, scale = progress.totals, objective.ordered_terms[0].scale
    factors = np.ones(count)
    if schedule := trainer.schedule:
        factors[:] = [schedule.factor(updates + at, progress.schedule) for at in range(count)]
    rates = np.outer(factors, state.updater.rates(1.0))

    def add_up(taken: int) -> Totals:
        """Return the totals after so many steps, which round as those of single steps do."""
        if not objective.metrics:
            sums = np.vstack([totals or [0.0, 0.0], results[0][:taken]]).cumsum(0)
            return list(sums[-1].tolist())
        found = totals
        with np.errstate(all="ignore"):
            for at, loss in enumerate(results[0][:taken].tolist()):
                arrays = [a if a is None else a[at * size : (at + 1) * size] for a in batches]
                measured = objective.measure(np, [result[at, ...] for result in results], arrays)
                found = added(found, loss + measured)
        return found

    def commit() -> int:
        if taken := int(steps.taken[0]):
            progress.steps, progress.updates = first + taken, updates + taken
            state.updater.count = done + taken
            note(taken)
            progress.totals = add_up(taken)
        state.half_done = False
        return taken

    steps.taken[0] = 0
    try:
        state.begin_change()
        steps.take([*stacks, *results], rates, done + 1, scale, trainer.clip_norm)
        taken = commit()
    except BaseException:  # Nearly every Ctrl-C lands here, just after whole steps.
        commit()
        raise
    shortcut.seconds = (time.perf_counter() - started) / max(taken, 1)
    return taken


def _may_fail(metric: tl.Metric, targets: tl.Array) -> bool:
    """Whether a metric may refuse the values of a batch whose shapes it has taken before."""
    return not is_built_in(type(metric)) or (isinstance(metric, ClassMetric) and targets.ndim > 1)


def _taken(array: tl.Array, rows: tl.Array | slice) -> tl.Array:
    """`take` is several times faster than an index, but it would copy a strided array whole."""
    is_quick = isinstance(rows, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
    return array.take(rows, 0) if is_quick else array[rows]  # type: ignore[arg-type]
