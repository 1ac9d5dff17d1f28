"""Logits for a model that ends in probabilities, which a loss or metric would squash again.

They are a branch beside the prediction, in the trainer's graph alone. Wherever it can, the branch
starts before the sigmoid or softmax, so that a saturated unit keeps its gradient.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.formulas.contracts import has_own_forward

Squashing: TypeAlias = Literal["sigmoid", "softmax"]

_SMALLEST = 1e-30
_MOST_TERMS = 10_000  # An unrolled recurrence can have exponentially many.
_MARGIN = 1e-7  # As near to 1 as float32 goes.
# Probabilities pass through these layers. The first kind does the same to their logits.
_MOVING = (
    *("Cast", "Concatenate", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "ReduceMax"),
    *("ReduceMin", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
_CHOOSING = ("Maximum", "Minimum", "Where")
_BLENDING = ("AveragePool", "Clip", "Dropout", "GlobalAveragePool", "ReduceMean", *_CHOOSING)


def logits_of(graph: Graph, value: str, wanted: Squashing | Literal["either"]) -> list[Node]:
    """Return nodes whose last gives the logits of `value`, or none if it holds no probabilities.

    The `wanted` function, applied to those logits, gives the probabilities back.
    """
    branch = _Branch({name: node for node in graph.nodes for name in node.outputs}, value)
    if (found := branch.squashing(value)) is None:
        return []
    wanted = found if wanted == "either" else wanted
    if wanted == found and branch.can_undo(value):
        return branch.undone(value, is_last=True)
    label, layers = f"{wanted} logits of {value}", tl.layers

    def step(name: str, layer: tl.Layer, *inputs: str) -> Node:
        return Node(f"{label}/{name}", layer, inputs, (f"{label}/{name}",))

    if wanted == "softmax":
        chance = step("clipped", layers.Clip(_SMALLEST), value)
        return [chance, step("log", layers.Log(), chance.name)]
    chance = step("clipped", layers.Clip(_MARGIN, 1 - _MARGIN), value)
    one = step("one", layers.Constant(1))
    against = step("against", layers.Subtract(), one.name, chance.name)
    odds = step("odds", layers.Divide(), chance.name, against.name)
    return [chance, one, against, odds, step("log", layers.Log(), odds.name)]


class _Branch(NamedTuple):
    """The way back from the value `end`, through the `makers` of each value."""

    makers: dict[str, Node]
    end: str

    def squashing(self, value: str) -> Squashing | None:
        """Return the function whose results a value holds, if it does."""
        if (node := self.makers.get(value)) is None:
            return None
        if own := _own_squashing(node.layer):
            return own
        if isinstance(_activation(node.layer), tl.activations.HardSigmoid):
            return "sigmoid"  # Probabilities too, but its input is not their logits.
        if _moves(node.layer) or _is_among(node.layer, _BLENDING):
            found = set(map(self.squashing, _data(node)))
        elif _is_among(node.layer, ("Exp",)):
            maker = self.makers.get(str(node.inputs[0]))
            found = {"softmax" if maker and _is_among(maker.layer, ("LogSoftmax",)) else None}
        elif _is_among(node.layer, ("Subtract",)) and self._number(node.inputs[0]) == 1:
            found = {self.squashing(str(node.inputs[1])) and "sigmoid"}
        else:
            found = self._averaged(node)
        return found.pop() if len(found) == 1 else None

    def _averaged(self, last: Node) -> set[Squashing | None]:
        """Return what the terms hold, if a node ends a weighted mean, as of an ensemble."""
        found, total, waiting = set[Squashing | None](), 0.0, self._terms(last)
        for _ in range(_MOST_TERMS):
            if not waiting or None in found:
                return found if math.isclose(total, 1, rel_tol=1e-3) else set()
            name, share = waiting.pop()
            if terms := self._terms(self.makers.get(name)):
                waiting += [(term, share * factor) for term, factor in terms]
            elif self._number(name) != 0:
                found.add(self.squashing(name) if share > 0 else None)
                total += share
        return set()

    def _terms(self, node: Node | None) -> list[tuple[str, float]]:
        """Return the values and their factors, if a node gives a weighted sum."""
        if node and _is_among(node.layer, ("Add",)):
            return [(str(name), 1) for name in node.inputs]
        if node and _is_among(node.layer, ("Multiply", "Divide")):
            power = -1 if _is_among(node.layer, ("Divide",)) else 1
            for term, factor in (node.inputs, node.inputs[::-power]):
                if number := self._number(factor):
                    return [(str(term), number**power)]
        return []

    def _number(self, value: str | None) -> float | None:
        node = self.makers.get(str(value))
        if node and isinstance(node.layer, tl.layers.Constant) and node.layer.value.size == 1:
            return float(node.layer.value.item())
        return None

    def can_undo(self, value: str) -> bool:
        """Whether the probabilities were only moved since they were made, all by known code."""
        if has_own_forward((node := self.makers[value]).layer):
            return False
        return bool(_own_squashing(node.layer)) or (
            _moves(node.layer) and all(map(self.can_undo, _data(node)))
        )

    def undone(self, value: str, *, is_last: bool = False) -> list[Node]:
        """Return copies of the nodes that make a value, which leave out the squashing."""
        node = self.makers[value]
        layer, inputs, nodes = node.layer, list(node.inputs), list[Node]()
        # Named as parts of the node, so that stopping its gradient stops theirs.
        name = f"{node.name} > logits of {self.end}"
        if not (own := _own_squashing(layer)):
            for position, source in enumerate(_data(node)):
                nodes += self.undone(source)
                inputs[position] = nodes[-1].name
        elif isinstance(layer, tl.layers.Dense):
            layer = attrs.evolve(layer, activation=None)
        else:
            layer = tl.layers.Identity()
        outputs = tuple(f"{name}:{at}" for at in range(len(node.outputs)))
        nodes.append(Node(name, layer, tuple(inputs), outputs, node.parameters))
        # Logits along another axis, or that will be moved, must have their own sum taken out.
        axis, result = getattr(node.layer, "axis", -1), f"{name}/{value}"
        is_apart = own == "softmax" and not (is_last and axis == -1)
        ending = tl.layers.LogSoftmax(axis) if is_apart else tl.layers.Identity()
        return [*nodes, Node(result, ending, (outputs[node.outputs.index(value)],), (result,))]


def _activation(layer: tl.Layer) -> object:
    if isinstance(layer, tl.layers.Dense):
        return layer.activation
    return layer.function if isinstance(layer, tl.layers.Activation) else None


def _own_squashing(layer: tl.Layer) -> Squashing | None:
    function = _activation(layer)
    if isinstance(layer, tl.layers.Softmax) or function == "softmax":
        return "softmax"
    return "sigmoid" if isinstance(function, tl.activations.Sigmoid) else None


def _moves(layer: tl.Layer) -> bool:
    return _is_among(layer, _MOVING) or layer == tl.layers.Activation("identity")


def _is_among(layer: tl.Layer, names: tuple[str, ...]) -> bool:
    return isinstance(layer, tuple(getattr(tl.layers, name) for name in names))


def _data(node: Node) -> list[str]:
    """Return the inputs whose elements a node passes on."""
    if _is_among(node.layer, _CHOOSING):
        return list(map(str, node.inputs[-2:]))
    count = len(node.inputs) if isinstance(node.layer, tl.layers.Concatenate) else 1
    return [str(name) for name in node.inputs[:count]]
