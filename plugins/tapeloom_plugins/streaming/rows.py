"""Which part of a carried state belongs to each row of the batch.

A model may merge another axis into the batch, to run one cell over each channel or frequency. A
block of state then has several places on its first axis for each row.
"""

import math
from collections.abc import Collection
from typing import TypeAlias

from tapeloom.extend import Node
from tapeloom_plugins.streaming.trials import Trials

RowShape: TypeAlias = tuple[int | None, ...]


def row_shapes(trials: Trials, stateful: Collection[str]) -> dict[str, RowShape]:
    """Return each block's shape for one row, as `StreamingPlan.row_shapes` describes it."""
    shapes: dict[str, RowShape] = {}
    scattered: set[str] = set()  # The values in which a row's places are not next to each other.
    rows, more_rows = trials.rows(trials.short), trials.rows(trials.wider)
    for node in trials.graph.nodes:
        sources = node.reads(without=node.layer.shape_inputs)
        is_scattered = not scattered.isdisjoint(sources)
        for name in node.outputs:
            axis = trials.batch_axis(name)
            if axis is None or trials.short[name].shape[axis] == rows:
                continue
            if is_scattered or not all(_in_order(node, each, name, trials) for each in sources):
                scattered.add(name)
        if node.name not in stateful:
            continue
        short, _, wider = (node.layer.state(*specs) for specs in trials.inputs_of(node))
        for role, shape in short.items():
            sizes = [a if a == b else None for a, b in zip(shape, wider[role], strict=True)]
            places = max(math.prod(shape[:1]) // rows, 1)
            if rows == more_rows:  # The batch is fixed, so it could not be followed.
                is_known = 1 in (places, rows)
            else:
                is_known = not is_scattered and wider[role][:1] == (places * more_rows,)
            shapes[node.state_key(role)] = (places if is_known else None, *sizes[1:])
    return shapes


def _in_order(node: Node, source: str, result: str, trials: Trials) -> bool:
    """Whether a node keeps each row's places together, from one input to one output."""
    old, new = trials.batch_axis(source), trials.batch_axis(result)
    if old is None or new is None:
        return True
    before, after = trials.short[source].shape, trials.short[result].shape
    if node.layer.is_view(trials.site(node)):
        return math.prod(before[:old]) == math.prod(after[:new])
    return before[old] == after[new]
