"""Running a model a step or a chunk at a time, with its state kept between calls."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom.internal import Binder, Binding, Buffers, Data, Mode, as_array, cached
from tapeloom_plugins.streaming.lengths import lengths_of, without_lengths
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.planning import plan_streaming
from tapeloom_plugins.streaming.specs import at_length
from tapeloom_plugins.streaming.stepping import read_rings, rewind_rings, write_rings
from tapeloom_plugins.streaming.timing import LATEST, TIME, Steps

PENDING = ".pending"
"""After an input's name: the block of state with its steps that have yet to enter the rest."""

_plans: weakref.WeakKeyDictionary[tl.Model, StreamingPlan] = weakref.WeakKeyDictionary()


@attrs.frozen
class _Shortcut:
    """What the last call looked up, so that one with the same kind of input need not.

    Attributes:
        key: Whether it was a `step`, and the input's shape and dtype.
        binding: The binding for it.
        input: The buffer for the call's input.
        shape: Its shape with a time axis.
        output: The buffer with the call's output.
        is_exact: Whether the input needs no converting.
    """

    key: tuple[bool, tl.Shape, DTypeLike]
    binding: Binding
    input: tl.Array
    shape: tl.Shape
    output: tl.Array
    is_exact: bool


class Stream(tl.Stream):
    """A model's bindings for steps and chunks, with the state in the one that ran last."""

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
        self._binders: dict[Graph, tuple[int, Binder]] = {}
        self._binding: Binding | None = None
        self._has_rings = self._is_trying = False
        self._given: dict[str, tl.Array] = {}
        self._pending: dict[str, tl.Array] = {}
        self._latest: dict[str, tl.Array] = {}
        self._shortcut: _Shortcut | None = None

    @cached
    def _padded(self) -> StreamingPlan:
        """The plan for chunks that come with their lengths. Its state is alike."""
        return plan_streaming(self.model.graph, self.model.dtype)

    def _plan_for(self, inputs: object) -> StreamingPlan:
        has_lengths = isinstance(inputs, Mapping) and not self._lengths.isdisjoint(inputs)
        return self._padded if has_lengths else self._plan

    def step(self, inputs: Data) -> Any:
        last = self._shortcut
        if last and type(inputs) is np.ndarray and last.key == (True, inputs.shape, inputs.dtype):
            return self._again(last, inputs)
        plan = self._plan_for(inputs)
        arrays = plan.graph.arrange(inputs)
        for position, axis in enumerate(plan.input_axes):
            if axis is not None and arrays[position].ndim >= axis:
                arrays[position] = np.expand_dims(arrays[position], axis)
        results = list(map(_without_time, self._results(plan, arrays), plan.outputs))
        return self._noted(plan, inputs, results, is_step=True)

    def feed(self, inputs: Data) -> Any:
        last = self._shortcut
        if last and type(inputs) is np.ndarray and last.key == (False, inputs.shape, inputs.dtype):
            return self._again(last, inputs)
        plan = self._plan_for(inputs)
        results = self._results(plan, plan.graph.arrange(inputs))
        return self._noted(plan, inputs, results, is_step=False)

    def _noted(
        self, plan: StreamingPlan, inputs: Data, results: list[Any], *, is_step: bool
    ) -> Any:
        """Return a call's results as the caller gets them, and keep what a call like it needs."""
        if len(results) > 1:
            return dict(zip(plan.graph.outputs, results, strict=True))
        binding = self._binding
        if (
            plan.repeats
            and type(inputs) is np.ndarray
            and inputs.size
            and binding
            and binding.inputs
        ):
            shape, source = binding.inputs[0][1].shape, binding.inputs[0][1].reshape(inputs.shape)
            if not binding.integer_inputs or np.can_cast(inputs.dtype, source.dtype):
                output = binding.outputs[0].reshape(results[0].shape)
                is_exact = type(source) is np.ndarray and source.dtype == inputs.dtype
                key = is_step, inputs.shape, inputs.dtype
                self._shortcut = _Shortcut(key, binding, source, shape, output, is_exact)
        return results[0]

    def _again(self, last: _Shortcut, inputs: tl.Array) -> tl.Array:
        if last.is_exact:
            last.input[...] = inputs
        else:
            last.binding.upload(last.input, inputs)
        self._advance(last.binding, lambda: [inputs.reshape(last.shape)])
        result = self.model.backend.download(last.output).copy()
        if self._latest:
            self._latest = dict.fromkeys(self._latest, result.copy())
        return result

    def _results(self, plan: StreamingPlan, arrays: list[tl.Array]) -> list[Any]:
        steps = plan.steps_in(arrays)
        if not (steps and plan.is_plain) or self._pending:
            return self._by_hops(plan, arrays, steps)
        results = self._run(plan, arrays, steps)
        if LATEST in plan.outputs:
            self._latest = dict(zip(plan.graph.outputs, map(np.copy, results), strict=True))
        return results

    def _by_hops(self, plan: StreamingPlan, arrays: list[tl.Array], steps: int) -> list[Any]:
        """Run the whole hops, and then look at what the steps left over complete."""
        names, self._shortcut = [source.name + PENDING for source in plan.graph.inputs], None
        arrays = list(map(self._after_pending, names, arrays, plan.input_axes))
        total, before = plan.steps_in(arrays), self._state()
        whole, position = total - total % plan.hop, int(plan.positions(before).max())
        if plan is not self._plan and (whole != steps or whole != total):
            raise tl.UsageError(
                f"A chunk with lengths must be whole hops of {plan.hop} steps, as those before "
                f"it must, but this would end {total % plan.hop} steps into a hop."
            )
        spans = [
            (max(plan.completed(s, total - steps), s.lag - int(s.places(position))),
             plan.completed(s, total))
            if isinstance(s, Steps) else None
            for s in plan.outputs
        ]  # fmt: skip
        parts = [self._run(plan, plan.between(arrays, 0, whole), whole)] if whole else []
        rest = plan.between(arrays, whole, total)
        is_sound = all(np.isfinite(array).all() for array in rest)
        is_due = any(
            span and isinstance(s, Steps) and span[1] > max(span[0], s.places(whole))
            for span, s in zip(spans, plan.outputs, strict=True)
        )
        try:
            if is_due or not is_sound or not parts:
                hop = plan.between(rest, 0, plan.hop)
                parts.append(self._peek(plan, hop, runs=is_due, checks=not is_sound))
            latest = parts[0] if whole else None
            if LATEST in plan.outputs and total > whole:
                latest = self._peek_at_the_last(plan, rest) or latest
        except tl.NonFiniteError:
            self._binding, self._given, self._shortcut = None, before, None
            raise
        is_warm = all(at_length(each.ready, position + total) > 0 for each in plan.lagging)
        if latest and is_warm:
            self._latest = dict(zip(plan.graph.outputs, latest, strict=True))
        timed = zip(names, rest, plan.input_axes, strict=True)
        self._pending = {k: a.copy() for k, a, at in timed if at is not None and total > whole}
        results: list[Any] = []
        for at, (name, timing) in enumerate(zip(plan.graph.outputs, plan.outputs, strict=True)):
            if isinstance(timing, Steps) and (span := spans[at]):
                joined = np.concatenate([part[at] for part in parts], timing.axis)
                stop = None if plan.hop == 1 and whole else span[1]  # The batch may be merged in.
                results.append(joined[(*[slice(None)] * timing.axis, slice(span[0], stop))])
            elif timing == LATEST:
                results.append(self._latest[name].copy() if name in self._latest else None)
            else:
                results.append(parts[0][at])
        return results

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

    def _peek(
        self, plan: StreamingPlan, arrays: list[tl.Array], *, runs: bool, checks: bool = False
    ) -> list[tl.Array]:
        """Return a chunk's outputs, or only arrays like them, and leave the state as it is."""
        binding = self._enter(plan, plan.graph, arrays, plan.hop)
        binding.load(arrays)
        if runs or checks or None in plan.outputs:
            binding.run()
        if checks:
            self._refuse_poison(binding, arrays)
        return self._copies(binding)

    def _peek_at_the_last(self, plan: StreamingPlan, rest: list[tl.Array]) -> list[tl.Array] | None:
        """Return the outputs for part of a hop, unless some window gets nothing new from it."""
        try:
            return self._peek(plan, rest, runs=True)
        except tl.UsageError:
            return None

    @property
    def state(self) -> dict[str, tl.Array]:
        return self._state() | {name: array.copy() for name, array in self._pending.items()}

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        arrays = {name: as_array(repr(name), array).copy() for name, array in state.items()}
        waiting = [source.name + PENDING for source in self.model.graph.inputs]
        pending = {name: arrays.pop(name) for name in waiting if name in arrays}
        if arrays:
            _check_state(arrays, self._shapes_like(arrays))
        self._binding, self._given, self._shortcut = None, arrays, None
        self._pending, self._latest = pending, {}

    def _state(self) -> dict[str, tl.Array]:
        if self._binding is None:
            return {name: array.copy() for name, array in self._given.items()}
        return self._binding.state.copied() | self._held(self._binding)

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        if rows is not None and self._pending:
            raise tl.UsageError(
                f"Rows can start afresh only between hops of {self._plan.hop} steps. "
                "Feed the rest of this hop first, or reset all rows with reset()."
            )
        self.state = {} if rows is None else self._plan.with_fresh_rows(np, self.state, rows)

    def _run(self, plan: StreamingPlan, arrays: list[tl.Array], steps: int) -> list[tl.Array]:
        binding = self._enter(plan, plan.step_graph if steps == 1 else plan.graph, arrays, steps)
        binding.load(arrays)
        self._advance(binding, lambda: arrays)
        return self._copies(binding)

    def _copies(self, binding: Binding) -> list[tl.Array]:
        return [self.model.backend.download(output).copy() for output in binding.outputs]

    def _enter(
        self, plan: StreamingPlan, graph: Graph, arrays: list[tl.Array], steps: int
    ) -> Binding:
        """Return the binding of one of a plan's graphs for a chunk, with the state moved there."""
        model = self.model
        room = plan.room(self._binding.state if self._binding else self._given, steps)
        if (known := self._binders.get(graph)) is None or known[0] != room:
            buffers, mode = Buffers.of(model.parameters), Mode(stateful=plan.stateful)
            binder = Binder(plan.with_room(graph, room), buffers, model.backend, mode)
            known = self._binders[graph] = room, binder
        binding = known[1].bind(arrays)
        if binding is not self._binding:
            blocks = {k: a.shape for k, a in {**binding.state, **self._held(binding)}.items()}
            state = self._state()
            state |= {k: plan.fitted(np, k, state[k], blocks[k]) for k in state.keys() & blocks}
            if state:
                _check_state(state, blocks)
            for name in binding.state:
                binding.state[name] = state.get(name, 0)
            with model.backend.on_device():
                write_rings(binding.calls, state)
            self._binding, self._shortcut, self._has_rings = binding, None, graph is not plan.graph
        return binding

    def _advance(self, binding: Binding, chunk: Callable[[], list[tl.Array]]) -> None:
        """Run a binding whose inputs are loaded, and take its next state if that is sound."""
        binding.run()
        following, backend = binding.next_state.flat, self.model.backend
        if backend.xp is not np:
            with backend.on_device():
                self._refuse_poison(binding, chunk())
                binding.state.flat[...] = following
            return
        for array in (following, *binding.outputs) if self._has_rings else (following,):
            # The quickest test that NumPy has: either search stops at a NaN.
            if array.size and not math.isfinite(
                array.item(array.argmax()) + array.item(array.argmin())
            ):
                self._refuse_poison(binding, chunk())
        binding.state.flat[...] = following

    def _refuse_poison(self, binding: Binding, arrays: list[tl.Array]) -> None:
        """Refuse a next state with NaN, or with an infinity if the inputs were not finite either.

        What enters a ring shows in the outputs at once, unless the model handles it.
        """
        is_sound = all(np.isfinite(array).all() for array in arrays)

        def is_spoiled(array: tl.Array) -> bool:
            return bool(np.isnan(array).any() or not (is_sound or np.isfinite(array).all()))

        spoiled = [
            name for name, block in binding.next_state.on_host().items() if is_spoiled(block)
        ]
        shows = any(map(is_spoiled, self._copies(binding)))
        if not spoiled and not (shows and self._has_rings):
            return
        is_passing = not shows and all(name.endswith(".history") for name in spoiled)
        if is_passing and (self._is_trying or self._outlasts(binding, arrays)):
            return
        rewind_rings(binding.calls)
        cause = "Check the weights" if is_sound else "Fill in its NaN or infinite values"
        raise tl.NonFiniteError(
            f"This chunk would leave the state {spoiled or 'of a window'} not finite, and spoil "
            f"later outputs. The stream is as it was. {cause}, or feed the next chunk."
        )

    def _outlasts(self, binding: Binding, arrays: list[tl.Array]) -> bool:
        """Whether the model handles what is in its windows, by running on until that has left."""
        plan, ahead = self._plan, Stream(self.model)
        if plan.growing or len(arrays) != len(plan.input_axes):
            return False
        ahead.state = binding.next_state.copied() | self._held(binding)
        ahead._is_trying = True
        filled = [np.nan_to_num(array, posinf=0, neginf=0) for array in arrays]
        steps = plan.between(filled, 0, plan.reach)
        try:
            outputs = ahead._run(plan, steps, plan.reach)
        except tl.NonFiniteError:
            return False
        return all(np.isfinite(output).all() for output in outputs)

    def _held(self, binding: Binding) -> dict[str, tl.Array]:
        with self.model.backend.on_device():
            held = read_rings(binding.calls)
        return {name: self.model.backend.download(array) for name, array in held.items()}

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


