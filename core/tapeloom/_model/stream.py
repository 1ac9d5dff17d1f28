"""Running a model a step or a chunk at a time, with its recurrent state kept between calls."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._execution.binder import Binder, Mode
from tapeloom._execution.binding import Binding, Buffers
from tapeloom._graph.call import Array, Shape
from tapeloom._graph.graph import Graph, as_array
from tapeloom._graph.shapes import infer

if TYPE_CHECKING:
    from tapeloom._model.model import Model


@attrs.frozen
class _Shortcut:
    """What the last step looked up, so that a step with the same kind of input need not.

    Attributes:
        signature: The input's shape and dtype.
        binding: The binding for it.
        input: The buffer for the step's input.
        output: The buffer with the step's output.
    """

    signature: tuple[Shape, Any]
    binding: Binding
    input: Array
    output: Array


class Stream:
    """A model and the state that it has reached. Use one stream from one thread at a time."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        self._graph = graph = _without_padding(model.graph)
        self._binder = Binder(
            graph, Buffers.of(model.parameters), model.backend, Mode(stateful=True)
        )
        self._timed_inputs = [
            len(s.shape) > 1 and not isinstance(s.shape[1], int) for s in graph.inputs
        ]
        if not any(self._timed_inputs):
            raise UsageError("A stream needs an input of shape (batch, time, ...) with time free.")
        self._binding: Binding | None = None
        self._given: dict[str, Array] = {}
        self._shortcut: _Shortcut | None = None
        short, long = (self._output_shapes(length) for length in (1, 2))
        self._timed_outputs = [one != two for one, two in zip(short, long, strict=True)]
        if not model._streams_correctly:
            self._check_against_whole_sequence()
            model._streams_correctly = True

    def step(self, inputs: Any) -> Any:
        """Return the outputs for one time step. Neither has a time axis."""
        backend, last = self.model.backend, self._shortcut
        if last and type(inputs) is np.ndarray and last.signature == (inputs.shape, inputs.dtype):
            binding = last.binding
            backend.upload(last.input, inputs)
            binding.advance()
            return backend.download(last.output).copy()
        arrays = self._graph.arrange(inputs)
        for position, timed in enumerate(self._timed_inputs):
            if timed and arrays[position].ndim:
                arrays[position] = arrays[position][:, None]
        binding = self._run(arrays)
        pairs = zip(binding.outputs, self._timed_outputs, strict=True)
        outputs = [output[:, 0] if timed else output for output, timed in pairs]
        results = [backend.download(output).copy() for output in outputs]
        if len(results) > 1:
            return dict(zip(self._graph.outputs, results, strict=True))
        if type(inputs) is np.ndarray and binding.inputs and not self._binder.deciding:
            source = binding.inputs[0][1][:, 0]
            if not binding.narrow_inputs or np.can_cast(inputs.dtype, source.dtype):
                self._shortcut = _Shortcut(
                    (inputs.shape, inputs.dtype), binding, source, outputs[0]
                )
        return results[0]

    def feed(self, inputs: Any) -> Any:
        """Return the outputs for a chunk, (batch, time, ...). Memory follows the chunk's size."""
        return self._binder.results(self._run(self._graph.arrange(inputs)))

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state by `node.block`; empty before the first step. It can be set."""
        return self._binding.state.copied() if self._binding else dict(self._given)

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        arrays = {name: as_array(repr(name), array).copy() for name, array in state.items()}
        if arrays:
            rows = max(len(np.atleast_1d(array)) for array in arrays.values())
            _check_state(arrays, self._binder.bind(self._zeros(rows, 1)))
        self._binding, self._given, self._shortcut = None, arrays, None

    def reset(self, rows: Any = None) -> None:
        """Zero the state of some rows, by index or mask. With none, the batch size is free too."""
        state = {} if rows is None else self.state
        for array in state.values():
            try:
                array[rows] = 0
            except IndexError:
                raise UsageError(
                    f"reset expects indices or a mask of {len(array)} rows, but got {rows!r}."
                ) from None
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the model and the state. The buffers, which hold addresses, are made anew."""
        return type(self), (self.model,), (None, {"state": self.state})

    def _run(self, arrays: list[Any]) -> Binding:
        binding = self._binder.bind(arrays)
        if binding is not self._binding:
            if state := self.state:
                _check_state(state, binding)
            for name in binding.state:
                binding.state[name] = state.get(name, 0)
            self._binding, self._shortcut = binding, None
        binding.load(arrays)
        binding.advance()
        return binding

    def _zeros(self, rows: int, length: int) -> list[Any]:
        arrays = []
        for source in self._graph.inputs:
            sizes = [rows, length, *[1] * len(source.shape)]
            shape = [
                a if isinstance(a, int) else n for a, n in zip(source.shape, sizes, strict=False)
            ]
            arrays.append(np.zeros(shape, source.dtype or self.model.dtype))
        return arrays

    def _output_shapes(self, length: int) -> list[Any]:
        inputs = self._binder.specs(self._zeros(1, length))
        _, specs = infer(self._graph, inputs, self.model.dtype, stateful=True)
        return [specs[name].shape for name in self._graph.outputs.values()]

    def _check_against_whole_sequence(self) -> None:
        """Refuse a model that looks across time other than through state, such as attention."""
        random = np.random.default_rng(0)
        arrays = self._zeros(1, 3)
        for array in arrays:
            array[...] = random.random(array.shape) * (2 if array.dtype.kind != "f" else 1)
        try:
            outputs = self._run(arrays).outputs
        except UsageError:  # The made-up values are not valid for this model.
            self.reset()
            return
        whole = [self.model.backend.download(output).copy() for output in outputs]
        self.reset()
        for time in range(3):
            pairs = zip(arrays, self._timed_inputs, strict=True)
            outputs = self._run(
                [a[:, time : time + 1] if timed else a for a, timed in pairs]
            ).outputs
            for name, got, expected, timed in zip(
                self._graph.outputs, outputs, whole, self._timed_outputs, strict=True
            ):
                expected = expected[:, time : time + 1] if timed else expected
                got = self.model.backend.download(got)
                slack = 1e-3 * float(
                    np.abs(np.nan_to_num(expected.astype(float))).max(initial=1e-3)
                )
                agree = got.shape == expected.shape and np.allclose(got, expected, 0, slack, True)
                if (timed or time == 2) and not agree:
                    raise UsageError(
                        f"Output {name!r} differs between single steps and a whole sequence, so "
                        "this model cannot stream. Only cells' own state is carried: use predict."
                    )
        self.reset()


def _without_padding(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        omitted = node.layer.padding_inputs
        inputs = tuple(None if at in omitted else name for at, name in enumerate(node.inputs))
        nodes.append(attrs.evolve(node, inputs=inputs))
    return attrs.evolve(graph, nodes=tuple(nodes)).pruned()


def _check_state(state: Mapping[str, Array], binding: Binding) -> None:
    expected = {name: array.shape for name, array in binding.state.items()}
    if (shapes := {name: array.shape for name, array in state.items()}) != expected:
        raise UsageError(
            f"The stream's state should have shapes {expected}, but has {shapes}. "
            "To change the batch size, call reset() first."
        )
