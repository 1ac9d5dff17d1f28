"""What a trainer does with a gradient, as expressions: accumulating, clipping and updating."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom.internal import clipping_factor
from tapeloom_plugins.formats.onnx.training.forward import Forward
from tapeloom_plugins.formulas.expressions import (
    Expression,
    constant,
    dependents,
    held_as,
    in_order,
    leaf,
    make,
    substitute,
)
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.operations import cast
from tapeloom_plugins.formulas.tracer import Tracer, tracer
from tapeloom_plugins.formulas.updates import COUNT, RATE, trace_number, trace_update

# ONNX Runtime has these only for float32.
_SINGLE = "cos tan arcsin arccos arctan arctan2 sinh cosh arcsinh arccosh arctanh erf"


class State:
    """The inputs of a file that have defaults.

    Attributes:
        defaults: Arrays by name.
        following: For those that a step changes, the output `NAME.next`.
    """

    def __init__(self, forward: Forward, parameters: dict[str, tl.Array]) -> None:
        self._forward, self.defaults = forward, parameters
        self.following: dict[str, Expression] = {}

    def __getitem__(self, name: str) -> Tracer:
        array = self.defaults[name]
        return Tracer(self._forward.given(name, tl.Spec(array.shape, array.dtype)))

    def open(self, stem: str, default: ArrayLike, dtype: DTypeLike) -> str:
        """Add an input, and return its name."""
        self.defaults[name := self._forward.draft.fresh(stem)] = np.asarray(default, dtype)
        return name


class Outcome(NamedTuple):
    """What a batch gives: the loss, each loss's weight, the gradients, and their squared norm."""

    loss: Tracer
    weights: list[Tracer]
    gradients: dict[str, Tracer]
    square_norm: Tracer


