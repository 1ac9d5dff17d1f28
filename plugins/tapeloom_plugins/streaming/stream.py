"""Running a model a step or a chunk at a time, with its state kept between calls."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom.internal import Data, as_array, cached
from tapeloom_plugins.streaming.lengths import lengths_of, without_lengths
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.planning import plan_streaming
from tapeloom_plugins.streaming.running import ChunkRunner, check_state
from tapeloom_plugins.streaming.specs import at_length, origins
from tapeloom_plugins.streaming.timing import LATEST, TIME, Steps, Timing

_PENDING = ".pending"  # After an input's name: its steps that are not yet a whole hop.
_HELD = ".latest"  # After an output's name: what it stays at until more steps complete another.
_plans: weakref.WeakKeyDictionary[tl.Model, StreamingPlan] = weakref.WeakKeyDictionary()


class Stream(tl.Stream):
    """A runner of whole hops, with the steps that are left over from the chunks so far."""

    def __init__(self, model: tl.Model) -> None:
        self.model = model
        if model not in _plans:
            _plans[model] = _plan_unpadded(model.graph, model.dtype)
        self._plan = plan = _plans[model]
        times = zip(plan.graph.inputs, plan.input_axes, strict=True)
        if all(axis is None or isinstance(source.shape[axis], int) for source, axis in times):
            raise tl.UsageError(
                "A stream needs an input of shape (batch, time, ...) with time free."
            )
        self._lengths = {s.name for s in model.graph.inputs} - {s.name for s in plan.graph.inputs}
        self._runner = ChunkRunner(model, plan)
        self._pending: dict[str, tl.Array] = {}
        self._latest: dict[str, tl.Array] = {}
        outputs = zip(plan.graph.outputs, plan.outputs, strict=True)
        self._held = {k: k + _HELD for k, timing in outputs if timing == LATEST and plan.hop > 1}
        self._again: Callable[[tl.Array], tl.Array] | None = None  # Repeats the last call.
        self._call: object = None  # Whether that was a `step`, and its input's shape and dtype.

    @cached
    def _padded(self) -> StreamingPlan:
        """The plan for chunks that come with their lengths. Its state is alike."""
        return plan_streaming(self.model.graph, self.model.dtype)

    def _plan_for(self, inputs: object) -> StreamingPlan:
        has_lengths = isinstance(inputs, Mapping) and not self._lengths.isdisjoint(inputs)
        return self._padded if has_lengths else self._plan

    def step(self, inputs: Data) -> Any:
        again = self._again
        if (
            again
            and type(inputs) is np.ndarray
            and self._call == (True, inputs.shape, inputs.dtype)
        ):
            return again(inputs)
        plan = self._plan_for(inputs)
        arrays = plan.graph.arrange(inputs)
        for position, axis in enumerate(plan.input_axes):
            if axis is not None and arrays[position].ndim >= axis:
                arrays[position] = np.expand_dims(arrays[position], axis)
        results = list(map(_without_time, self._results(plan, arrays), plan.outputs))
        return self._noted(plan, inputs, results, is_step=True)

    def feed(self, inputs: Data) -> Any:
        again = self._again
        if (
            again
            and type(inputs) is np.ndarray
            and self._call == (False, inputs.shape, inputs.dtype)
        ):
            return again(inputs)
        plan = self._plan_for(inputs)
        results = self._results(plan, plan.graph.arrange(inputs))
        return self._noted(plan, inputs, results, is_step=False)

    def _noted(
        self, plan: StreamingPlan, inputs: Data, results: list[Any], *, is_step: bool
    ) -> Any:
        """Return a call's results as the caller gets them, and keep what a call like it needs."""
        if len(results) > 1:
            return dict(zip(plan.graph.outputs, results, strict=True))
        if plan.repeats and type(inputs) is np.ndarray and not self._pending:
            self._again = self._runner.repeater(inputs, results[0], self._latest)
            self._call = is_step, inputs.shape, inputs.dtype
        return results[0]

    def _results(self, plan: StreamingPlan, arrays: list[tl.Array]) -> list[Any]:
        steps, self._again = plan.steps_in(arrays), None
        if not (steps and plan.is_plain) or self._pending:
            return self._by_hops(plan, arrays, steps)
        results = self._runner.run(plan, arrays, steps)
        if LATEST in plan.outputs:
            self._latest = dict(zip(plan.graph.outputs, map(np.copy, results), strict=True))
        return results

    def _by_hops(self, plan: StreamingPlan, given: list[tl.Array], steps: int) -> list[Any]:
        """Run the whole hops, and then look at what the steps that are left over complete."""
        runner, names = self._runner, [source.name + _PENDING for source in plan.graph.inputs]
        arrays = list(map(self._after_pending, names, given, plan.input_axes))
        total, position = plan.steps_in(arrays), runner.position()
        whole = total - total % plan.hop
        if plan is not self._plan and not steps:  # Its lengths are all 0, and so say nothing.
            pairs = zip(plan.graph.inputs, given, strict=True)
            return self._by_hops(
                self._plan, [a for s, a in pairs if s.name not in self._lengths], 0
            )
        if plan is not self._plan and not steps == whole == total:
            raise tl.UsageError(
                f"A chunk with lengths must be whole hops of {plan.hop} steps, after whole hops, "
                f"but got {steps} steps after {total - steps} more than that."
            )
        spans = [self._new_places(each, position, total - steps, total) for each in plan.outputs]
        rest = plan.between(arrays, whole, total)
        if total > whole and not all(np.isfinite(array).all() for array in rest):
            runner.check(plan.between(arrays, 0, whole + plan.hop), whole + plan.hop)
        parts = [runner.run(plan, plan.between(arrays, 0, whole), whole)] if whole else []
        is_due = any(
            span.stop > max(span.start, each.places(whole)) if isinstance(each, Steps) else not each
            for span, each in zip(spans, plan.outputs, strict=True)
        )
        if (is_due and total > whole) or not parts:
            parts.append(runner.peek(plan.between(rest, 0, plan.hop), runs=is_due))
        if LATEST in plan.outputs:
            self._note_latest(parts[0] if whole else None, rest, position + total)
        timed = zip(names, rest, plan.input_axes, strict=True)
        self._pending = {k: a.copy() for k, a, at in timed if at is not None and total > whole}

        def result(name: str, timing: Timing, span: slice, *outputs: tl.Array) -> tl.Array | None:
            if timing == LATEST:
                return self._latest[name].copy() if name in self._latest else None
            if not isinstance(timing, Steps):
                return outputs[0]
            # With a hop of 1 there is nothing to cut off the end, and the batch may be merged in.
            span = slice(span.start, None) if plan.hop == 1 and whole else span
            return np.concatenate(outputs, timing.axis)[(*[slice(None)] * timing.axis, span)]

        return list(map(result, plan.graph.outputs, plan.outputs, spans, *parts))

    def _new_places(self, output: Timing, position: int, earlier: int, total: int) -> slice:
        """Return the places that a chunk's steps from `earlier` on complete, and are not blank."""
        if not isinstance(output, Steps):
            return slice(0, 0)
        blank, plan = output.lag - int(output.places(position)), self._plan
        return slice(max(plan.completed(output, earlier), blank), plan.completed(output, total))

    def _note_latest(
        self, outputs: list[tl.Array] | None, rest: list[tl.Array], position: int
    ) -> None:
        """Keep the outputs for the last step: the whole hops', or those that `rest` gives."""
        plan = self._plan
        if plan.steps_in(rest):
            with contextlib.suppress(tl.UsageError):  # Some window gets nothing new from so few.
                outputs = self._runner.peek(rest)
        if outputs and all(at_length(each.ready, position) > 0 for each in plan.lagging):
            self._latest = dict(zip(plan.graph.outputs, outputs, strict=True))

    def _after_pending(self, name: str, array: tl.Array, axis: int | None) -> tl.Array:
        if axis is None or (pending := self._pending.get(name)) is None:
            return array
        try:
            return np.concatenate([pending, array], axis)
        except ValueError:
            raise tl.UsageError(
                f"The stream holds steps of shape {pending.shape}, but got {array.shape}. "
                "To change the batch size, call reset() first."
            ) from None

    @property
    def state(self) -> dict[str, tl.Array]:
        held = {k: self._latest[name] for name, k in self._held.items() if name in self._latest}
        return self._runner.state | {k: array.copy() for k, array in (self._pending | held).items()}

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        arrays = {name: as_array(repr(name), array).copy() for name, array in state.items()}
        waiting = [source.name + _PENDING for source in self.model.graph.inputs]
        pending = {name: arrays.pop(name) for name in waiting if name in arrays}
        latest = {name: arrays.pop(k) for name, k in self._held.items() if k in arrays}
        if arrays:
            check_state(arrays, self._shapes_like(arrays))
        self._runner.state, self._pending, self._latest, self._again = arrays, pending, latest, None

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        if rows is not None and self._pending:
            raise tl.UsageError(
                f"Rows can start afresh only between hops of {self._plan.hop} steps. "
                "Feed the rest of this hop first, or reset all rows with reset()."
            )
        self.state = (
            {} if rows is None else self._plan.with_fresh_rows(np, self._runner.state, rows)
        )

    def _shapes_like(self, state: Mapping[str, tl.Array]) -> dict[str, tl.Shape]:
        """Return the shapes of a state with as many rows as this, and with its free sizes."""
        blocks = self._plan.row_shapes
        given = {name: np.atleast_1d(array).shape for name, array in state.items()}
        counts = [given[name][0] // n for name, (n, *_) in blocks.items() if n and name in given]
        rows = max(counts, default=1)
        shapes = {}
        for name, (places, *others) in blocks.items():
            sizes, free = (places and rows * places, *others), dict(enumerate(given.get(name, ())))
            shapes[name] = tuple(size or free.get(axis, 1) for axis, size in enumerate(sizes))
        return shapes


def _without_time(array: Any, timing: Timing) -> Any:
    """Drop the time axis of one step, where every step gives just one place on it."""
    if isinstance(timing, Steps) and timing.ready == TIME and array.shape[timing.axis] == 1:
        return array.squeeze(timing.axis)
    return array


def _plan_unpadded(graph: Graph, dtype: DTypeLike) -> StreamingPlan:
    """Return the plan for a stream that is given no lengths, since its chunks have no padding."""
    whole = without_lengths(graph)
    plan = plan_streaming(whole, dtype)
    sources, kept = origins(graph), {source.name for source in whole.inputs}
    # A cell along another axis, such as the encoder of a memory, still needs its lengths. Those
    # that are counted from the data still hold.
    needing = {
        node.name
        for node in graph.nodes
        if (lengths := lengths_of(node))
        and (node.name not in plan.stateful or kept & sources[lengths])
    }
    return plan_streaming(without_lengths(graph, but=needing), dtype) if needing else plan
