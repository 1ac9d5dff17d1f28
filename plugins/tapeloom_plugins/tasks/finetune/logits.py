"""Logits for models that end in probabilities, which a cross-entropy would squash again.

They are a branch beside the output, named `<output>.logits`, so predictions stay as they were.
"""

from collections.abc import Mapping
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node, Use
from tapeloom_plugins.tasks.finetune.edits import trial_specs

_SUFFIX = ".logits"
_SMALLEST = 1e-30
_MARGIN = 1e-7  # As near to 1 as float32 goes.
# Layers that may stand between a softmax and the output: probabilities stay probabilities.
_KEEPING = (
    *("Cast", "Dropout", "Flatten", "Gather", "ReduceMax", "ReduceMean"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)


def with_logits(graph: Graph, losses: Mapping[str, tl.Loss]) -> Graph:
    """Return the graph with logits for just those outputs whose losses need them."""
    stale = tuple(name + _SUFFIX for name in _with_branches(graph))
    nodes = [node for node in graph.nodes if not node.name.startswith(stale)]
    axes = dict(graph.output_batch_axes)
    for name, loss in losses.items():
        if name in graph.outputs and (branch := _branch(graph, name, loss)):
            nodes += branch
            axes |= {name + _SUFFIX: axes[name]} if name in axes else {}
    return attrs.evolve(graph, nodes=tuple(nodes), output_batch_axes=axes)


def keyed_by_logits(graph: Graph, by_output: Any) -> Any:
    """Return a dict by output, such as the targets, with `.logits` added where the loss moved."""
    if not isinstance(by_output, Mapping):
        return by_output
    moved = _with_branches(graph)
    return {name + _SUFFIX if name in moved else name: item for name, item in by_output.items()}


def _with_branches(graph: Graph) -> set[str]:
    aside = {node.name for node in graph.nodes} - {node.name for node in graph.pruned().nodes}
    return {name for name in graph.outputs if name + _SUFFIX in aside}


def _branch(graph: Graph, output: str, loss: tl.Loss) -> list[Node]:
    binary = isinstance(loss, tl.losses.BinaryCrossEntropy)
    if not (binary or isinstance(loss, tl.losses.CrossEntropy)):
        return []
    makers = {node.outputs[0]: node for node in graph.nodes}
    value, layers, nodes = graph.outputs[output], tl.layers, []
    keeping = tuple(getattr(layers, name) for name in _KEEPING)
    last, adjacent = makers.get(value), True
    while last and (isinstance(last.layer, keeping) or _is_identity(last.layer)):
        adjacent = adjacent and not isinstance(last.layer, keeping)
        last = makers.get(str(last.inputs[0]))
    if not last or not (_is_sigmoid(last.layer) or isinstance(last.layer, layers.Softmax)):
        return []

    def add(step: str, layer: tl.Layer, *inputs: str | None, **parameters: Use) -> str:
        name = output + _SUFFIX + step
        nodes.append(Node(name, layer, inputs, (name,), parameters))
        return name

    undoable = _is_sigmoid(last.layer) if binary else _is_last_axis_softmax(last, graph)
    if adjacent and undoable and isinstance(last.layer, layers.Dense):
        add("", attrs.evolve(last.layer, activation=None), *last.inputs, **last.parameters)
    elif adjacent and undoable:
        add("", layers.Activation("identity"), *last.inputs)
    elif binary:
        chance = add(".clipped", layers.Clip(_MARGIN, 1 - _MARGIN), value)
        against = add(".against", layers.Subtract(), add(".one", layers.Constant(1)), chance)
        add("", layers.Log(), add(".odds", layers.Divide(), chance, against))
    else:
        add("", layers.Log(), add(".clipped", layers.Clip(_SMALLEST), value))
    return nodes


def _is_identity(layer: Any) -> bool:
    return isinstance(layer, tl.layers.Activation) and layer.function == tl.activations.Identity()


def _is_sigmoid(layer: Any) -> bool:
    field = {tl.layers.Activation: "function", tl.layers.Dense: "activation"}.get(type(layer))
    return field is not None and isinstance(getattr(layer, field), tl.activations.Sigmoid)


def _is_last_axis_softmax(node: Node, graph: Graph) -> bool:
    return isinstance(node.layer, tl.layers.Softmax) and (
        node.layer.axis == -1
        or node.layer.axis == trial_specs(graph, "float32")[node.outputs[0]].ndim - 1
    )
