"""The graphs inside an imported branch or loop, under names of their own, and their specs."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.branch import If
from tapeloom_plugins.layers.control.counter import LoopCounter
from tapeloom_plugins.layers.control.loop import Loop

WRITE_BACK = "Write the weights back into the original file instead."


class Inner(NamedTuple):
    """A node's body.

    Attributes:
        inputs: The values that it is given.
        nodes: Its nodes.
        results: The values that it gives.
        sources: For each of `inputs`, the position of the node's input that it comes from.
    """

    inputs: list[str]
    nodes: list[Node]
    results: list[str]
    sources: range


def bodies_of(node: Node) -> list[Inner]:
    """Return the bodies of a node. Most have none."""

    def placed(body: Body, label: str) -> Inner:
        prefix, count = f"{node.name}/{label}/", len(node.inputs)
        inputs = [prefix + name for name in body.inputs]
        return Inner(inputs, *body.placed(prefix, inputs), range(count - len(inputs), count))

    if isinstance(layer := node.layer, If):
        return [placed(layer.then, "then"), placed(layer.otherwise, "else")]
    return [placed(layer.body, "step")] if isinstance(layer, Loop | LoopCounter) else []


def specs_inside(
    nodes: Iterable[Node], specs: Mapping[str, tl.Spec], dtype: Any
) -> dict[str, tl.Spec]:
    """Return the specs in the nodes' bodies, at any depth, but for bodies that do not fit."""
    found: dict[str, tl.Spec] = {}
    for node in nodes:
        for inner in bodies_of(node):
            given = _given(node.layer, [specs[str(name)] for name in node.inputs])
            sources = tuple(tl.Input(name, ()) for name in inner.inputs)
            graph = Graph(sources, (), tuple(inner.nodes), {})
            with contextlib.suppress(tl.UsageError):
                own = infer(graph, dict(zip(inner.inputs, given, strict=True)), dtype)[1]
                found |= own | specs_inside(inner.nodes, own, dtype)
    return found


def _given(layer: tl.Layer, specs: list[tl.Spec]) -> list[tl.Spec]:
    """Return what a body sees of its node's inputs."""
    return layer.step_specs(specs) if isinstance(layer, Loop | LoopCounter) else specs[1:]
