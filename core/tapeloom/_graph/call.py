"""What a layer is handed: specs when it is bound, and buffers when it runs."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, cast

import attrs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tapeloom._base.pickling import Picklable
from tapeloom._graph.node import Node
from tapeloom._graph.sizes import Length, Size, evaluate, free_axes

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Passes: TypeAlias = tuple[Callable[[], object], Callable[[], object]]


class ArrayModule(Protocol):
    """NumPy or a look-alike, such as CuPy or the tracer's, whose functions give arrays."""

    def __getattr__(self, name: str) -> Callable[..., Array]: ...


def _as_dtype(dtype: DTypeLike | None) -> np.dtype:
    return np.dtype(dtype)


@attrs.frozen
class Spec(Picklable):
    """An array's shape and dtype, and its `value` where that is known before running.

    Until a model is bound to arrays, a size that follows its free axes is a `Size`. A value that
    follows them is an array of such objects, or a single unknown one if it is too large for that.
    """

    FLOAT: ClassVar[np.dtype[np.generic]] = np.dtype([("float", "u1")])
    """Stands for the model's floating-point type, for a layer with no float input to copy."""

    shape: Shape
    dtype: np.dtype[Any] = attrs.field(converter=_as_dtype)
    value: Array | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        if Size not in map(type, self.shape):
            return math.prod(map(int, self.shape))  # NumPy's integers would wrap round.
        return math.prod([int(n) if isinstance(n, np.integer) else n for n in self.shape])

    @property
    def axes(self) -> tuple[int | str | None, ...]:
        """Its shape with a free axis's name, or else None, for each size that is not fixed."""
        return tuple(size.name if isinstance(size, Size) else int(size) for size in self.shape)

    @property
    def is_free(self) -> bool:
        """Whether its shape or its value follows a free axis."""
        return Size in map(type, self.shape) or (self.value is not None and self.value.dtype == "O")

    @property
    def sizes(self) -> tuple[Length, ...]:
        """Its shape, and the elements of a value that follows a free axis."""
        is_free = self.value is not None and self.value.dtype == object
        return (*self.shape, *self.value.flat) if is_free else self.shape  # type: ignore[union-attr]

    def with_shape(self, *shape: Length) -> "Spec":
        """Return a spec of the same dtype and another shape."""
        return Spec(cast(Shape, shape), self.dtype)

    def at(self, axes: Mapping[Size, Length]) -> "Spec":
        """Return it at these sizes of the free axes. Any that are left out stay free."""
        given = {axis: axes.get(axis, axis) for axis in free_axes(self.sizes)}
        numbers, value = [evaluate(size, given) for size in self.sizes], self.value
        shape = tuple(numbers[: self.ndim])
        if value is not None and value.dtype == object:
            value = np.array(numbers[self.ndim :], object).reshape(value.shape)
            if not free_axes(numbers):
                value = np.broadcast_to(value.astype(self.dtype), shape)
            elif value.shape == shape and not free_axes(value.flat):
                value = value.astype(self.dtype)
        return Spec(shape, self.dtype, value)


@attrs.frozen
class Scratch:
    """A request for working memory, by default of the first output's dtype.

    A `"saved"` buffer keeps its contents from forward to backward; the others last one pass.
    """

    shape: Shape
    lifetime: Literal["saved", "forward", "backward"] = "saved"
    dtype: DTypeLike | None = None


