"""The contracts for layers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

import attrs
from numpy.typing import DTypeLike

from tapeloom._base.errors import MissingMethodError
from tapeloom._base.settings import checked
from tapeloom._graph.call import Call, Passes, Scratch, Shape, Site, Spec
from tapeloom._graph.inheriting import disinherit, not_callable
from tapeloom._graph.node import Node
from tapeloom._graph.tensors import Operand, Parameter, Shared, Tensor
from tapeloom._graph.wiring import connect, scope
from tapeloom._plugins.component import Component


@attrs.frozen
class Layer(Component):
    """An operation and its settings. Calling it on tensors adds a node with new parameters.

    A subclass writes `forward`, and overrides whichever other methods it needs. Those that take
    specs get one for each input. Without a `backward` that was written for its `forward`, that
    is traced, and the gradient is derived from it.
    """

    _kind = "layers"

    backward_reads: ClassVar[tuple[str, ...]] = ("inputs", "outputs")
    """What `backward` reads. Leaving one out lets the arena reuse its memory sooner."""
    value_inputs: ClassVar[tuple[int, ...]] = ()
    """Positions of inputs whose contents decide the output's shape. Their specs have a `value`."""
    shape_inputs: ClassVar[tuple[int, ...]] = ()
    """Positions of inputs of which only the spec is read, never the contents."""
    constant_inputs: ClassVar[tuple[int, ...]] = ()
    """Positions of inputs that by definition get no gradient, such as targets."""
    padding_inputs: ClassVar[tuple[int, ...]] = ()
    """Positions of optional inputs that give the rows' lengths, which a stream can omit."""
    differentiable: ClassVar[bool] = True
    """If false, a gradient that must pass through this layer is an error."""
    surrogate_gradient: ClassVar[bool] = False
    """Whether its gradient is on purpose not the derivative, which the checks then accept."""
    stochastic: ClassVar[bool] = False
    """Whether `forward` may use `call.random`, so that it must never be folded to a constant."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        disinherit(cls, Layer, "forward", ("backward", "mixed_axes"), always=("prepare", "is_view"))

    def __call__(
        self,
        *inputs: Operand | None,
        name: str | None = None,
        parameters: Mapping[str, Operand | Shared] | None = None,
    ) -> Tensor:
        """Add a node, and return its output tensor, or a tuple if it has several.

        `parameters` gives existing parameters or computed tensors for some roles.
        """
        return cast(Tensor, connect(_label(self, inputs, name), inputs, name, parameters or {}))

    def output(self, *inputs: Any, **_: Any) -> Spec | tuple[Spec, ...]:
        """Check the inputs, raising `UsageError`, and return the output. By default, the input."""
        (only,) = inputs
        return only.with_shape(*only.shape)  # type: ignore[no-any-return]

    def parameters(self, *inputs: Any, **_: Any) -> dict[str, Parameter]:
        """Declare parameters by role."""
        return {}

    def state(self, *inputs: Any, **_: Any) -> dict[str, Shape]:
        """Declare state, batch first, that streams and truncated BPTT carry between calls."""
        return {}

    def mixed_axes(self, position: int, *inputs: Any, **_: Any) -> tuple[int, ...] | None:
        """Declare the axes of one input along which elements meet or move, or None for unknown.

        Along every other axis, each place is treated alike and by itself, so that the axis can be
        the batch, or the time of a stream.
        """
        return None

    def scratch(self, site: Site) -> dict[str, Scratch]:
        """Ask for working memory in the arena."""
        return {}

    def is_view(self, site: Site) -> bool:
        """Whether the output is the first input's memory reshaped, so that nothing need run."""
        return False

    def inlined_nodes(
        self, node: Node, inputs: Sequence[Any], dtype: DTypeLike
    ) -> list[Node] | None:
        """Return nodes that take this one's place at these specs, such as the branch it picks.

        They give `node`'s outputs, and are named `f"{node.name} > {part}"`.
        """
        return None

    def forward(self, call: Call) -> None:
        """Fill `call.outputs`."""
        raise MissingMethodError(f"{type(self).__name__} must define forward(self, call).")

    def backward(self, call: Call) -> None:
        """Fill those of `call.input_gradients` and `call.parameter_gradients` that are there."""
        raise not_callable(self, "backward", "forward")

    def prepare(self, call: Call) -> Passes:
        """Return the forward and backward passes. Override it to do set-up once per binding."""
        return functools.partial(self.forward, call), functools.partial(self.backward, call)


@attrs.frozen
class Composite(Layer):
    """A layer that only wires others. Graphs and files hold its parts, named `outer.inner`."""

    def __call__(
        self,
        *inputs: Operand | None,
        name: str | None = None,
        parameters: Mapping[str, Operand | Shared] | None = None,
    ) -> Tensor:
        """Add the parts. Keys of `parameters` are `part.role`."""
        with scope(_label(self, inputs, name), name, parameters or {}):
            return cast(Tensor, self.compose(*inputs))

    def compose(self, *inputs: Any, **_: Any) -> Any:
        """Call other layers on the input tensors, and return the output."""
        raise MissingMethodError(f"{type(self).__name__} must define compose(self, *inputs).")


def _label(layer: Layer, inputs: Sequence[object], name: str | None) -> Node:
    # Values have no names yet, but a layer that is folded may look for one for each input.
    read = tuple(None if item is None else f"input_{at}" for at, item in enumerate(inputs))
    return Node(checked("A node's name", name, str | None) or "A node", layer, read, ())


def origin_of(tensor: Tensor) -> tuple[Layer, tuple[Operand | None, ...]]:
    """Return the layer that gives a tensor, and the inputs that it was called on."""
    return tensor._origin.label.layer, tensor._origin.inputs
