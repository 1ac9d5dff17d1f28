"""Chunks with padding: whatever carries state stops at each row's length, as a cell does."""

from collections.abc import Collection, Mapping
from fractions import Fraction

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.streaming.counting import Clock
from tapeloom_plugins.streaming.specs import Specs, origins
from tapeloom_plugins.streaming.timing import RefusalError


@attrs.frozen
class _Rescaled(tl.Layer):
    """Lengths in other units, of which there are `new` for each `old`, rounded up."""

    new: int
    old: int

    def forward(self, call: tl.Call) -> None:
        call.output[...] = (call.input * self.new + self.old - 1) // self.old


def counters(graph: Graph) -> set[str]:
    """Return the nodes that count steps for nothing but `lengths`, which holds in a chunk too."""
    others = set(graph.outputs.values())
    found = set()
    for node in reversed(graph.nodes):
        is_count = isinstance(node.layer, tl.layers.ReduceSum | tl.layers.Cast)
        if is_count and others.isdisjoint(node.outputs):
            found.add(node.name)
        if node.name not in found or isinstance(node.layer, tl.layers.ReduceSum):
            others.update(node.reads(without=_padding_inputs(node)))
    return found


def without_lengths(graph: Graph, but: Collection[str] = ()) -> Graph:
    """Return a graph in which only the nodes `but` are given lengths."""
    nodes = []
    for node in graph.nodes:
        omitted = () if node.name in but else _padding_inputs(node)
        inputs = tuple(None if at in omitted else name for at, name in enumerate(node.inputs))
        nodes.append(attrs.evolve(node, inputs=inputs))
    return attrs.evolve(graph, nodes=tuple(nodes)).pruned()


def with_lengths(specs: Specs, rates: Mapping[str, Fraction], *, lags: bool) -> Graph:
    """Give a cell's lengths to every other carrier of state that runs over the same input."""
    graph = specs.graph
    carriers = [node for node in graph.nodes if node.name in rates and node.layer.padding_inputs]
    # Lengths that follow from shapes alone, as exporters write them, leave nothing out.
    given = {n.name: k for n in carriers if (k := lengths_of(n)) and specs[k].value is None}
    if given and lags:
        raise RefusalError(
            f"{next(iter(given))} is given lengths, in a model with a window that has no padding. "
            'Give that window padding="causal".'
        )
    timed = {s.name for s, at in zip(graph.inputs, specs.input_axes, strict=True) if at is not None}
    sequences = origins(graph, by_shape=True)
    changed = dict[str, list[Node]]()
    cells = [node for node in carriers if node.name in given]
    for node in (node for node in carriers if not lengths_of(node)):
        mine = timed if isinstance(node.layer, Clock) else timed & sequences[node.outputs[0]]
        near = [cell for cell in cells if mine & sequences[cell.outputs[0]]]
        alike = [cell for cell in near if rates[cell.name] == rates[node.name]] or near
        units = {given[cell.name]: rates[node.name] / rates[cell.name] for cell in alike}
        rows = specs[node.inputs[0]].shape[getattr(node.layer, "batch_axis", 0)]
        if len(units) > 1 or any(specs[name].shape != (rows,) for name in units):
            raise RefusalError(
                f"{node} carries state, but no one of {sorted(units)} fits its rows."
            )
        for name, unit in units.items():
            scaled = f"{node.name}/lengths"
            scaling = [Node(scaled, _Rescaled(*unit.as_integer_ratio()), (name,), (scaled,))]
            (at,) = node.layer.padding_inputs
            inputs = (*(*node.inputs, None)[:at], name if unit == 1 else scaled)
            own = attrs.evolve(node, inputs=(*inputs, *node.inputs[at + 1 :]))
            changed[node.name] = [*scaling * (unit != 1), own]
    if not changed:
        return graph
    first = attrs.evolve(graph, outputs={name: name for name in given.values()}).pruned().nodes
    rest = (new for n in graph.nodes if n not in first for new in changed.get(n.name, [n]))
    return attrs.evolve(graph, nodes=(*first, *rest))


def lengths_of(node: Node) -> str:
    """Return the name of a node's lengths, or "" if it is given none."""
    return "".join(node.inputs[at] or "" for at in _padding_inputs(node) if node.inputs[at:])


def _padding_inputs(node: Node) -> tuple[int, ...]:
    is_causal = isinstance(node.layer, tl.layers.MultiHeadAttention) and node.layer.causal
    return (3,) if is_causal else node.layer.padding_inputs
