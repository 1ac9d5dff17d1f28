"""Putting a graph in the terms that the rules for chunks know, without changing its values."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, conditions, sizes
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.streaming.specs import Specs, fixed, settled
from tapeloom_plugins.streaming.tracing import as_nodes, wired


def rephrased(specs: Specs, by_chunk: Collection[str]) -> Specs:
    """Return the specs of a graph that gives the same values, in terms that can stream."""
    for rule in (_opened, _looked_up, _spliced, _padded_first):
        nodes, makers = list[Node](), {node.outputs[0]: node for node in specs.graph.nodes}
        for node in specs.graph.nodes:
            nodes += (node.name not in by_chunk and rule(node, makers, specs)) or [node]
        if tuple(nodes) != specs.graph.nodes:
            needed = attrs.evolve(specs.graph, nodes=tuple(nodes)).pruned().nodes
            specs = Specs(attrs.evolve(specs.graph, nodes=needed), specs.dtype, specs.input_axes)
    return specs


def _opened(node: Node, makers: Mapping[str, Node], specs: Specs) -> list[Node] | None:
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
    inputs = specs.inputs_of(node)
    if len(axes := mixed_axes(node.layer, inputs, 0) or ()) != 1:
        return None
    cut = node.layer.cuts(*inputs)[axis := min(axes)]
    return (axis, cut.stop) if cut.start in (None, 0) and cut.step in (None, 1) else None


def _looked_up(node: Node, makers: Mapping[str, Node], specs: Specs) -> list[Node] | None:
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


def _spliced(node: Node, makers: Mapping[str, Node], specs: Specs) -> list[Node] | None:
    """Write `concatenate([x[:k], rest])` as a choice by position, or as padding by the edge."""
    if not isinstance(node.layer, tl.layers.Concatenate) or len(node.inputs) != 2:
        return None
    cut, rest = makers.get(str(node.inputs[0])), str(node.inputs[1])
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


def _padded_first(node: Node, makers: Mapping[str, Node], specs: Specs) -> list[Node] | None:
    """Write `pad(x[:-k])` as `pad(x)[:-k]`: a delay in that order need not count its steps."""
    layer = node.layer
    if not isinstance(layer, tl.layers.Concatenate | tl.layers.Pad):
        return None
    at = 0 if isinstance(layer, tl.layers.Pad) else len(node.inputs) - 1
    cut = makers.get(name := str(node.inputs[at]))
    if cut is None or not (head := _head(cut, specs)) or specs.axes_of_time(name) != [head[0]]:
        return None
    if isinstance(layer, tl.layers.Pad):
        after = settled(lambda: layer.amounts(*specs.inputs_of(node)[:3]))[head[0]].after
        is_at_start = after == 0 and layer.mode in ("constant", "edge")
    else:
        is_at_start = layer.axis % specs[name].ndim == head[0]
    readers = sum(other.reads().count(name) for other in specs.graph.nodes)
    if not (is_at_start and isinstance(head[1], int) and head[1] < 0 and readers == 1):
        return None
    inputs, padded = (
        (*node.inputs[:at], cut.inputs[0], *node.inputs[at + 1 :]),
        f"{node.name} > all",
    )
    return [
        attrs.evolve(node, inputs=inputs, outputs=(padded,)),
        Node(f"{node.name} > cut", cut.layer, (padded, *cut.inputs[1:]), node.outputs),
    ]
