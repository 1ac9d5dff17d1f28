"""The nodes and parameters that a loss adds to a graph, be it a `Loss` or a plain function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._contracts.loss import Loss
from tapeloom._graph.building import build_graph
from tapeloom._graph.graph import Graph, Node, Use
from tapeloom._graph.layer import Layer
from tapeloom._graph.shapes import free_specs
from tapeloom._graph.sizes import Size
from tapeloom._graph.tensors import Axes, Input, Parameter, Tensor
from tapeloom._plugins.registry import registry
from tapeloom._snapshots.snapshot import describe_graph, rebuild_graph
from tapeloom._training.loss_inputs import PredictionGate, TargetGate, check_pairing

_WIDE_TARGET = 16  # Columns to try, for a function that picks several out of its target.


@attrs.frozen(eq=False)
class FunctionLoss:
    """A loss function as a graph from `prediction` and `target` to each item's loss."""

    graph: Graph

    needs_target: ClassVar[bool] = True
    logits: ClassVar[None] = None
    reduction: ClassVar[str] = "mean"
    scale: ClassVar[float] = 1.0

    def saved(self) -> dict[str, Any]:
        """Return it as plain data. Values that never train are part of what the function is."""
        fixed = [p for p in self.graph.parameters if not p.trainable]
        constants = {
            p.name: np.asarray(p.initial)
            for p in fixed
            if isinstance(p.initial, np.ndarray | np.generic | float | int)
        }
        return {"function": describe_graph(self.graph), "constants": constants}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "FunctionLoss":
        """Undo `saved`."""
        graph, constants = rebuild_graph(saved["function"]), saved["constants"]
        parameters = [
            attrs.evolve(p, initial=constants.get(p.name, p.initial if p.trainable else "uniform"))
            for p in graph.parameters
        ]
        return cls(attrs.evolve(graph, parameters=tuple(parameters)))


def resolve_loss(given: Any, graph: Graph, value: str) -> Loss | FunctionLoss:
    """Return the loss for a value of `graph`, from a loss, its name, a function or a saved one."""
    if isinstance(given, FunctionLoss):
        return given
    if isinstance(given, Mapping) and "function" in given:
        return FunctionLoss.from_saved(given)
    if callable(given) and not isinstance(given, Loss | type):
        return FunctionLoss(_wire(given, Input("prediction", _axes_of(graph, value))))
    return Loss.resolve(given)


def loss_nodes(
    loss: Loss | FunctionLoss, label: str, reads: tuple[str, ...], graph: Graph
) -> tuple[list[Node], list[Parameter]]:
    """Return nodes that end in `label`, and their parameters.

    `reads` names the prediction, which is a value of `graph`, the target, the weights and the mask.
    """
    if isinstance(loss, FunctionLoss):
        return _function_nodes(loss.graph, label, reads)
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


def _function_nodes(
    function: Graph, label: str, reads: tuple[str, ...]
) -> tuple[list[Node], list[Parameter]]:
    """Put a function's nodes between the gates for its inputs and the weighted sum."""
    nodes = tuple(f"{node.name}." for node in function.nodes)
    chosen = {p.name for p in function.parameters if not str(p.name).startswith(nodes)}

    def inside(name: str | None) -> Any:
        """Put a name under the loss's, unless it is one that the user gave a parameter."""
        return name if name is None or name in chosen else f"{label}.{name}"

    gates = {"prediction": PredictionGate(), "target": TargetGate(function)}
    added = [Node(inside(name), gate, reads, (inside(name),)) for name, gate in gates.items()]
    for node in function.nodes:
        uses = {k: attrs.evolve(use, name=inside(use.name)) for k, use in node.parameters.items()}
        inputs, outputs = tuple(map(inside, node.inputs)), tuple(map(inside, node.outputs))
        added.append(Node(inside(node.name), node.layer, inputs, outputs, uses))
    total, items = registry.find("losses", "tapeloom:Value")(), inside(function.outputs["items"])
    added.append(Node(label, total, (items, None, *reads[2:]), (label,)))
    return added, [attrs.evolve(p, name=inside(p.name)) for p in function.parameters]


def _axes_of(graph: Graph, value: str) -> Axes:
    """Return the shape of a value, with a name for each axis that depends on the data."""
    shape = free_specs(graph, "float32")[value].shape
    names = {size: f"axis {at}" if at else "batch" for at, size in reversed(list(enumerate(shape)))}
    return tuple(names[size] if isinstance(size, Size) else int(size) for size in shape)


def _possible_targets(shape: Sequence[int | str | None]) -> Iterator[Input]:
    rows = tuple(shape[:-1])
    shorter = [tuple(shape[:count]) for count in range(len(shape) - 1, 0, -1)]
    for axes in (shape, *shorter, (*rows, 1), (*rows, _WIDE_TARGET), (*shape, _WIDE_TARGET)):
        yield from (Input("target", axes, dtype) for dtype in (None, "int64", "bool"))


def _wire(function: Callable[..., Any], prediction: Input) -> Graph:
    """Call a function on tensors, with the first kind of target that it can be applied to."""
    errors = []
    for target in _possible_targets(prediction.shape):
        try:
            items = function(prediction, target)
            if not isinstance(items, Tensor):
                raise UsageError(f"It must return a tensor of losses, but gave {items!r:.80}.")
            graph, _ = build_graph([prediction, target], {"items": items})
            check_pairing(graph, prediction.spec(), target.spec())
            return graph
        except (UsageError, IndexError, TypeError, ValueError) as error:
            errors.append(error)
    raise UsageError(
        f"The loss function cannot be applied to a prediction of shape {prediction.shape} and a "
        f"target. With a target of that shape: {errors[0]}"
    ) from errors[0]