class Step:
    """The maker of one step's changes to `state`, which has the parameters already."""

    def __init__(self, forward: Forward, state: State, trainer: tl.Trainer) -> None:
        self._forward, self._state, self._trainer = forward, state, trainer
        self._saved, self._dtype = take_snapshot(trainer), trainer.model.dtype

    def take(self, outcome: Outcome) -> None:
        """As in `Trainer.step`, a batch that has no weight or is not finite changes nothing."""
        state, trainer, gradients = self._state, self._trainer, outcome.gradients
        statistics = {name: Tracer(each) for name, each in self._forward.updates.items()}
        kept, is_due, square_norm = dict(statistics), tracer(True), outcome.square_norm
        if trainer.accumulate > 1:
            gradients, is_due = self._accumulate(outcome, kept)
            square_norm = total_of(each * each for each in gradients.values())
        is_finite = xp.isfinite(outcome.loss + square_norm + total_of(statistics.values()))
        counts = is_finite & (total_of(outcome.weights) > 0)
        share = trace_number(
            clipping_factor, self._dtype, trainer.clip_norm, square_norm.expression
        )
        changes = self._update({name: each * Tracer(share) for name, each in gradients.items()})
        for condition, new in ((counts & is_due, changes), (counts, kept)):
            state.following |= {k: xp.where(condition, new[k], state[k]).expression for k in new}

    def _accumulate(
        self, outcome: Outcome, kept: dict[str, Tracer]
    ) -> tuple[dict[str, Tracer], Tracer]:
        """Return the gradients combined with earlier steps', and whether an update is due."""
        state, trainer, combined = self._state, self._trainer, {}
        steps = state.open("pending_steps", trainer.progress.pending_steps, "int64")
        weight = state.open("pending_weight", trainer.progress.pending_weight, self._dtype)
        kept[steps] = (state[steps] + 1) % trainer.accumulate
        is_due, total = xp.equal(kept[steps], 0), state[weight] + outcome.weights[0]
        kept[weight] = xp.where(is_due, 0, total)
        share = xp.where(state[steps] == 0, 1, xp.where(total > 0, outcome.weights[0] / total, 0))
        is_mean = next(iter(trainer.losses.values())).loss.reduction == "mean"
        for name, gradient in outcome.gradients.items():
            default = self._saved["accumulated"].get(name, np.zeros_like(state.defaults[name]))
            earlier = state[key := state.open(f"{name}::accumulated", default, self._dtype)]
            combined[name] = earlier + ((gradient - earlier) * share if is_mean else gradient)
            kept[key] = xp.where(is_due, 0, combined[name])
        return combined, is_due

    def _update(self, gradients: Mapping[str, Tracer]) -> dict[str, Tracer]:
        state, trainer, done = self._state, self._trainer, self._saved["trainer"]["optimizer_count"]
        updates = state.open("updates", done, "int64")
        changes, factor = {updates: state[updates] + 1}, constant(1.0)
        with self._forward.noting("The schedule"):
            # The optimizer's count starts again if a run changes it, but the schedule's goes on.
            factor = self._factor(state[updates] + (trainer.progress.updates - done))
        for key, group in trainer.groups.items():
            stem = "learning_rate" if key == "default" else f"learning_rate.{key}"
            rate = state[state.open(stem, group.lr, self._dtype)] * Tracer(factor)
            numbers = {RATE: rate.expression, COUNT: changes[updates].expression}
            with self._forward.noting(f"The optimizer {type(group.optimizer).__name__}"):
                for name in group.parameters:
                    changes |= self._update_one(group.optimizer, name, gradients[name], numbers)
                    if bounds := trainer.parameters.bounds.get(name):
                        changes[name] = xp.clip(
                            changes[name], *(end.astype(float) for end in bounds)
                        )
        return changes

    def _factor(self, update: Tracer) -> Expression:
        if (schedule := self._trainer.schedule) is None:
            return constant(1.0)
        last: tl.Schedule = schedule
        while type(last) is tl.schedules.WarmUp:
            last = tl.Schedule.resolve(last.then)
        if type(last).observe is not tl.Schedule.observe:
            raise tl.UsageError(
                f"has a {type(last).__name__}, which follows a history that a file does not have. "
                "Set trainer.schedule = None, and feed the file its learning_rate."
            )
        memory = self._trainer.progress.schedule
        return trace_number(schedule.factor, self._dtype, update.expression, memory)

    def _update_one(
        self,
        optimizer: tl.Optimizer,
        name: str,
        gradient: Tracer,
        numbers: Mapping[Expression, Expression],
    ) -> dict[str, Tracer]:
        """Return a parameter and its slots after an update, by the names of their inputs."""
        for method in ("start_shared", "update_shared", "for_use"):
            if getattr(type(optimizer), method) is not getattr(tl.Optimizer, method):
                raise tl.UsageError(
                    f"has its own {method}, which cannot be written. Use SGD or Adam."
                )
        state, inputs, slots = self._state, {"parameter": name}, {}
        for slot in optimizer.start(np, state.defaults[name]):
            # The slots of a group with an optimizer of its own are saved as `group/slot`.
            stored = next(
                arrays[name]
                for key, arrays in self._saved["optimizer"].items()
                if name in arrays and f"/{key}".endswith(f"/{slot}")
            )
            inputs[f"slot {slot}"] = state.open(f"{name}::{slot}", stored, stored.dtype)
            slots[slot] = tl.Spec(stored.shape, stored.dtype)
        spec = tl.Spec(gradient.shape, self._dtype)
        traced = trace_update(optimizer, name, spec, slots, self._dtype)
        arrays = {k: state[v].expression for k, v in inputs.items()} | {
            "gradient": gradient.expression
        }
        known = {leaf(k, x.shape, x.dtype): x for k, x in arrays.items()}
        moving = dependents(traced.values(), known.__contains__)
        counted = dependents(traced.values(), numbers.__contains__) - moving
        edge = {*traced.values(), *(x for node in moving for x in node.operands)} & counted
        known |= {k: _in_float64(x) for k, x in substitute({x: x for x in edge}, numbers).items()}
        after = substitute(traced, known)
        return {inputs[key]: Tracer(each) for key, each in after.items()}


def _in_float64(x: Expression) -> Expression:
    """Return what follows from the rate and the count alone, worked out as Python would.

    In float32, 1 - βᵗ would lose half of its digits.
    """
    wide: dict[Expression, Expression] = {}
    for node in in_order([x]):
        operands, dtype = [wide[each] for each in node.operands], held_as(node.dtype, "float64")
        if node.operation == "leaf":
            wide[node] = cast(node, dtype)
        elif node.operation in _SINGLE.split():
            single = [cast(operand, np.dtype("float32")) for operand in operands]
            wide[node] = cast(make(node.operation, single, node.shape, single[0].dtype), dtype)
        else:
            wide[node] = make(node.operation, operands, node.shape, dtype, node.setting)
    return cast(wide[x], x.dtype)


def total_of(arrays: Iterable[Tracer]) -> Tracer:
    """Return the sum of all their elements."""
    return tracer(sum((array.sum() for array in arrays), 0.0))
