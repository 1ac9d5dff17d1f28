"""Choosing the lines that the forward pass saves for the backward pass.

Saving a line costs memory traffic, and computing it again costs little if it takes only sums and
products. The cheapest set to save is a minimum cut between what only the forward pass has and what
the backward pass needs. For an LSTM, that finds the six lines that one would choose by hand.
"""

import collections
import math
from collections.abc import Callable, Collection, Sequence

from tapeloom_plugins.formulas.expressions import Expression, dependents, in_order

_CHEAP = frozenset(
    "add subtract multiply chain negative absolute sign maximum minimum clip where cast stop "  # noqa: SIM905
    "surrogate less less_equal greater greater_equal equal not_equal logical_and logical_or "
    "logical_not".split()
)
_START, _END = 0, 1


def lines_to_save(
    forward: Sequence[Expression],
    backward: Sequence[Expression],
    is_gradient: Callable[[Expression], bool],
    at_hand: Collection[Expression],
) -> list[Expression]:
    """Return the lines to save, so that `backward` can be computed.

    Args:
        forward: The results of the forward pass.
        backward: The results of the backward pass.
        is_gradient: Whether a line is one that only the backward pass is given.
        at_hand: The lines that the backward pass can read as they are.
    """
    nodes, late = in_order(backward, at_hand), dependents(backward, is_gradient)
    computed, results = set(in_order(forward)), set(backward)
    # A line that is computed again may round otherwise, and then no longer equal its maximum.
    extremes = dependents(backward, lambda node: node.operation in ("max", "maximum"))
    # Each line is two vertices, and the edge between them is cut if the line is saved.
    entry = {node: 2 * number + 2 for number, node in enumerate(nodes) if node not in late}
    capacity = collections.defaultdict[int, dict[int, float]](dict)

    def connect(source: int, target: int, size: float = math.inf) -> None:
        capacity[source][target] = size
        capacity[target].setdefault(source, 0)

    for node in nodes:
        if node in entry:
            connect(entry[node], entry[node] + 1, node.size)
            costly = node in computed and node.operation not in _CHEAP
            costly |= node.kind == "b" and node in extremes
            if node.operation == "leaf" or (costly and node.operation != "constant"):
                connect(_START, entry[node])
            if node in results:
                connect(entry[node] + 1, _END)
        for operand in node.operands:
            if operand in entry:
                connect(entry[operand] + 1, entry.get(node, _END))
    beyond = _beyond_the_cut(capacity)
    return [node for node, vertex in entry.items() if vertex not in beyond and vertex + 1 in beyond]


def _beyond_the_cut(capacity: dict[int, dict[int, float]]) -> Collection[int]:
    """Return the vertices after the minimum cut that is nearest the end, by Edmonds and Karp."""
    while True:
        onward, waiting = {_END: _END}, collections.deque([_END])
        while waiting and _START not in onward:
            vertex = waiting.popleft()
            for earlier in capacity[vertex]:
                if earlier not in onward and capacity[earlier][vertex] > 0:
                    onward[earlier] = vertex
                    waiting.append(earlier)
        if _START not in onward:
            return onward
        path = [_START]
        while path[-1] != _END:
            path.append(onward[path[-1]])
        flow = min(capacity[vertex][onward[vertex]] for vertex in path[:-1])
        for vertex in path[:-1]:
            capacity[vertex][onward[vertex]] -= flow
            capacity[onward[vertex]][vertex] += flow
