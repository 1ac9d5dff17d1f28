"""How a batch's rows are run: how many side by side, and what the backward pass does again."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.nests.lowering import lower
from tapeloom_plugins.backends.numba.nests.passes import RowFormula
from tapeloom_plugins.backends.numba.nests.rows import work_in
from tapeloom_plugins.formulas import scans
from tapeloom_plugins.formulas.expressions import DType, dependents

_FIRST_CACHE, _LAST_CACHE, _MOST_KEPT = 2**15, 2**23, 2**26  # In bytes.
_WORTH_SHARING = 1024  # Weights, from which on it pays to load each once for several rows.
_FETCHING = 16  # Operations that take as long as writing a vector to memory and reading it back.
_FEW_OPERATIONS = 100  # A step of no more waits for its own results, so two vectors cost as one.


class _Counts(NamedTuple):
    """What one row takes: operations, those as vectors along an axis, steps, and elements."""

    operations: int
    vectors: int
    steps: int
    states: int
    weights: int


@functools.lru_cache(256)
def _counts(row: RowFormula, width: int) -> _Counts:
    roots = list(lower(row.formula.outputs).values())
    loops = [node.setting for node in scans.results_in(roots)]
    states = sum(loop.length * x.size for loop in loops for x in loop.states)
    moving = dependents(roots, lambda x: x.operation == "leaf" and x.setting in row.by_row)
    fixed = (x for node in scans.results_in(roots) for x in scans.operands_of(node)[2])
    weights = sum(x.size for x in fixed if x not in moving)
    steps = sum(loop.length for loop in loops)
    return _Counts(work_in(roots), work_in(roots, width), steps, states, weights)


class Arrangement(NamedTuple):
    """How to run some rows.

    Attributes:
        lanes: How many run side by side.
        repeats: Whether the backward pass does the forward one again, and so nothing is kept.
        together: Whether each thread's rows run as one, in which they share each weight's load.
    """

    lanes: int
    repeats: bool
    together: bool


def arrangement(
    row: RowFormula, rows: int, precision: DType, axes: Mapping[sizes.Size, int]
) -> Arrangement:
    """Choose by the vector operations that each way takes, and by the cache that it needs."""
    width, size = 4 * LANES // precision.itemsize, precision.itemsize
    row_takes = _Counts(*(sizes.evaluate(count, axes) for count in _counts(row, width)))
    state = row_takes.states / max(row_takes.steps, 1)
    waiting = 1 + math.log2(max(1, 2 * state * width * size / _FIRST_CACHE)) / 2
    side_by_side = -(-rows // width) * row_takes.operations * waiting
    is_short = rows > width and row_takes.operations <= _FEW_OPERATIONS * row_takes.steps
    lanes = 2 * width if is_short else width
    is_heavy = row_takes.weights * size > _FIRST_CACHE
    if rows == 1 or is_heavy or 1.5 * rows * row_takes.vectors < side_by_side:
        lanes = 1
    if lanes == 1 < rows and row_takes.weights >= max(_WORTH_SHARING, 4 * state):
        return Arrangement(1, repeats=False, together=True)
    # Once the states of all rows outgrow the cache, a cheap step is faster done again.
    is_cheap = row_takes.operations < _FETCHING * row_takes.states
    repeats = rows * row_takes.states * size > (_LAST_CACHE if is_cheap else _MOST_KEPT)
    return Arrangement(lanes, repeats and rows > lanes, together=False)
