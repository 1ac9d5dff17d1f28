"""A plain function of the prediction and the target as a loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, registry
from tapeloom.internal import WiredLoss, build_graph, describe_graph, rebuild_graph
from tapeloom_plugins.training.losses.gates import PredictionGate, TargetGate, check_pairing

_WIDE_TARGET = 16  # Columns to try, for a function that picks several out of its target.


@attrs.frozen(eq=False)
class FunctionLoss(WiredLoss):
    """A loss function as a graph from `prediction` and `target` to each item's loss."""

    graph: Graph

    def saved(self) -> dict[str, object]:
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

    def nodes(self, label: str, reads: tuple[str, ...]) -> tuple[list[Node], list[tl.Parameter]]:
        """Put the function's nodes between the gates for its inputs and the weighted sum."""
        function = self.graph
        nodes = tuple(f"{node.name}." for node in function.nodes)
        chosen = {p.name for p in function.parameters if not str(p.name).startswith(nodes)}

        def inside(name: str | None) -> Any:
            """Put a name under the loss's, unless it is one that the user gave a parameter."""
            return name if name is None or name in chosen else f"{label}.{name}"

        gates = {"prediction": PredictionGate(), "target": TargetGate(function)}
        added = [Node(inside(name), gate, reads, (inside(name),)) for name, gate in gates.items()]
        for node in function.nodes:
            uses = {
                k: attrs.evolve(use, name=inside(use.name)) for k, use in node.parameters.items()
            }
            inputs, outputs = tuple(map(inside, node.inputs)), tuple(map(inside, node.outputs))
            added.append(Node(inside(node.name), node.layer, inputs, outputs, uses))
        total, items = (
            registry.find("losses", "tapeloom:Value")(),
            inside(function.outputs["items"]),
        )
        added.append(Node(label, total, (items, None, *reads[2:]), (label,)))
        return added, [attrs.evolve(p, name=inside(p.name)) for p in function.parameters]


def wire_loss(given: object, prediction: Callable[[], tl.Input]) -> WiredLoss:
    """Return the loss of a function, of its graph, or of what `FunctionLoss.saved` gave."""
    if isinstance(given, Mapping):
        return FunctionLoss.from_saved(given)
    return FunctionLoss(
        given
        if isinstance(given, Graph)
        else _wire(cast(Callable[..., object], given), prediction())
    )


def _possible_targets(shape: Sequence[int | str | None]) -> Iterator[tl.Input]:
    rows = tuple(shape[:-1])
    shorter = [tuple(shape[:count]) for count in range(len(shape) - 1, 0, -1)]
    for axes in (shape, *shorter, (*rows, 1), (*rows, _WIDE_TARGET), (*shape, _WIDE_TARGET)):
        yield from (tl.Input("target", axes, dtype) for dtype in (None, "int64", "bool"))


def _wire(function: Callable[..., object], prediction: tl.Input) -> Graph:
    """Call a function on tensors, with the first kind of target that it can be applied to."""
    errors = []
    for target in _possible_targets(prediction.shape):
        try:
            items = function(prediction, target)
            if not isinstance(items, tl.Tensor):
                raise tl.UsageError(f"It must return a tensor of losses, but gave {items!r:.80}.")
            graph, _ = build_graph([prediction, target], {"items": items})
            check_pairing(graph, prediction.spec(), target.spec())
            return graph
        except (tl.UsageError, IndexError, TypeError, ValueError) as error:
            errors.append(error)
    raise tl.UsageError(
        f"The loss function cannot be applied to a prediction of shape {prediction.shape} and a "
        f"target. With a target of that shape: {errors[0]}"
    ) from errors[0]
