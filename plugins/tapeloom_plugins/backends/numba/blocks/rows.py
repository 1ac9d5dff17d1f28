"""Programs that run a formula over whole arrays."""

from typing import Any, NamedTuple

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, stride, write
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, kernel
from tapeloom_plugins.backends.numba.blocks.threads import split

ELEMENT_COST = 24
"""Multiply-adds that take as long as a simple formula on one element."""
_ALIGNED = 64


class _Job(NamedTuple):
    code: int
    rows: int
    width: int
    starts: tuple[int, int, int, int, int]
    strides: tuple[int, int, int, int, int]
    total: int


@kernel
def _each_row(job: _Job) -> None:
    (a, b, c, d, e), (a_row, b_row, c_row, d_row, e_row) = job.starts, job.strides
    total = 0.0
    for _ in range(job.rows):
        total += apply(job.code, job.width, a, b, c, d, e)
        a, b, c, d, e = a + a_row, b + b_row, c + c_row, d + d_row, e + e_row
    if job.total:
        write(job.total, total)


def each_row(code: int, *arrays: tl.Array, total: tl.Array | None = None) -> Program:
    """Run a formula over the rows of the first array, and put any sum of results in `total`.

    An array of one axis serves every row.
    """
    rows, width = (1, *arrays[0].shape)[-2:]
    padding = (0,) * (5 - len(arrays))
    starts = *map(address, arrays), *padding
    strides = *(stride(array, 0) if array.ndim == 2 else 0 for array in arrays), *padding
    return _each_row(_Job(code, rows, width, starts, strides, address(total)), *arrays)  # type: ignore[arg-type]


def spans(size: int, threads: int, cost: float = ELEMENT_COST) -> list[slice]:
    """Cut `size` elements into parts for threads, which share no cache line."""
    return split(size, size * cost, threads, _ALIGNED)


def each_element(
    code: int, *arrays: tl.Array, threads: int, scalars: tl.Array | None = None
) -> Program:
    """Run a formula over contiguous arrays of one size, and then a row of `scalars`."""
    flat, extra = [array.reshape(-1) for array in arrays], [] if scalars is None else [scalars]
    return at_once(
        each_row(code, *(array[part] for array in flat), *extra)
        for part in spans(flat[0].size, threads)
    )


def _zero(target: Row) -> None:
    target[0] = 0


def _copy(source: Row, target: Row) -> None:
    target[0] = source[0]


def element(source: Row) -> Any:
    """The formula that returns its input, so that reducing it gives a row's sum or maximum."""
    return source[0]


def add_to(source: Row, total: Row) -> None:
    """The formula total += source."""
    total[0] += source[0]


def zero(target: tl.Array) -> Program:
    """Clear a row or a matrix."""
    return each_row(compiled(_zero), target)


def copy(source: tl.Array, target: tl.Array) -> Program:
    """Copy a row or a matrix."""
    return each_row(compiled(_copy), source, target)


def _add_four(first: Row, second: Row, third: Row, fourth: Row, total: Row) -> None:
    total[0] += (first[0] + second[0]) + (third[0] + fourth[0])


def column_sums(total: tl.Array, matrix: tl.Array, threads: int) -> list[Program]:
    """Set `total` to the sum of the rows of `matrix`.

    Each addition waits for the one before it to be stored, so it takes four rows.
    """
    parts, whole = spans(len(total), threads, len(matrix) * ELEMENT_COST / 4), len(matrix) // 4 * 4
    quarters, steps = [matrix[at:whole:4] for at in range(4)], [zero(total)]
    for formula, arrays in (_add_four, quarters), (add_to, [matrix[whole:]]):
        if len(arrays[0]):
            sums = ([*(array[:, part] for array in arrays), total[part]] for part in parts)
            steps.append(at_once(each_row(compiled(formula), *each) for each in sums))
    return steps
