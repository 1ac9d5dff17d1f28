"""Which part of a carried state belongs to each row of the batch.

A model may merge another axis into the batch, to run one cell over each channel or frequency. A
block of state then has several places on its first axis for each row.
"""

import math
from collections.abc import Collection
from typing import TypeAlias

from tapeloom.extend import Node
from tapeloom_plugins.streaming.specs import Specs

RowShape: TypeAlias = tuple[int | None, ...]


def row_shapes(specs: Specs, stateful: Collection[str]) -> dict[str, RowShape]:
    """Return each block's shape for one row, as `StreamingPlan.row_shapes` describes it."""
    shapes: dict[str, RowShape] = {}
    scattered: set[str] = set()  # The values in which a row's places are not next to each other.
    rows = specs.rows
    for node in specs.graph.nodes:
        sources = node.reads(without=node.layer.shape_inputs)
        is_scattered = not scattered.isdisjoint(sources)
        for name in node.outputs:
            axis = specs.batch_axis(name)
            if axis is None or specs[name].shape[axis] == rows:
                continue
            if is_scattered or not all(_in_order(node, each, name, specs) for each in sources):
                scattered.add(name)
        state = node.layer.state(*specs.inputs_of(node)) if node.name in stateful else {}
        for role, shape in state.items():
            places = math.prod(shape[:1]) // rows
            if isinstance(rows, int):  # The batch is fixed, so it could not be followed.
                places = max(places, 1)
                is_known = 1 in (places, rows)
            else:
                is_known = not is_scattered and shape[:1] == (places * rows,)
            sizes = (places if is_known else None, *shape[1:])
            shapes[node.state_key(role)] = tuple(n if isinstance(n, int) else None for n in sizes)
    return shapes


def _in_order(node: Node, source: str, result: str, specs: Specs) -> bool:
    """Whether a node keeps each row's places together, from one input to one output."""
    old, new = specs.batch_axis(source), specs.batch_axis(result)
    if old is None or new is None:
        return True
    before, after = specs[source].shape, specs[result].shape
    if node.layer.is_view(specs.site(node)):
        return math.prod(before[:old]) == math.prod(after[:new])
    return before[old] == after[new] or before[old] == specs.rows
