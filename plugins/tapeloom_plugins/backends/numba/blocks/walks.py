"""Walks: element-wise functions over arrays that broadcast, as NumPy's do.

Axes that all the arrays cross in the same way are merged. A compiled formula then does the last
axis, along which each array either advances or stands still, and a loop does the others.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, read, read_long, write
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, kernel
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST, spans, zero
from tapeloom_plugins.backends.numba.blocks.threads import split

MOST_SOURCES = 4
_AXIS = 2 * (2 + MOST_SOURCES)  # Floats in a row of the table of axes.


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # The target's, and then each source's.


class _Job(NamedTuple):
    code: int
    width: int
    sums: int  # Whether the formula returns what to add to one element of the target.
    rows: int
    strides: tuple[int, int, int, int, int]
    planes: int  # The product of the sizes of the remaining axes.
    axes: int  # Those, last first, as rows of int64: a size, and then five strides.
    axis_count: int
    starts: tuple[int, int, int, int, int]


@kernel
def _walk(job: _Job) -> None:
    y_row, a_row, b_row, c_row, d_row = job.strides
    for plane in range(job.planes):
        (y, a, b, c, d), rest = job.starts, plane
        for axis in range(job.axes, job.axes + _AXIS * job.axis_count, _AXIS):
            rest, at = divmod(rest, read_long(axis, 0))
            y, a = y + at * read_long(axis, 1), a + at * read_long(axis, 2)
            b, c = b + at * read_long(axis, 3), c + at * read_long(axis, 4)
            d += at * read_long(axis, 5)
        for _ in range(job.rows):
            total = apply(job.code, job.width, y, a, b, c, d)
            if job.sums:
                write(y, read(y) + total)
            y, a, b, c, d = y + y_row, a + a_row, b + b_row, c + c_row, d + d_row


def _along_row(
    function: Callable[..., Any], settings: tuple[object, ...], advances: tuple[bool, ...],
    adds: bool, target: Row, a: Row, b: Row, c: Row, d: Row,
) -> Any:  # fmt: skip
    sources = zip((a, b, c, d), advances[1:], strict=False)
    values = [row[0] if moves else row.scalars(1)[0] for row, moves in sources]
    result = values[0].like(function(*settings, *values))
    if not advances[0]:
        return result
    target[0] = target[0] + result if adds else result
    return None


def _merged_axes(arrays: Sequence[tl.Array]) -> list[_Axis]:
    """Return the fewest axes that cover the broadcast of contiguous arrays, last first."""
    axes, reached = list[_Axis](), [1] * len(arrays)
    for back in range(1, 1 + max(array.ndim for array in arrays)):
        sizes = [array.shape[-back] if back <= array.ndim else 1 for array in arrays]
        if (size := max(sizes)) == 1:
            continue
        strides = tuple(step if own > 1 else 0 for step, own in zip(reached, sizes, strict=True))
        if axes and strides == tuple(step * axes[-1].size for step in axes[-1].strides):
            axes[-1] = _Axis(axes[-1].size * size, axes[-1].strides)
        else:
            axes.append(_Axis(size, strides))
        reached = [step * own for step, own in zip(reached, sizes, strict=True)]
    return axes or [_Axis(1, (1,) * len(arrays))]


def walk(
    target: tl.Array,
    function: Callable[..., Any],
    sources: Sequence[tl.Array],
    *settings: object,
    threads: int,
) -> list[Program]:
    """Set target = function(*settings, *sources), summed over the axes that the target lacks."""
    arrays, padding = (target, *sources), (0,) * (MOST_SOURCES - len(sources))
    *inner, first = axes = _merged_axes(arrays)
    adds, advances = any(not axis.strides[0] for axis in axes), tuple(map(bool, axes[0].strides))
    code = compiled(_along_row, function, settings, advances, adds, unroll=1 if advances[0] else 4)
    threads = threads if first.strides[0] else 1  # Otherwise all parts would add to one place.
    size = math.prod(axis.size for axis in axes)
    parts = split(first.size, size * ELEMENT_COST, threads) if inner else spans(size, threads)

    def job(part: slice) -> Program:
        own = [*inner, _Axis(part.stop - part.start, first.strides)]
        row, rows, *others = *own, *[_Axis(1, first.strides)] * (not inner)
        table = np.array([(axis.size, *axis.strides, *padding) for axis in others], np.int64)
        places = zip(arrays, first.strides, strict=True)
        starts: Any = *(address(array) + part.start * step for array, step in places), *padding
        strides: Any = *rows.strides, *padding
        planes = math.prod(axis.size for axis in others)
        outer = planes, address(table), len(table)
        record = _Job(code, row.size, not advances[0], rows.size, strides, *outer, starts)
        return _walk(record, table, *arrays)

    return [*([zero(target.reshape(-1))] if adds else []), at_once(map(job, parts))]