@attrs.frozen(eq=False)
class Site:
    """A node together with the concrete shapes and the mode in which it is about to run.

    Attributes:
        node: The layer, and the names of the values it reads and writes.
        inputs: A spec for each input, or None for an omitted one.
        outputs: A spec for each output.
        parameters: Specs by role.
        state: Specs of carried state by role; empty unless state is being carried.
        training: Whether the tape is in training mode.
        updating: Whether the layer should update its statistics.
        wanted: The names of the inputs and parameters whose gradients are needed.
        dtype: That of the model's floats.
        shared: The names of the model's parameters, which all batches share.
        memo: A place for work that need not be done again at other shapes. All of one node's
            sites share it, for as long as one trainer, stream or tape lasts.
        model_memo: Likewise, but for all the sites of a model, for as long as that lasts.
    """

    node: Node
    inputs: tuple[Any, ...]
    outputs: tuple[Spec, ...]
    parameters: dict[str, Spec] = attrs.Factory(dict)
    state: dict[str, Spec] = attrs.Factory(dict)
    training: bool = False
    updating: bool = False
    wanted: frozenset[str] = frozenset()
    dtype: np.dtype[Any] = attrs.field(default="float32", converter=_as_dtype, kw_only=True)
    shared: frozenset[str] = attrs.field(default=frozenset(), repr=False, kw_only=True)
    memo: dict[Any, Any] = attrs.field(factory=dict, repr=False)
    model_memo: dict[Any, Any] = attrs.field(factory=dict, repr=False, kw_only=True)


@attrs.define
class Context:
    """What all the calls of a pass share: their random numbers, and the link to other ranks."""

    sum_across_ranks: Callable[[Array], None] = lambda array: None
    seed: tuple[int, ...] = (0,)
    generator: "np.random.Generator | None" = None


@attrs.define(eq=False)
class Call:
    """The buffers of one node. Their contents are arbitrary until written: never add to them.

    Attributes:
        xp: The array module, NumPy or a look-alike.
        site: The specs, mode and node of this call.
        inputs: Read-only. None stands for an omitted input.
        outputs: For `forward` to fill.
        parameters: Read-only, by role.
        scratch: The buffers that `Layer.scratch` asked for. A layer may add constant tables.
        state: Carried state on entry, read-only. Empty means "start from zero".
        next_state: For `forward` to fill, with the same keys as `state`.
        updates: New values of statistics, for `forward` to fill. Empty when they are frozen.
        output_gradients: Read-only.
        input_gradients: For `backward` to fill. None marks one that nothing needs.
        parameter_gradients: For `backward` to fill. Frozen roles are absent.
    """

    xp: Any
    site: Site
    inputs: tuple[Any, ...]
    outputs: tuple[Array, ...]
    parameters: dict[str, Array] = attrs.Factory(dict)
    scratch: dict[str, Array] = attrs.Factory(dict)
    state: dict[str, Array] = attrs.Factory(dict)
    next_state: dict[str, Array] = attrs.Factory(dict)
    updates: dict[str, Array] = attrs.Factory(dict)
    output_gradients: tuple[Array, ...] = ()
    input_gradients: tuple[Array | None, ...] = ()
    parameter_gradients: dict[str, Array] = attrs.Factory(dict)
    _context: Context = attrs.Factory(Context)

    @property
    def input(self) -> Array:
        """The first input."""
        return self.inputs[0]  # type: ignore[no-any-return]

    @property
    def output(self) -> Array:
        """The first output."""
        return self.outputs[0]

    @property
    def output_gradient(self) -> Array:
        """The gradient of the first output."""
        return self.output_gradients[0]

    @property
    def input_gradient(self) -> Array | None:
        """The buffer for the first input's gradient, or None if nothing needs it."""
        return self.input_gradients[0]

    @property
    def training(self) -> bool:
        """Whether the tape is in training mode."""
        return self.site.training

    @property
    def random(self) -> "np.random.Generator":
        """The only source of randomness for a layer. It follows the run's seed and step."""
        context = self._context
        if context.generator is None:
            words = np.random.SeedSequence(context.seed).generate_state(1, np.uint64)
            context.generator = self.xp.random.default_rng(int(words[0]))
        return context.generator

    def sum_across_ranks(self, array: Array) -> None:
        """Add up, in place, a statistic of the batch over the processes that share the batch."""
        self._context.sum_across_ranks(array)
