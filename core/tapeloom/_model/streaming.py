"""What the core needs to know about running a graph in chunks of time. A plugin works it out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import attrs

from tapeloom._graph.call import Array, Call
from tapeloom._graph.graph import Graph
from tapeloom._plugins.registry import registry


class StreamingPlan(Protocol):
    """How a graph gives in chunks what it gives on a whole sequence.

    Attributes:
        graph: The graph, with nodes added that carry state. Its values keep their names.
        step_graph: The same, for chunks of one step. Its calls may hold state of their own.
        stateful: The nodes of either that are to be given state.
        input_axes: Each input's time axis, if it has one.
        output_axes: Each output's likewise.
    """

    graph: Graph
    step_graph: Graph
    stateful: frozenset[str]
    input_axes: tuple[int | None, ...]
    output_axes: tuple[int | None, ...]

    def read_held(self, calls: Sequence[Call]) -> dict[str, Array]:
        """Return the state that calls hold themselves, as `graph` would have it."""

    def write_held(self, calls: Sequence[Call], state: Mapping[str, Array]) -> None:
        """Give calls their part of a state."""


def plan_streaming(graph: Graph, dtype: Any, losses: Collection[str] = ()) -> StreamingPlan:
    """Return the plan, or raise `UsageError`. `losses` are outputs that only sum up a chunk."""
    plan: StreamingPlan = registry.find("services", "plan_streaming")(graph, dtype, losses)
    return plan


def without_padding(graph: Graph) -> Graph:
    """Return a graph without the inputs that describe padding, such as lengths."""
    nodes = []
    for node in graph.nodes:
        omitted = node.layer.padding_inputs
        inputs = tuple(None if at in omitted else name for at, name in enumerate(node.inputs))
        nodes.append(attrs.evolve(node, inputs=inputs))
    return attrs.evolve(graph, nodes=tuple(nodes)).pruned()
