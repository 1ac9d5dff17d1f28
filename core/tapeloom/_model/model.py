"""The model: a graph with its parameters and a backend. A stream runs one through time."""

import copy
import functools
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tapeloom._base.errors import TapeloomWarning, UsageError
from tapeloom._base.pickling import unpickle
from tapeloom._base.settings import NonNegative, Positive, checked
from tapeloom._contracts.backend import Backend, choose_backend
from tapeloom._contracts.initializer import Initializer
from tapeloom._contracts.optimizer import Optimizer
from tapeloom._execution.batches import Data, count_rows, is_ragged, take_rows
from tapeloom._execution.binder import Binder, Mode
from tapeloom._execution.binding import Buffers
from tapeloom._execution.flat import NamedArrays
from tapeloom._execution.tape import Tape
from tapeloom._graph.bounds import check_within
from tapeloom._graph.building import TensorNames, build_graph
from tapeloom._graph.call import Array
from tapeloom._graph.graph import Graph
from tapeloom._graph.tensors import Input, Operand, Parameter, Tensor
from tapeloom._model.descriptions import Profile, Summarise, Summary
from tapeloom._model.sharing import shareable
from tapeloom._plugins.services import service, subclass

_Place: TypeAlias = Tensor | Input | str
Places: TypeAlias = _Place | Sequence[_Place] | Mapping[str, _Place]


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, TapeloomWarning, stacklevel=4)


