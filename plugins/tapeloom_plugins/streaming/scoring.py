"""Lining a window's targets up with the outputs of a model that strides or lags."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Objective, as_array
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.timing import Steps


def in_whole_hops(
    batch: tl.Batch,
    arrays: list[tl.Array],
    plan: StreamingPlan,
    objective: Objective,
    starts: tl.Array,
    done: int | None = None,
) -> tl.Batch:
    """Return a batch filled up to whole hops, in which only complete outputs are scored.

    Args:
        batch: Its targets are for all of the window's places, or for those that are not blank.
        arrays: Its inputs.
        plan: That of the objective's predictions.
        objective: The losses.
        starts: How many steps each row has had.
        done: If given, the targets are only for what was completed after so many steps.
    """
    steps = plan.steps_in(arrays)
    filled = -(-steps // plan.hop) * plan.hop
    names = [source.name for source in plan.graph.inputs]
    inputs = dict(zip(names, plan.between(arrays, 0, filled), strict=True))
    targeted = [name for name, loss in objective.losses.items() if loss.needs_target]
    targets = _by_loss(batch.targets, targeted)
    weights, masks = (_by_loss(each, objective.losses) for each in (batch.weights, batch.mask))
    for (name, value), output in zip(plan.graph.outputs.items(), plan.outputs, strict=True):
        if not isinstance(output, Steps):
            if filled > steps:
                raise tl.UsageError(
                    f"The loss of {name} scores a window as a whole, so that must be whole hops "
                    f"of {plan.hop} steps, but it has {steps}."
                )
            continue
        axis, places = output.axis, np.arange(int(output.places(filled)))
        blank = np.array([max(output.lag - output.places(start), 0) for start in starts.tolist()])
        first = max(int(blank.min()), plan.completed(output, done or 0))
        count = max(plan.completed(output, steps), first)
        given = targets[name].shape[axis : axis + 1] if name in targets else (count - first,)
        if given != (count - first,):
            if done is not None or not given or not output.places(steps) <= given[0] <= len(places):
                raise tl.UsageError(
                    f"These {steps - (done or 0)} steps give {count - first} steps of {name}, on "
                    f"axis {axis}, but the targets have shape {targets[name].shape}."
                )
            first, count = 0, min(count, given[0])
        scored = (places >= np.maximum(blank, first)[:, None]) & (places < count)
        for table in (targets, weights, masks):
            if name in table and table[name].ndim > axis:
                table[name] = _placed(table[name], axis, first, len(places))
        if not scored.all():
            if axis == 0:
                raise tl.UsageError(f"{name} needs the batch before time, to leave some steps out.")
            shape = (plan.rows_in(arrays), *plan.specs[value].shape[1:axis], len(places))
            scored = np.broadcast_to(np.expand_dims(scored, tuple(range(1, axis))), shape)
            masks[name] = product(scored, masks.get(name))
    return attrs.evolve(batch, inputs=inputs, targets=targets, weights=weights, mask=masks)


def _by_loss(given: Any, names: Iterable[str]) -> dict[str, tl.Array]:
    named = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    return {k: as_array(repr(k), a, keep_mask=True) for k, a in named.items() if a is not None}


def _placed(array: tl.Array, axis: int, first: int, count: int) -> tl.Array:
    """Return an array moved to start at `first` on an axis of `count` places, with zeros around."""
    if (first, array.shape[axis]) == (0, count):
        return array
    result = np.zeros((*array.shape[:axis], count, *array.shape[axis + 1 :]), array.dtype)
    result = np.ma.array(result, mask=False) if np.ma.is_masked(array) else result
    kept = array.swapaxes(0, axis)[: max(count - first, 0)]
    result.swapaxes(0, axis)[first : first + len(kept)] = kept
    return result


def product(left: Any, right: Any) -> Any:
    """Multiply weightings that are lined up by their leading axes. None stands for ones."""
    if left is None or right is None:
        return right if left is None else left
    axes = max(left.ndim, right.ndim)
    left, right = (a.reshape(a.shape + (1,) * (axes - a.ndim)) for a in (left, right))
    return left * right
