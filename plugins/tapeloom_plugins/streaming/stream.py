"""Running a model a step or a chunk at a time, with its state kept between calls."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom.internal import Binder, Binding, Buffers, Data, Mode, as_array, cached
from tapeloom_plugins.streaming.planning import StreamingPlan, plan_streaming
from tapeloom_plugins.streaming.stepping import read_rings, write_rings

_plans: weakref.WeakKeyDictionary[tl.Model, StreamingPlan] = weakref.WeakKeyDictionary()


@attrs.frozen
class _Shortcut:
    """What the last step looked up, so that a step with the same kind of input need not.

    Attributes:
        signature: The input's shape and dtype.
        binding: The binding for it.
        input: The buffer for the step's input.
        output: The buffer with the step's output.
    """

    signature: tuple[tl.Shape, DTypeLike]
    binding: Binding
    input: tl.Array
    output: tl.Array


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
        buffers, mode = Buffers.of(model.parameters), Mode(stateful=plan.stateful)
        self._chunks = self._steps = Binder(plan.graph, buffers, model.backend, mode)
        if plan.step_graph is not plan.graph:
            self._steps = Binder(plan.step_graph, buffers, model.backend, mode)
        self._lengths = {s.name for s in model.graph.inputs} - {s.name for s in plan.graph.inputs}
        self._binding: Binding | None = None
        self._given: dict[str, tl.Array] = {}
        self._shortcut: _Shortcut | None = None

    @cached
    def _padded(self) -> tuple[StreamingPlan, Binder]:
        """The plan and the binder for chunks that come with their lengths. The state is alike."""
        model = self.model
        plan, buffers = plan_streaming(model.graph, model.dtype), Buffers.of(model.parameters)
        return plan, Binder(plan.graph, buffers, model.backend, Mode(stateful=plan.stateful))

    def _route(self, inputs: object) -> tuple[StreamingPlan, Binder]:
        """Return the plan for these inputs, and its binder for single steps."""
        has_lengths = isinstance(inputs, Mapping) and not self._lengths.isdisjoint(inputs)
        return self._padded if has_lengths else (self._plan, self._steps)

    def step(self, inputs: Data) -> Any:
        backend, last = self.model.backend, self._shortcut
        if last and type(inputs) is np.ndarray and last.signature == (inputs.shape, inputs.dtype):
            binding = last.binding
            binding.upload(last.input, inputs)
            binding.advance()
            return backend.download(last.output).copy()
        plan, binder = self._route(inputs)
        arrays = plan.graph.arrange(inputs)
        for position, axis in enumerate(plan.input_axes):
            if axis is not None and arrays[position].ndim >= axis:
                arrays[position] = np.expand_dims(arrays[position], axis)
        binding = self._run(binder, arrays)
        outputs = list(map(_without_time, binding.outputs, self._plan.output_axes))
        results = [backend.download(output).copy() for output in outputs]
        if len(results) > 1:
            return dict(zip(plan.graph.outputs, results, strict=True))
        if type(inputs) is np.ndarray and binding.inputs and not self._steps.deciding:
            source = _without_time(binding.inputs[0][1], self._plan.input_axes[0])
            if not binding.integer_inputs or np.can_cast(inputs.dtype, source.dtype):
                self._shortcut = _Shortcut(
                    (inputs.shape, inputs.dtype), binding, source, outputs[0]
                )
        return results[0]

    def feed(self, inputs: Data) -> Any:
        plan, binder = self._route(inputs)
        arrays = plan.graph.arrange(inputs)
        pairs = zip(arrays, plan.input_axes, strict=True)
        is_one = all(axis is None or array.shape[axis:][:1] == (1,) for array, axis in pairs)
        binder = binder if is_one or plan is not self._plan else self._chunks
        return binder.results(self._run(binder, arrays))

    @property
    def state(self) -> dict[str, tl.Array]:
        if self._binding is None:
            return dict(self._given)
        return self._binding.state.copied() | self._held(self._binding)

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        arrays = {name: as_array(repr(name), array).copy() for name, array in state.items()}
        if arrays:
            _check_state(arrays, self._shapes_like(arrays))
        self._binding, self._given, self._shortcut = None, arrays, None

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        state = {} if rows is None else self.state
        for name, array in state.items():
            places = self._plan.places_per_row(name)
            fresh = np.zeros(len(array) // places, bool)
            try:
                fresh[rows] = True  # type: ignore[index]
            except IndexError:
                raise tl.UsageError(
                    f"reset expects indices or a mask of {len(fresh)} rows, but got {rows!r}."
                ) from None
            array[fresh.repeat(places)] = 0
        self.state = state

    def _run(self, binder: Binder, arrays: list[tl.Array]) -> Binding:
        binding = binder.bind(arrays)
        if binding is not self._binding:
            if state := self.state:
                blocks = {**binding.state, **self._held(binding)}
                _check_state(state, {name: array.shape for name, array in blocks.items()})
            for name in binding.state:
                binding.state[name] = state.get(name, 0)
            with self.model.backend.on_device():
                write_rings(binding.calls, state)
            self._binding, self._shortcut = binding, None
        binding.load(arrays)
        binding.advance()
        return binding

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


def _without_time(array: tl.Array, axis: int | None) -> tl.Array:
    """Drop the time axis of one step, unless a reshape has merged another axis into it."""
    return array.squeeze(axis) if axis is not None and array.shape[axis] == 1 else array


def _plan_unpadded(graph: Graph, dtype: DTypeLike) -> StreamingPlan:
    """Return the plan for a stream that is given no lengths, since its chunks have no padding."""
    whole = _without_padding(graph)
    plan = plan_streaming(whole, dtype)
    counted = {source.name for source in whole.inputs}  # Lengths that come from these still hold.
    for node in graph.nodes:
        if counted.intersection(node.reads(without=node.layer.shape_inputs)):
            counted.update(node.outputs)
    # A cell along another axis, such as the encoder of a memory, still needs its lengths.
    needing = {
        node.name
        for node in graph.nodes
        if isinstance(node.layer, tl.Cell)
        and (lengths := node.layer.by_role(node.inputs).lengths)
        and (node.name not in plan.stateful or lengths in counted)
    }
    return plan_streaming(_without_padding(graph, but=needing), dtype) if needing else plan


def _without_padding(graph: Graph, but: Collection[str] = ()) -> Graph:
    nodes = []
    for node in graph.nodes:
        omitted = () if node.name in but else node.layer.padding_inputs
        inputs = tuple(None if at in omitted else name for at, name in enumerate(node.inputs))
        nodes.append(attrs.evolve(node, inputs=inputs))
    return attrs.evolve(graph, nodes=tuple(nodes)).pruned()
