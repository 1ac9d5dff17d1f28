"""Putting a delay's two halves in the order that streams.

A delay is often written as a cut of the end of time, and then padding at its start. The cut would
lose a step that the next chunk needs. Padding first gives the same values and loses nothing.
"""

import collections

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.streaming.trials import Trials


def padded_first(trials: Trials) -> Graph:
    """Return the graph with each cut of time's end moved behind the padding that alone reads it."""
    graph = trials.graph
    reads = collections.Counter(name for node in graph.nodes for name in node.reads())
    reads.update(graph.outputs.values())
    cuts = {node.outputs[0]: node for node in graph.nodes if _cuts_only_the_end(node, trials)}
    nodes: list[Node] = []
    for node in graph.nodes:
        position = len(node.inputs) - 1 if isinstance(node.layer, tl.layers.Concatenate) else 0
        cut = cuts.get(str(node.inputs[position])) if node.inputs else None
        if cut and reads[cut.outputs[0]] == 1 and _pads_only_the_start(node, position, trials):
            inputs = (*node.inputs[:position], cut.inputs[0], *node.inputs[position + 1 :])
            nodes = [other for other in nodes if other is not cut]
            nodes.append(attrs.evolve(node, inputs=inputs, outputs=cut.outputs))
            nodes.append(
                attrs.evolve(cut, inputs=(*cut.outputs, *cut.inputs[1:]), outputs=node.outputs)
            )
        else:
            nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))


def _cuts_only_the_end(node: Node, trials: Trials) -> bool:
    if not isinstance(node.layer, tl.layers.Slice):
        return False
    time = trials.axes_of_time(str(node.inputs[0]))
    return len(time) == 1 and all(
        node.layer.mixed_axes(0, *specs) == (time[0],)
        and (cut := node.layer.cuts(*specs)[time[0]]).start in (None, 0)
        and (cut.stop or 0) < 0
        and cut.step in (None, 1)
        for specs in trials.inputs_of(node)
    )


def _pads_only_the_start(node: Node, position: int, trials: Trials) -> bool:
    layer, time = node.layer, trials.axes_of_time(str(node.inputs[position]))[0]
    if isinstance(layer, tl.layers.Concatenate):
        return layer.axis % trials.short[node.outputs[0]].ndim == time
    return (
        isinstance(layer, tl.layers.Pad)
        and layer.mode in ("constant", "edge")
        and all(layer.amounts(*specs[:3])[time].after == 0 for specs in trials.inputs_of(node))
    )
