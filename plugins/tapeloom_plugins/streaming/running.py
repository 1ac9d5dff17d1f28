"""Running a plan on chunks of whole hops, and keeping out of its state what would spoil it."""

import math
from collections.abc import Callable, Mapping

import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom.internal import Binder, Binding, Buffers, Mode
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.stepping import Ring


def _is_finite(array: tl.Array) -> bool:
    """Test a NumPy array in the quickest way that there is: either search stops at a NaN."""
    return not array.size or math.isfinite(array.item(array.argmax()) + array.item(array.argmin()))


class ChunkRunner:
    """A model's bindings for steps and chunks, with the state in the one that ran last.

    Attributes:
        binding: That one, unless the state has been set since.
    """

    def __init__(self, model: tl.Model, plan: StreamingPlan, *, is_trial: bool = False) -> None:
        self._model, self._plan, self._is_trial = model, plan, is_trial
        self._binders: dict[Graph, tuple[int, Binder]] = {}
        self._given: dict[str, tl.Array] = {}
        self.binding: Binding | None = None
        self._rings: list[Ring] = []
        self._watched: list[tl.Array] = []  # The arrays that show a NaN on its way into the state.

    @property
    def state(self) -> dict[str, tl.Array]:
        """A copy of the state. It can be set, and is then checked when it is next used."""
        if self.binding is None:
            return {name: array.copy() for name, array in self._given.items()}
        return self.binding.state.copied() | self._in_rings()

    @state.setter
    def state(self, state: dict[str, tl.Array]) -> None:
        self.binding, self._given = None, state

    def position(self) -> int:
        """Return how many steps the oldest row has had, in a plan that needs to know."""
        return int(self._plan.positions(self.binding.state if self.binding else self._given).max())

    def run(self, plan: StreamingPlan, arrays: list[tl.Array], steps: int) -> list[tl.Array]:
        """Return a chunk's outputs, and go on from its state."""
        binding = self._enter(plan, plan.step_graph if steps == 1 else plan.graph, arrays, steps)
        binding.run()
        if self._model.backend.xp is not np or not all(map(_is_finite, self._watched)):
            self._refuse_poison(binding, arrays)
        with self._model.backend.on_device():
            binding.state.flat[...] = binding.next_state.flat
        return self._outputs(binding)

    def repeater(
        self, given: tl.Array, result: tl.Array | None, latest: dict[str, tl.Array]
    ) -> Callable[[tl.Array], tl.Array] | None:
        """Return the last `run` with all its looking up done, for an input like the one `given`.

        That and its `result` must be all that the binding took and gave. A copy of each result is
        kept under any name in `latest`.
        """
        binding = self.binding
        if not (binding and binding.inputs) or result is None or self._model.backend.xp is not np:
            return None
        ((_, buffer),), (output,) = binding.inputs, binding.outputs
        if (given.size, result.size) != (buffer.size, output.size):
            return None
        if binding.integer_inputs and not np.can_cast(given.dtype, buffer.dtype):
            return None
        source, output = buffer.reshape(given.shape), output.reshape(result.shape)
        is_exact = given.dtype == buffer.dtype
        flat = (array.reshape(-1) for array in self._watched if array.dtype.char in "fd")
        watched = [(array, array.data) for array in flat if array.size]  # A view indexes quicker.
        state, following = binding.state.flat.data, binding.next_state.flat.data

        def again(inputs: tl.Array) -> tl.Array:
            if is_exact:
                source[...] = inputs
            else:
                binding.upload(source, inputs)
            binding.run()
            for array, view in watched:  # As in `_is_finite`.
                if not math.isfinite(view[array.argmax()] + view[array.argmin()]):
                    self._refuse_poison(binding, [inputs.reshape(buffer.shape)])
            state[:] = following
            for name in latest:
                latest[name] = output.copy()
            return output.copy()

        return again

    def peek(self, arrays: list[tl.Array], *, runs: bool = True) -> list[tl.Array]:
        """Return the outputs for a hop or less, or only arrays like them, and keep the state."""
        binding = self._enter(self._plan, self._plan.graph, arrays, self._plan.hop)
        if runs:
            binding.run()
        return self._outputs(binding)

    def check(self, arrays: list[tl.Array], steps: int) -> None:
        """Refuse a chunk that would spoil the state, and keep the state either way."""
        binding = self._enter(self._plan, self._plan.graph, arrays, steps)
        binding.run()
        self._refuse_poison(binding, arrays)

    def _refuse_poison(self, binding: Binding, arrays: list[tl.Array]) -> None:
        """Refuse a next state with NaN, or with an infinity if the inputs had either."""
        is_sound = all(np.isfinite(array).all() for array in arrays)

        def is_spoiled(array: tl.Array) -> bool:
            return bool(np.isnan(array).any() or not (is_sound or np.isfinite(array).all()))

        spoiled = [k for k, block in binding.next_state.on_host().items() if is_spoiled(block)]
        shows = any(map(is_spoiled, self._outputs(binding)))
        if not spoiled and not (shows and self._rings):
            return
        is_passing = not shows and all(name.endswith(".history") for name in spoiled)
        if is_passing and (self._is_trial or self._outlasts(binding, arrays)):
            return
        for ring in self._rings:
            ring.rewind()
        cause = "Check the weights" if is_sound else "Fill in its NaN or infinite values"
        raise tl.NonFiniteError(
            f"This chunk would leave the state {spoiled or 'of a window'} not finite, and spoil "
            f"later outputs. The stream is as it was. {cause}, or feed the next chunk."
        )

    def _outlasts(self, binding: Binding, arrays: list[tl.Array]) -> bool:
        """Whether the model handles what is in its windows, by running on until that has left."""
        plan = self._plan
        if plan.growing:
            return False
        if len(arrays) != len(plan.input_axes):  # They have lengths, which this plan does without.
            given = zip(self._model.graph.inputs, arrays, strict=True)
            arrays = [array for source, array in given if source in plan.graph.inputs]
        ahead = ChunkRunner(self._model, plan, is_trial=True)
        ahead.state = binding.next_state.copied() | self._in_rings()
        filled = [np.nan_to_num(array, posinf=0, neginf=0) for array in arrays]
        try:
            outputs = ahead.run(plan, plan.between(filled, 0, plan.reach), plan.reach)
        except tl.NonFiniteError:
            return False
        return all(np.isfinite(output).all() for output in outputs)

    def _enter(
        self, plan: StreamingPlan, graph: Graph, arrays: list[tl.Array], steps: int
    ) -> Binding:
        """Return the binding of one of a plan's graphs, with a chunk and the state moved there."""
        model = self._model
        room = plan.room(self.binding.state if self.binding else self._given, steps)
        if (known := self._binders.get(graph)) is None or known[0] != room:
            buffers, mode = Buffers.of(model.parameters), Mode(stateful=plan.stateful)
            binder = Binder(plan.with_room(graph, room), buffers, model.backend, mode)
            known = self._binders[graph] = room, binder
        binding = known[1].bind(arrays)
        if binding is not self.binding:
            self._move_state(binding)
        binding.load(arrays)
        return binding

    def _move_state(self, binding: Binding) -> None:
        scratch: list[object] = [each for call in binding.calls for each in call.scratch.values()]
        rings, state = [each for each in scratch if isinstance(each, Ring)], self.state
        blocks = {name: array.shape for name, array in binding.state.items()}
        blocks |= {name: shape for ring in rings for name, shape in ring.shapes.items()}
        state |= {k: self._plan.fitted(np, k, state[k], blocks[k]) for k in state.keys() & blocks}
        if state:
            check_state(state, blocks)
        for name in binding.state:
            binding.state[name] = state.get(name, 0)
        with self._model.backend.on_device():
            for ring in rings:
                ring.write(state)
        # What enters a ring shows in the outputs at once, unless the model handles it.
        self._watched = [binding.next_state.flat, *binding.outputs * bool(rings)]
        self.binding, self._rings = binding, rings

    def _outputs(self, binding: Binding) -> list[tl.Array]:
        return [self._model.backend.download(output).copy() for output in binding.outputs]

    def _in_rings(self) -> dict[str, tl.Array]:
        with self._model.backend.on_device():
            held = {name: array for ring in self._rings for name, array in ring.read().items()}
        return {name: self._model.backend.download(array) for name, array in held.items()}


def check_state(state: Mapping[str, tl.Array], blocks: Mapping[str, tl.Shape]) -> None:
    """Refuse a state that does not have these blocks."""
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