def _check_state(state: Mapping[str, tl.Array], blocks: Mapping[str, tl.Shape]) -> None:
    shapes = {name: array.shape for name, array in state.items()}
    expected = {
        name: shape
        for name, shape in blocks.items()
        # A stream saved by 0.1.0 has only its cells' state. The rest starts afresh.
        if name in shapes or not name.endswith((".history", ".started"))
    }
    if shapes != expected:
        advice = "To change the batch size, call reset() first."
        if shapes.keys() != expected.keys():
            advice = "If a layer has renamed or added a block, its migrator must do so too."
        raise tl.UsageError(
            f"The stream's state should have shapes {expected}, but has {shapes}. {advice}"
        )


def _without_time(array: Any, timing: object) -> Any:
    """Drop the time axis of one step, where every step gives just one place on it."""
    is_single = isinstance(timing, Steps) and timing.ready == TIME
    return array.squeeze(timing.axis) if is_single and array.shape[timing.axis] == 1 else array  # type: ignore[attr-defined]


def _plan_unpadded(graph: Graph, dtype: DTypeLike) -> StreamingPlan:
    """Return the plan for a stream that is given no lengths, since its chunks have no padding."""
    whole = without_lengths(graph)
    plan = plan_streaming(whole, dtype)
    counted = {source.name for source in whole.inputs}  # Lengths that come from these still hold.
    for node in graph.nodes:
        if counted.intersection(node.reads(without=node.layer.shape_inputs)):
            counted.update(node.outputs)
    # A cell along another axis, such as the encoder of a memory, still needs its lengths.
    needing = {
        node.name
        for node in graph.nodes
        if (lengths := lengths_of(node)) and (node.name not in plan.stateful or lengths in counted)
    }
    return plan_streaming(without_lengths(graph, but=needing), dtype) if needing else plan
