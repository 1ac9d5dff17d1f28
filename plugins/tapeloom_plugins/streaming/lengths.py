"""Chunks with padding: whatever carries state stops at each row's length, as a cell does."""

from collections.abc import Collection

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.streaming.carriers import Begin, History
from tapeloom_plugins.streaming.timing import RefusalError
from tapeloom_plugins.streaming.trials import TimeAxes, Trials


def counters(graph: Graph) -> set[str]:
    """Return the nodes that count steps for nothing but `lengths`, which holds in a chunk too."""
    others = set(graph.outputs.values())
    found = set()
    for node in reversed(graph.nodes):
        is_count = isinstance(node.layer, tl.layers.ReduceSum | tl.layers.Cast)
        if is_count and others.isdisjoint(node.outputs):
            found.add(node.name)
        if node.name not in found or isinstance(node.layer, tl.layers.ReduceSum):
            others.update(node.reads(without=node.layer.padding_inputs))
    return found


def with_lengths(graph: Graph, stateful: Collection[str], axes: TimeAxes, dtype: object) -> Graph:
    """Give a cell's lengths to every other carrier of state that runs over the same input."""
    carriers = [
        node
        for node in graph.nodes
        if node.name in stateful and isinstance(node.layer, tl.Cell | History | Begin)
    ]
    given = {node.name: _lengths(node) for node in carriers if _lengths(node)}
    if not given or len(given) == len(carriers):
        return graph
    origins = {s.name: {s.name} for s, at in zip(graph.inputs, axes, strict=True) if at is not None}
    for node in graph.nodes:
        reads = node.reads(without=node.layer.padding_inputs)
        found = {origin for name in reads for origin in origins.get(name, ())}
        origins |= dict.fromkeys(node.outputs, found)
    specs, changed = Trials(graph, dtype, axes).short, dict[str, Node]()
    cells = [node for node in carriers if node.name in given]
    for node in (node for node in carriers if node.name not in given):
        mine = origins[node.outputs[0]]
        names = {given[cell.name] for cell in cells if mine & origins[cell.outputs[0]]}
        # Lengths that follow from shapes alone, as exporters write them, leave nothing out.
        names = {name for name in names if specs[name].value is None}
        rows = specs[str(node.inputs[0])].shape[getattr(node.layer, "batch_axis", 0)]
        if len(names) > 1 or any(specs[name].shape != (rows,) for name in names):
            raise RefusalError(
                f"{node} carries state, but no one of {sorted(names)} fits its rows."
            )
        for name in names:
            (at,) = node.layer.padding_inputs
            inputs = (*node.inputs, None)[:at]
            changed[node.name] = attrs.evolve(node, inputs=(*inputs, name, *node.inputs[at + 1 :]))
    first = attrs.evolve(graph, outputs={name: name for name in given.values()}).pruned().nodes
    nodes = {node.name: node for node in first}
    nodes |= {n.name: changed.get(n.name, n) for n in graph.nodes if n.name not in nodes}
    return attrs.evolve(graph, nodes=tuple(nodes.values())) if changed else graph


def _lengths(node: Node) -> str:
    return "".join(node.inputs[at] or "" for at in node.layer.padding_inputs if node.inputs[at:])
