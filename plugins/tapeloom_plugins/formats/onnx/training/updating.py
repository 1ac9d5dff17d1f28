"""Writing what a trainer does with a gradient: accumulating, clipping and updating."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.writing import tensor_type
from tapeloom_plugins.formats.onnx.training import counting
from tapeloom_plugins.formats.onnx.training.calculating import calculate
from tapeloom_plugins.formats.onnx.training.passes import Passes
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.replacing import overriding
from tapeloom_plugins.training.optimizers.adam import Adam, AdamW, Corrected
from tapeloom_plugins.training.optimizers.sgd import SGD, Mix


@attrs.define
class State:
    """The inputs of a file that have defaults.

    Attributes:
        fresh: Reserves a name.
        defaults: Arrays by name.
        following: For those that a step changes, the value behind the output `NAME.next`.
    """

    fresh: Callable[[str], str]
    defaults: dict[str, tl.Array] = attrs.Factory(dict)
    following: dict[str, str] = attrs.Factory(dict)

    def open(self, stem: str, default: Any, dtype: Any) -> str:
        """Add an input, and return its name."""
        self.defaults[name := self.fresh(stem)] = np.asarray(default, dtype)
        return name


class Outcome(NamedTuple):
    """What the passes give: the loss, each loss's weight, and the gradients by parameter."""

    loss: str
    weights: list[str]
    gradients: dict[str, str]


class _Counted(NamedTuple):
    """A method of a built-in optimizer that reads the count, its traceable form, and its result."""

    method: str
    traceable: Callable[..., tuple[Any, ...]]
    result: Callable[..., Any]


_COUNTED: dict[type, _Counted] = {
    **dict.fromkeys((Adam, AdamW), _Counted("corrected", counting.corrected, Corrected)),
    SGD: _Counted("mix", counting.mix, Mix),
}


