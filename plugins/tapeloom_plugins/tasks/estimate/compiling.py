"""Machine code for a quantity. Only a model on the Numba backend imports this."""

import functools
from collections.abc import Mapping

import numpy as np

from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.nests.lowering import lower
from tapeloom_plugins.backends.numba.nests.rows import RowFunction, work_in
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.tasks.estimate.tracing import RESULT

_WIDTH = LANES // 2  # Of a vector of float64.


def machine_code(
    vector: Expression, by_row: tuple[str, ...], rows: int, axes: Mapping[sizes.Size, int]
) -> RowFunction | None:
    """Return the code that suits so many rows, or None if an operation cannot be compiled.

    The rows fill the vector lanes, unless an axis of one row does that as well.
    """
    across, along = (sizes.evaluate(count, axes) for count in _operations(vector))
    is_wide = rows == 1 or 1.5 * rows * along < -(-rows // _WIDTH) * across
    return _compiled(vector, by_row, 1 if is_wide else _WIDTH)


@functools.lru_cache(32)
def _operations(vector: Expression) -> tuple[int, int]:
    roots = list(lower({RESULT: vector}).values())
    return work_in(roots), work_in(roots, _WIDTH)


@functools.lru_cache(32)
def _compiled(vector: Expression, by_row: tuple[str, ...], lanes: int) -> RowFunction | None:
    try:
        return RowFunction({RESULT: vector}, by_row, np.float64, lanes)
    except UncompilableError:
        return None
