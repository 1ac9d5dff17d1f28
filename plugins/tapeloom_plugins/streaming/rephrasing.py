"""Putting a graph in the terms that the rules for chunks know, without changing its values."""

import collections
import contextlib
from collections.abc import Callable, Collection
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, conditions, sizes
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.streaming.specs import Specs, fixed, settled
from tapeloom_plugins.streaming.tracing import as_nodes, wired


def rephrased(specs: Specs, by_chunk: Collection[str]) -> Specs:
    """Return the specs of a graph that gives the same values, in terms that can stream."""
    for rule in (_opened, _looked_up, _spliced):
        nodes, makers = list[Node](), {node.outputs[0]: node for node in specs.graph.nodes}
        for node in specs.graph.nodes:
            nodes += (node.name not in by_chunk and rule(node, makers.get, specs)) or [node]
        specs = _with_nodes(specs, nodes)
    return _with_nodes(specs, _padded_first(specs))


def _with_nodes(specs: Specs, nodes: list[Node]) -> Specs:
    if tuple(nodes) == specs.graph.nodes:
        return specs
    pruned: Graph = attrs.evolve(specs.graph, nodes=tuple(nodes)).pruned()
    return Specs(attrs.evolve(specs.graph, nodes=pruned.nodes), specs.dtype, specs.input_axes)


def _opened(node: Node, maker: Callable[[str], Node | None], specs: Specs) -> list[Node] | None:
    """Open up a layer that declares nothing about a time axis that it has."""
    layer, inputs = node.layer, specs.inputs_of(node)
    timed = [at for at, name in enumerate(node.inputs) if name and specs.axes_of_time(name)]
    is_size = specs[node.outputs[0]].value is not None and not specs.axes_of_time(node.outputs[0])
    if is_size or all(mixed_axes(layer, inputs, at) is not None for at in timed):
        return None
    if layer.is_view(specs.site(node)) or layer.state(*inputs):
        return None
    with contextlib.suppress(conditions.FreeSizeError), conditions.unconditionally():
        if parts := layer.inlined_nodes(node, inputs, specs.dtype):
            return parts
    return as_nodes(node, specs)


def _head(node: Node | None, specs: Specs) -> tuple[int, sizes.Length] | None:
    """Return the axis and the stop of a slice that takes the first places of one axis."""
    if node is None or not isinstance(node.layer, tl.layers.Slice):
        return None
    cuts = node.layer.cuts(*specs.inputs_of(node))[:-1]
    stops = [(axis, cut.stop) for axis, cut in enumerate(cuts) if cut.stop is not None]
    is_plain = all(cut.start in (None, 0) and cut.step in (None, 1) for cut in cuts)
    return stops[0] if is_plain and len(stops) == 1 else None


def _looked_up(node: Node, maker: Callable[[str], Node | None], specs: Specs) -> list[Node] | None:
    """Write `table[:time]` as `table[arange(time)]`."""
    head = _head(node, specs)
    if not head or not specs.follows_time(head[1]) or specs.axes_of_time(node.inputs[0]):
        return None
    if specs[node.inputs[2]].size != 1:
        return None
    zero, one, count = (f"{node.name} > {part}" for part in ("zero", "one", "positions"))
    return [
        Node(zero, tl.layers.Constant(0), (), (zero,)),
        Node(one, tl.layers.Constant(1), (), (one,)),
        Node(count, tl.layers.Range(), (zero, node.inputs[2], one), (count,)),
        Node(node.name, tl.layers.Gather(head[0]), (node.inputs[0], count), node.outputs),
    ]


def _spliced(node: Node, maker: Callable[[str], Node | None], specs: Specs) -> list[Node] | None:
    """Write `concatenate([x[:k], rest])` as a choice by position, or as padding by the edge."""
    if not isinstance(node.layer, tl.layers.Concatenate) or len(node.inputs) != 2:
        return None
    cut, rest = maker(str(node.inputs[0])), str(node.inputs[1])
    if cut is None or not (head := _head(cut, specs)):
        return None
    (axis, count), x, rank = head, str(cut.inputs[0]), specs[rest].ndim
    if specs.axes_of_time(x) != [node.layer.axis % rank] or axis != node.layer.axis % rank:
        return None
    if count == 1 and x == rest:
        return [Node(node.name, tl.layers.Pad((1, 0), axis, "edge"), (x,), node.outputs)]
    if (
        not isinstance(count, int)
        or fixed(specs[x].shape[axis] - specs[rest].shape[axis] - count) != 0
    ):
        return None

    def code(x: Any, rest: tl.Tensor) -> list[tl.Tensor]:
        places: Any = np.arange(np.size(x, axis), like=x)
        is_first = (places < count)[(..., *[None] * (rank - 1 - axis))]
        return [tl.layers.Where()(is_first, x, tl.layers.Pad((count, 0), axis)(rest))]

    return wired(node, [x, rest], specs, code)


def _padded_first(specs: Specs) -> list[Node]:
    """Move each cut of time's end behind the padding that alone reads it.

    A delay in that order starts from its padding, and so need not count its steps.
    """
    graph = specs.graph
    reads = collections.Counter(name for node in graph.nodes for name in node.reads())
    reads.update(graph.outputs.values())
    cuts = {node.outputs[0]: node for node in graph.nodes if _cuts_only_the_end(node, specs)}
    nodes: list[Node] = []
    for node in graph.nodes:
        position = len(node.inputs) - 1 if isinstance(node.layer, tl.layers.Concatenate) else 0
        cut = cuts.get(str(node.inputs[position])) if node.inputs else None
        if cut and reads[cut.outputs[0]] == 1 and _pads_only_the_start(node, position, specs):
            inputs = (*node.inputs[:position], cut.inputs[0], *node.inputs[position + 1 :])
            nodes = [other for other in nodes if other is not cut]
            nodes.append(attrs.evolve(node, inputs=inputs, outputs=cut.outputs))
            nodes.append(
                attrs.evolve(cut, inputs=(*cut.outputs, *cut.inputs[1:]), outputs=node.outputs)
            )
        else:
            nodes.append(node)
    return nodes


def _cuts_only_the_end(node: Node, specs: Specs) -> bool:
    if not isinstance(node.layer, tl.layers.Slice):
        return False
    time, inputs = specs.axes_of_time(node.inputs[0]), specs.inputs_of(node)
    cut = node.layer.cuts(*inputs)[time[0]] if len(time) == 1 else slice(None)
    is_end = isinstance(cut.stop, int) and cut.stop < 0 and cut.start in (None, 0)
    return is_end and cut.step in (None, 1) and mixed_axes(node.layer, inputs, 0) == set(time)


def _pads_only_the_start(node: Node, position: int, specs: Specs) -> bool:
    layer, time = node.layer, specs.axes_of_time(node.inputs[position])[0]
    if isinstance(layer, tl.layers.Concatenate):
        return layer.axis % specs[node.outputs[0]].ndim == time
    return (
        isinstance(layer, tl.layers.Pad)
        and layer.mode in ("constant", "edge")
        and settled(lambda: layer.amounts(*specs.inputs_of(node)[:3]))[time].after == 0
    )
