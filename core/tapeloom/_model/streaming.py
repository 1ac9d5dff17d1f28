"""What the core needs to know about running a graph in chunks of time. A plugin works it out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._contracts.cell import Cell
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

    @property
    def row_shapes(self) -> Mapping[str, tuple[int | None, ...]]:
        """Each block of state's shape for one row, with None for a size that the inputs decide.

        The first size is above 1 if the model merges another axis into the batch. It is None if
        the rows cannot then be told apart.
        """

    def read_held(self, calls: Sequence[Call]) -> dict[str, Array]:
        """Return the state that calls hold themselves, as `graph` would have it."""

    def write_held(self, calls: Sequence[Call], state: Mapping[str, Array]) -> None:
        """Give calls their part of a state."""


def plan_streaming(graph: Graph, dtype: Any, losses: Collection[str] = ()) -> StreamingPlan:
    """Return the plan, or raise `UsageError`. `losses` are outputs that only sum up a chunk."""
    plan: StreamingPlan = registry.find("services", "plan_streaming")(graph, dtype, losses)
    return plan


def places_per_row(plan: StreamingPlan, block: str) -> int:
    """Return how many places on the first axis of a block of state belong to each row."""
    if (places := plan.row_shapes.get(block, (1,))[0]) is None:
        raise UsageError(
            f"The state {block!r} cannot be split into the batch's rows. Where another axis is "
            "merged into the batch, it must have a fixed size and come after the batch."
        )
    return places


def plan_unpadded(graph: Graph, dtype: Any) -> StreamingPlan:
    """Return the plan for a stream that is given no lengths, since its chunks have no padding."""
    whole = _without_padding(graph)
    plan = plan_streaming(whole, dtype)
    counted = {source.name for source in whole.inputs}  # Lengths that come from these still hold.
    for node in graph.nodes:
        if counted.intersection(node.reads(without=node.layer.shape_inputs)):
            counted.update(node.outputs)
    # A cell along another axis, such as the encoder of a memory, still needs its lengths.
    apart = {
        node.name
        for node in graph.nodes
        if isinstance(node.layer, Cell)
        and (lengths := node.layer.by_role(node.inputs).lengths)
        and (node.name not in plan.stateful or lengths in counted)
    }
    return plan_streaming(_without_padding(graph, but=apart), dtype) if apart else plan


def _without_padding(graph: Graph, but: Collection[str] = ()) -> Graph:
    nodes = []
    for node in graph.nodes:
        omitted = () if node.name in but else node.layer.padding_inputs
        inputs = tuple(None if at in omitted else name for at, name in enumerate(node.inputs))
        nodes.append(attrs.evolve(node, inputs=inputs))
    return attrs.evolve(graph, nodes=tuple(nodes)).pruned()