class Model:
    """A network from `inputs` to `outputs`: one each, lists, or a dict that names the outputs.

    Its weights are always new ones, even if another model was built from the same tensors. To take
    an encoder, say, out of a trained model with its weights, use `submodel`. To use a trained model
    inside a new one, call it on tensors.

    Args:
        seed: Decides the first weights and a trainer's randomness.
        dtype: `"float32"` or `"float64"`. By default float32, unless an input is float64.
        precision: `"mixed"` for 16-bit matrix products with 32-bit sums, where the processor is
            faster at those. By default, that of `dtype`.
        backend: By default the fastest that is installed for the CPU.
        threads: By default as many as the process may use.

    Attributes:
        graph: The structure, which never changes.
        parameters: Writable arrays by name.
        metadata: Plain data and arrays of your own, saved with the model.
    """

    graph: Graph
    parameters: NamedArrays
    metadata: dict[str, Any]
    backend: Backend
    dtype: np.dtype
    seed: int
    _tensor_names = TensorNames({})
    _origins: Mapping[str, str] = {}  # From a hash of weights to that of their run's first ones.
    _tapes: int = 0  # How many tapes have drawn noise. It is saved, so that a loop resumes exactly.

    def __init__(
        self,
        inputs: Input | Sequence[Input],
        outputs: Operand | Sequence[Operand] | Mapping[str, Operand],
        *,
        seed: int = 0,
        dtype: DTypeLike | None = None,
        precision: str | None = None,
        backend: str | None = None,
        threads: int | None = None,
    ) -> None:
        graph, self._tensor_names = build_graph(inputs, outputs)
        self._start(graph, {}, seed, dtype, choose_backend(backend, threads))
        self._set_precision(precision)

    @classmethod
    def from_graph(
        cls,
        graph: Graph,
        weights: Mapping[str, Array] | None = None,
        *,
        seed: int = 0,
        dtype: DTypeLike | None = None,
        precision: str | None = None,
        backend: str | None = None,
        threads: int | None = None,
    ) -> "Model":
        """Return a model of `graph` with a copy of `weights`. Other parameters start afresh."""
        model = cls.__new__(cls)
        model._start(graph, weights or {}, seed, dtype, choose_backend(backend, threads))
        model._set_precision(precision)
        return model

    def _start(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        seed: int,
        dtype: DTypeLike | None,
        backend: Backend,
    ) -> None:
        if dtype is None:
            dtype = "float64" if any(s.dtype == "float64" for s in graph.inputs) else "float32"
        if dtype not in ("float32", "float64", np.float32, np.float64):
            raise UsageError(f"A model's dtype must be 'float32' or 'float64', but got {dtype!r}.")
        self.graph, self.backend, self.dtype = graph, backend, np.dtype(dtype)
        self.seed = checked("seed", seed, NonNegative[int])
        self.metadata = {}
        named = {str(parameter.name): parameter for parameter in graph.parameters}
        self.parameters = NamedArrays({k: p.shape for k, p in named.items()}, dtype, backend)
        for name, parameter in named.items():
            self.parameters[name] = weights[name] if name in weights else self._draw(parameter)
        self._idle: list[Binder] = []

    def _set_precision(self, precision: str | None) -> None:
        allowed = ("float32", "mixed") if self.dtype == np.float32 else ("float64",)
        if precision is not None and precision not in allowed:
            raise UsageError(
                f"A {self.dtype} model's precision must be {' or '.join(map(repr, allowed))}, "
                f"but got {precision!r}."
            )
        self.backend.mixed_precision = precision == "mixed"
        if precision == "mixed" and (reason := self.backend.why_no_mixed_precision()):
            _say_once(f"precision='mixed' runs in float32 here, because {reason}.")

    @property
    def precision(self) -> str:
        """`"mixed"` if that was asked for, and otherwise the name of `dtype`."""
        is_mixed = self.backend.mixed_precision and self.dtype == np.float32
        return "mixed" if is_mixed else self.dtype.name

    def _draw(self, parameter: Parameter) -> object:
        first = parameter.initial
        if isinstance(first, Initializer | str | type):
            # Seeded by name, so that adding a layer leaves the others' first weights alone.
            random = np.random.default_rng([self.seed, zlib.crc32(str(parameter.name).encode())])
            first = Initializer.resolve(first).sample(random, parameter.shape)
        if parameter.bounds:
            check_within(f"The parameter {parameter.name!r}", first, parameter.bounds)
        return first

    def __call__(self, *inputs: Operand | Mapping[str, Operand], name: str | None = None) -> Any:
        """Wire a copy of this model into another, starting from its present weights.

        Its nodes and parameters keep their names, after `name` and a dot. All calls in one model
        share the parameters of the first.

        Args:
            inputs: A tensor for each input, in order, or one dict of them by name.
            name: By default `part`, then `part_1` and so on.

        Returns:
            The output's tensor. Several are a dict if the model gave them names of their own, and
            otherwise a tuple.
        """
        return service(WireModel)(self, inputs, name)

    def submodel(self, inputs: Places | None = None, outputs: Places | None = None) -> "Model":
        """Return the part between two places, with a copy of its present weights.

        Each argument is one place, a list of them, or a dict that gives them new names. A place
        is a tensor that this model was built from, or the name of an input, node or output.

        Args:
            inputs: Where the part starts, which may be inside the model. By default, those of the
                model's inputs that it needs.
            outputs: Where it ends. By default, at the model's outputs.
        """
        return service(CutModel)(self, inputs, outputs, self._tensor_names.find)

    def predict(self, inputs: Data, *, batch_size: int | None = None) -> Any:
        """Return the outputs for an array, or a dict of arrays by name. Safe from any thread.

        `batch_size` bounds memory by running that many rows at a time. For a list of sequences of
        different lengths, an output that has a time axis is a list too.
        """
        if is_ragged(inputs):
            return service(PredictRagged)(self, inputs, batch_size)
        arrays = self.graph.arrange(inputs)
        try:
            binder = self._idle.pop()
        except IndexError:
            binder = Binder(self.graph, Buffers.of(self.parameters), self.backend, Mode())
        try:
            if batch_size is None and not self.graph.one_at_a_time:
                return self._run(binder, arrays)
            size = (
                1 if self.graph.one_at_a_time else checked("batch_size", batch_size, Positive[int])
            )
            axes = self.graph.batch_axes()
            parts = [
                self._run(binder, take_rows(arrays, axes, slice(start, start + size)))
                for start in range(0, count_rows(arrays, axes), size)
            ]
        finally:
            self._idle.append(binder)
        if len(parts) == 1:
            return parts[0]
        joined = {
            name: np.concatenate(
                [np.atleast_1d(part[name] if isinstance(part, dict) else part) for part in parts],
                self.graph.output_batch_axes.get(name, 0),
            )
            for name in self.graph.outputs
        }
        return joined if len(joined) > 1 else joined.popitem()[1]

    def _run(self, binder: Binder, arrays: list[Array]) -> Any:
        binding = binder.bind(arrays)
        binder.reseed(self.seed)
        binding.load(arrays)
        binding.run()
        return binder.results(binding)

    def stream(self) -> "Stream":
        """Return a new stream, which runs the model a step or a chunk at a time."""
        return Stream(self)

    def tape(self, *, training: bool = True, tuned: bool = True, noise: int | None = None) -> Tape:
        """Return forward and backward passes that change no weight of the model.

        `tuned=False` runs each layer's own code in place of the backend's kernels. Each tape
        draws new dropout masks, but tapes with the same `noise` number draw the same ones.
        """
        if checked("noise", noise, NonNegative[int] | None) is None:
            noise = self._tapes
            self._tapes += training and any(node.layer.stochastic for node in self.graph.nodes)
        return Tape(self._differentiating(training=training, tuned=tuned), self.seed, noise or 0)

    def _differentiating(self, *, training: bool = True, tuned: bool = True) -> Binder:
        """Return a binder for the gradients of every trainable parameter, and of float `inputs`."""
        graph = self.graph
        trained = [str(p.name) for p in graph.parameters if p.trainable and not p.statistic]
        statistics = [str(p.name) for p in graph.parameters if p.statistic and training]
        floats = [s.name for s in graph.inputs if np.dtype(s.dtype or self.dtype).kind == "f"]
        sources = frozenset([*trained, *floats]) - graph.deciding_values()
        mode = Mode(training, sources=sources, seeded=range(len(graph.outputs)), tuned=tuned)
        return Binder(graph, Buffers.of(self.parameters, trained, statistics), self.backend, mode)

    def clone(self, *, dtype: DTypeLike | None = None, backend: str | None = None) -> "Model":
        """Return an independent copy, with the same ties between its own parameters."""
        twin = type(self).__new__(type(self))
        chosen = (
            self.backend if backend is None else choose_backend(backend, self.backend.asked_threads)
        )
        chosen.mixed_precision = self.backend.mixed_precision
        twin._start(self.graph, self.parameters.on_host(), self.seed, dtype or self.dtype, chosen)
        twin.metadata, twin._tapes = copy.deepcopy(self.metadata), self._tapes
        twin._tensor_names = self._tensor_names
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        return self.clone()

    def __reduce__(self) -> tuple[object, ...]:
        """Let a model pass to another process. To keep one, use `tapeloom.save`."""
        make: Callable[..., object] = self.from_graph
        if type(self) is Model:
            make = functools.partial(unpickle, "tapeloom:Model.from_graph")
        placement = {"backend": self.backend.name, "threads": self.backend.asked_threads}
        build = functools.partial(
            make, seed=self.seed, dtype=self.dtype, precision=self.precision, **placement
        )
        state = {"metadata": shareable(self.metadata), "_tapes": self._tapes}
        return build, (self.graph, self.parameters.on_host()), state

    def summary(self, **sizes: int) -> Summary:
        """Describe the nodes, and the arena at these sizes of the free axes (by default 32)."""
        return service(Summarise)(self.graph, self._differentiating(), sizes)

    def profile(
        self,
        inputs: Data,
        targets: Data | None = None,
        *,
        training: bool = False,
        loss: object = None,
        optimizer: Optimizer | str = "adam",
        repeats: int = 10,
    ) -> Profile:
        """Time each node on these inputs, and say which run without a kernel and why.

        With `training` or a `loss`, it times a whole step: both passes, the loss and the optimizer,
        which are as a trainer takes them. The loss is by default cross-entropy for integer
        `targets` and otherwise the squared error, against zeros by default. No weight changes.
        """
        repeats = checked("repeats", repeats, Positive[int])
        training = training or loss is not None or targets is not None
        return service(TimeNodes)(self, inputs, targets, training, loss, optimizer, repeats)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{source.name}{source.shape}" for source in self.graph.inputs)
        count = self.parameters.flat.size
        return f"<Model {inputs} -> {', '.join(self.graph.outputs)}, {count:,} parameters>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class Stream:
    """A model and the state that it has reached. Use one stream from one thread at a time."""

    model: Model

    def __new__(cls, model: Model) -> Self:
        return super().__new__(subclass(cls) if cls is Stream else cls)

    def step(self, inputs: Data) -> Any:
        """Return the outputs for one time step. Neither has a time axis."""
        raise NotImplementedError

    def feed(self, inputs: Data) -> Any:
        """Return the output steps that a chunk of any length, (batch, time, ...), completes."""
        raise NotImplementedError

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state by `node.block`; empty before the first step. It can be set."""
        raise NotImplementedError

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        raise NotImplementedError

    def reset(self, rows: ArrayLike | slice | None = None) -> None:
        """Start some rows afresh, by index or mask. With none, the batch size is free too."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[object, ...]:
        """Copy the model and the state. The buffers, which hold addresses, are made anew."""
        return unpickle, ("tapeloom:Stream", self.model), (None, {"state": self.state})


class WireModel(Protocol):
    def __call__(self, model: Model, arguments: Sequence[object], name: str | None) -> Any: ...


class CutModel(Protocol):
    def __call__(
        self, model: Model, inputs: object, outputs: object, name_of: Callable[[Tensor], str | None]
    ) -> Model: ...


class PredictRagged(Protocol):
    def __call__(self, model: Model, inputs: object, batch_size: int | None) -> Any: ...


class TimeNodes(Protocol):
    def __call__(
        self,
        model: Model,
        inputs: Data,
        targets: Data | None,
        training: bool,
        loss: Any,
        optimizer: Optimizer | str,
        repeats: int,
    ) -> Profile: ...