class Step:
    """The writer of one step's changes to `state`, which has the parameters already."""

    def __init__(
        self, passes: Passes, state: State, trainer: tl.Trainer, saved: tl.Snapshot
    ) -> None:
        self._passes, self._state, self._trainer, self._saved = passes, state, trainer, saved
        self._export = passes.export("step")

    def write(self, outcome: Outcome) -> None:
        """As in `Trainer.step`, a batch that has no weight or is not finite changes nothing."""
        export, state, trainer = self._export, self._state, self._trainer
        add, gradients, kept = export.add, outcome.gradients, dict(self._passes.updates)
        is_due = ""
        if trainer.accumulate > 1:
            gradients, is_due = self._accumulate(outcome, kept)
        square_norm = self._sum("ReduceSumSquare", gradients.values())
        figure = add(
            "Add",
            add("Add", outcome.loss, square_norm),
            self._sum("ReduceSum", self._passes.updates.values()),
        )
        is_finite = add("Less", add("Abs", figure), np.inf)
        counts = add("And", is_finite, add("Greater", self._sum("ReduceSum", outcome.weights), 0))
        if trainer.clip_norm:
            share = add("Div", trainer.clip_norm, add("Add", add("Sqrt", square_norm), 1e-6))
            share = add("Min", share, 1)
            gradients = {name: add("Mul", each, share) for name, each in gradients.items()}
        updates = add("And", counts, is_due) if is_due else counts
        for condition, changes in ((updates, self._update(gradients)), (counts, kept)):
            state.following |= {k: add("Where", condition, new, k) for k, new in changes.items()}

    def _sum(self, reduction: str, values: Iterable[str]) -> str:
        add = self._export.add
        parts = [add(reduction, value, keepdims=0) for value in values]
        return functools.reduce(functools.partial(add, "Add"), parts, self._export.constant(0))

    def _accumulate(self, outcome: Outcome, kept: dict[str, str]) -> tuple[dict[str, str], str]:
        """Return the gradients combined with earlier steps', and whether an update is due."""
        export, state, progress = self._export, self._state, self._trainer.progress
        add, whole, dtype = export.add, export.with_dtype("int64"), export.dtype
        steps = state.open("pending_steps", progress.pending_steps, "int64")
        weight = state.open("pending_weight", progress.pending_weight, dtype)
        kept[steps] = whole.add("Mod", whole.add("Add", steps, 1), self._trainer.accumulate)
        is_due, is_first = whole.add("Equal", kept[steps], 0), whole.add("Equal", steps, 0)
        total = add("Add", weight, outcome.weights[0])
        kept[weight] = add("Where", is_due, 0, total)
        share = add("Where", add("Greater", total, 0), add("Div", outcome.weights[0], total), 0)
        share, combined = add("Where", is_first, 1, share), {}
        is_mean = next(iter(self._trainer.losses.values())).loss.reduction == "mean"
        for name, gradient in outcome.gradients.items():
            default = self._saved["accumulated"].get(name, np.zeros_like(state.defaults[name]))
            earlier = state.open(f"{name}::accumulated", default, dtype)
            change = add("Mul", add("Sub", gradient, earlier), share) if is_mean else gradient
            combined[name] = add("Add", earlier, change)
            kept[earlier] = add("Where", is_due, 0, combined[name])
        return combined, is_due

    def _update(self, gradients: Mapping[str, str]) -> dict[str, str]:
        export, trainer, done = (
            self._export,
            self._trainer,
            self._saved["trainer"]["optimizer_count"],
        )
        updates = self._state.open("updates", done, "int64")
        changes = {updates: export.with_dtype("int64").add("Add", updates, 1)}
        count = export.add("Cast", changes[updates], to=tensor_type(export.dtype))
        factor = export.constant(1)
        if (schedule := trainer.schedule) is not None:
            # The optimizer's count starts again if a run changes it, but the schedule's goes on.
            offset, memory = trainer.progress.updates - done - 1, trainer.progress.schedule
            with self._passes.noting("The schedule"):
                function = counting.factor_of(schedule, memory)
                factor = calculate(
                    export,
                    lambda count: {"factor": function(count + offset)},
                    count,
                    like=schedule.factor,
                )["factor"]
        for key, group in trainer.groups.items():
            stem = "learning_rate" if key == "default" else f"learning_rate.{key}"
            rate = export.add("Mul", self._state.open(stem, group.lr, export.dtype), factor)
            with self._passes.noting(f"The optimizer {type(group.optimizer).__name__}"):
                if group.parameters:
                    own = {name: gradients[name] for name in group.parameters}
                    changes |= self._update_group(group.optimizer, own, rate, count)
        return changes

    def _update_group(
        self, optimizer: tl.Optimizer, gradients: Mapping[str, str], rate: str, count: str
    ) -> dict[str, str]:
        for method in ("start_shared", "update_shared", "for_use"):
            if getattr(type(optimizer), method) is not getattr(tl.Optimizer, method):
                raise tl.UsageError(
                    f"has its own {method}, which cannot be written. Use SGD or Adam."
                )
        counted, numbers = _COUNTED.get(type(optimizer)), {}
        if counted:

            def traced(*arguments: Any) -> dict[str, Any]:
                return {str(k): v for k, v in enumerate(counted.traceable(optimizer, *arguments))}

            numbers = calculate(self._export, traced, rate, count)

        def run(name: str, slots: list[str], lr: Any, count: Any, *arrays: Any) -> dict[str, Any]:
            parameter, gradient, *rest = arrays
            chosen, held = optimizer, dict(zip(slots, rest, strict=False))
            if counted:  # Its `update` then needs the count only to flush denormal numbers.
                result, count = counted.result(*rest[len(slots) :]), 1
                chosen = overriding(optimizer, **{counted.method: lambda *_: result})
            chosen.update(tl.Update(xp, name, parameter, gradient, dict(held), lr, count))
            return {"": parameter, **held}

        changes, dtype = dict[str, str](), self._export.dtype
        for name, gradient in gradients.items():
            default = self._state.defaults[name]
            # The slots of a group with an optimizer of its own are saved as `group/slot`.
            stored = {
                slot: next(
                    arrays[name]
                    for key, arrays in self._saved["optimizer"].items()
                    if name in arrays and f"/{key}".endswith(f"/{slot}")
                )
                for slot in optimizer.start(np, default)
            }
            if any(array.dtype.kind != "f" for array in stored.values()):
                raise tl.UsageError("keeps state that is not floating-point. Use SGD or Adam.")
            names = {"": name} | {
                k: self._state.open(f"{name}::{k}", a, dtype) for k, a in stored.items()
            }
            arrays = [
                (each, () if optimizer.elementwise else self._state.defaults[each].shape)
                for each in names.values()
            ]
            arrays.insert(1, (gradient, arrays[0][1]))
            results = calculate(
                self._passes.export(f"{name}/update"),
                functools.partial(run, name, list(stored)),
                rate,
                count,
                *arrays,
                *numbers.values(),
                like=optimizer.update,
            )
            changes |= {names[slot]: result for slot, result in results.items()}
        return changes
