"""Replacing a run of ONNX operators by the one layer that computes the same, much faster."""

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node


def fuse_gelu(nodes: Sequence[Node], stored: Mapping[str, tl.Array]) -> tuple[Node, ...]:
    """Find each x · 0.5 · (1 + erf(x/√2)), and turn its last multiplication into a GELU of x.

    Its other nodes are then unused, and go when the graph is pruned.
    """
    makers = {node.outputs[0]: node for node in nodes}

    def operands(value: str | None, kind: type[tl.Layer]) -> list[str]:
        node = makers.get(value or "")
        return list(map(str, node.inputs)) if node and type(node.layer) is kind else []

    def equals(value: str, number: float) -> bool:
        array = stored.get(value)
        if array is None or array.ndim or array.dtype.kind != "f":
            return False
        return math.isclose(array.item(), number, rel_tol=float(np.finfo(array.dtype).eps))

    def other(values: list[str], number: float) -> str | None:
        """Return the one value that is not the scalar constant `number`."""
        rest = [value for value in values if not equals(value, number)]
        return rest[0] if len(values) == 2 and len(rest) == 1 else None

    def gated(value: str | None) -> str | None:
        """Return x, if the value is 1 + erf(x/√2)."""
        for scaled in operands(other(operands(value, tl.layers.Add), 1), tl.layers.Erf):
            quotient = operands(scaled, tl.layers.Divide)
            if quotient and equals(quotient[1], math.sqrt(2)):
                return quotient[0]
            return other(operands(scaled, tl.layers.Multiply), math.sqrt(0.5))
        return None

    def fused(node: Node) -> Node:
        outer = operands(node.outputs[0], tl.layers.Multiply)
        for inner, last in (outer, outer[::-1]) if outer else ():
            factors = [*operands(inner, tl.layers.Multiply), last]
            for gate in factors:
                if (x := gated(gate)) and other([f for f in factors if f != gate], 0.5) == x:
                    return attrs.evolve(node, layer=tl.layers.Activation("gelu"), inputs=(x,))
        return node

    return tuple(map(fused, nodes))
