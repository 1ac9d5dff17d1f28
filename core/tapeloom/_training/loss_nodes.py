"""The nodes and parameters that a loss adds to a graph."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol

import attrs

from tapeloom._contracts.loss import Loss
from tapeloom._graph.graph import Graph
from tapeloom._graph.layer import Layer
from tapeloom._graph.node import Node, Use
from tapeloom._graph.shapes import free_specs
from tapeloom._graph.sizes import Size
from tapeloom._graph.tensors import Axes, Input, Parameter
from tapeloom._plugins.services import service


class WiredLoss(Protocol):
    """A loss function as a `graph` from `prediction` and `target` to each item's loss."""

    needs_target: ClassVar[bool] = True
    logits: ClassVar[None] = None
    reduction: ClassVar[str] = "mean"
    scale: ClassVar[float] = 1.0

    @property
    def graph(self) -> Graph: ...

    def saved(self) -> dict[str, object]: ...

    def nodes(self, label: str, reads: tuple[str, ...]) -> tuple[list[Node], list[Parameter]]: ...


class WireLoss(Protocol):
    def __call__(self, given: object, prediction: Callable[[], Input]) -> WiredLoss: ...


class LogitsOf(Protocol):
    def __call__(
        self, graph: Graph, value: str, wanted: Literal["sigmoid", "softmax"] | Literal["either"]
    ) -> list[Node]: ...


def resolve_loss(given: Any, graph: Graph, value: str) -> Loss | WiredLoss:
    """Return the loss for a value of `graph`, from a loss, its name, a function or a saved one."""
    is_saved = isinstance(given, Graph) or (isinstance(given, Mapping) and "function" in given)
    if is_saved or (callable(given) and not isinstance(given, Loss | type)):
        return service(WireLoss)(given, lambda: Input("prediction", _axes_of(graph, value)))
    return Loss.resolve(given)


def loss_nodes(
    loss: Loss | WiredLoss, label: str, reads: tuple[str, ...], graph: Graph
) -> tuple[list[Node], list[Parameter]]:
    """Return nodes that end in `label`, and their parameters.

    `reads` names the prediction, which is a value of `graph`, the target, the weights and the mask.
    """
    if not isinstance(loss, Loss):
        return loss.nodes(label, reads)
    declared = {}
    if type(loss).parameters is not Layer.parameters:
        # No target has been seen yet, so the prediction's spec stands in for it.
        spec = Input("prediction", _axes_of(graph, reads[0])).spec()
        declared = loss.parameters(spec, spec, None, None)
    named = {
        role: attrs.evolve(p, name=p.name or f"{label}.{role}") for role, p in declared.items()
    }
    uses = {role: Use(str(parameter.name)) for role, parameter in named.items()}
    return [Node(label, loss, reads, (label,), uses)], list(named.values())


def ends_in_free_axis(graph: Graph, value: str) -> bool:
    """Whether the size of a value's last axis depends on the data."""
    return any(isinstance(axis, str) for axis in _axes_of(graph, value)[-1:])


def _axes_of(graph: Graph, value: str) -> Axes:
    """Return the shape of a value, with a name for each axis that depends on the data."""
    shape = free_specs(graph, "float32")[value].shape
    names = {size: f"axis {at}" if at else "batch" for at, size in reversed(list(enumerate(shape)))}
    return tuple(names[size] if isinstance(size, Size) else int(size) for size in shape)
