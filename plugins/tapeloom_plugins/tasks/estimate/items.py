"""A graph that gives each item's loss, where a trainer's gives only their sum."""

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Use
from tapeloom.internal import Objective
from tapeloom_plugins.formulas.replacing import Replacement, named_after

COLUMNS = ("losses", "counted", "residuals")
"""What lies along the last axis of what `Items` gives."""


@attrs.frozen(eq=False)
class Items(Replacement[tl.Loss]):
    """A loss that gives three numbers for each item, on a new last axis.

    They are its weighted loss, whether it counts, and the residual whose square that loss is. The
    last is 0 but for the mean squared error.
    """

    constant_inputs = (1, 2, 3)

    def output(self, prediction: tl.Spec, *others: tl.Spec) -> tl.Spec:
        self.original.output(prediction, *others)
        return prediction.with_shape(*self.original.items(prediction, others[0]), len(COLUMNS))

    def parameters(self, *inputs: tl.Spec) -> dict[str, tl.Parameter]:
        return self.original.parameters(*inputs)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return self.original.scratch(site) | {"totals": tl.Scratch((2,))}

    def forward(self, call: tl.Call) -> None:
        loss, xp, scratch = self.original, call.xp, call.scratch
        loss.forward(attrs.evolve(call, outputs=(scratch["totals"],)))
        weights = scratch["weights"] * loss.scale
        residuals = xp.zeros_like(weights)
        if type(loss) is tl.losses.MSE:
            errors = call.input - scratch["target"]
            residuals = xp.where(weights > 0, errors * xp.sqrt(weights), 0.0)
        columns = scratch["losses"] * loss.scale, xp.where(weights > 0, 1.0, 0.0), residuals
        call.output[...] = xp.stack(columns, -1)


def has_items(objective: Objective) -> bool:
    """Whether every loss is measured item by item, and added up by the base class."""
    kinds = (type(loss) for loss in objective.losses.values() if isinstance(loss, tl.Loss))
    return all(k.forward is tl.Loss.forward and k.measure is not tl.Loss.measure for k in kinds)


def true_graph(objective: Objective) -> Graph:
    """Return the objective's graph without scales on gradients, which would move the optimum."""
    graph = objective.loss_graph
    nodes = (
        attrs.evolve(node, parameters={k: Use(u.name, u.transposed) for k, u in uses.items()})
        if (uses := node.parameters)
        else node
        for node in graph.nodes
    )
    return attrs.evolve(graph, nodes=tuple(nodes))


def itemised(graph: Graph) -> Graph:
    """Return an objective's graph with `Items` in the place of each loss."""
    nodes = (
        attrs.evolve(node, layer=named_after(Items, node.layer)(node.layer))  # type: ignore[arg-type]
        if node.name in graph.outputs
        else node
        for node in graph.nodes
    )
    return attrs.evolve(graph, nodes=tuple(nodes))


def need_items(objective: Objective, purpose: str) -> None:
    """Raise `UsageError` unless each item's loss can be had."""
    if not has_items(objective):
        raise tl.UsageError(
            f"{purpose} needs each item's loss, but this loss gives only their sum. "
            "Use one that defines `measure`, or a function."
        )
