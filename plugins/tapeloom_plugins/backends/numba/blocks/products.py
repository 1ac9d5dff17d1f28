"""Matrix products, on operands of any strides.

The right operand is copied, a cache-sized block at a time, into panels of `PANEL` columns that a
tile reads straight through. One that is used many times can be packed once, beforehand.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.compiling import inlined, routine
from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, Emitter, instructions
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.memory import (
    address,
    read,
    stride,
    write,
)
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, kernel
from tapeloom_plugins.backends.numba.blocks.rows import each_row
from tapeloom_plugins.backends.numba.blocks.target import PANEL, TILE_ROWS
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.blocks.tiles import (
    SQUARE,
    copy_panel_line,
    copy_square_line,
    dots,
    double_tile,
    tile,
    transpose_square,
)
from tapeloom_plugins.backends.numba.blocks.workspaces import workspace

DEPTH = 256
"""The most steps of the depth in a block."""
_BLOCK = 34 * 1024
"""Floats in a block of the right operand, which stays in the second-level cache."""
_PACKING_COST = 8
PACKED = 0
"""In place of both strides of a right operand, says that it is packed already."""


class Mixed(NamedTuple):
    """Products on 16-bit numbers, which are compiled only for the models that ask for them.

    Attributes:
        multiply: The address of the stand-in for `multiply`.
        multiply_inputs: That of one which first looks whether the left operand, a layer's
            input with contiguous rows, would survive rounding.
        packing: The kernel that packs a right operand for that.
        repays: Whether a product of (rows, columns, depth) gains more than converting costs.
    """

    multiply: int
    multiply_inputs: int
    packing: Callable[..., Program]
    repays: Callable[[int, int, int], bool]

    def for_inputs(self) -> "Mixed":
        """Return these products for a layer's input, whose features may be of any sizes."""
        return self._replace(multiply=self.multiply_inputs)


@inlined
def equal_depth(depth: int, most: int) -> int:
    """Return the depth of equal blocks, so that no last one is too thin to repay its stores."""
    blocks = max(1, -(-depth // most))
    return max(1, -(-depth // (blocks * SQUARE))) * SQUARE


@routine
def pack_block(depth: int, columns: int, b: int, b_step: int, b_column: int, panels: int) -> None:
    """Copy (depth, columns) into panels, each (depth, PANEL)."""
    if b_column == 1:
        for step in range(depth):
            for column in range(0, columns, PANEL):
                line = panels + column * depth + step * PANEL
                copy_panel_line(b + step * b_step + column, line, columns - column)
        return
    for first in range(0, columns, SQUARE):
        source = b + first * b_column
        target = panels + (first - first % PANEL) * depth + first % PANEL
        squared = depth - depth % SQUARE if b_step == 1 and first + SQUARE <= columns else 0
        for step in range(0, squared, SQUARE):
            transpose_square(source + step, b_column, target + step * PANEL, PANEL)
        for column in range(min(SQUARE, columns - first)):
            for step in range(squared, depth):
                write(
                    target + step * PANEL + column, read(source + step * b_step + column * b_column)
                )


@routine
def pack(
    depth: int, columns: int, left: int, right: int, b: int, b_step: int, b_column: int, packed: int
) -> None:
    """Pack the columns from `left` to `right` of b, for `multiply` to take as `PACKED`."""
    block_depth, padded = equal_depth(depth, DEPTH), -(-columns // PANEL) * PANEL
    for top in range(0, depth, block_depth):
        height, source = min(block_depth, depth - top), b + top * b_step + left * b_column
        panels = packed + top * padded + left * height
        pack_block(height, right - left, source, b_step, b_column, panels)


@inlined
def tile_rows(remaining: int) -> int:
    """Return how many of the remaining rows the next tile takes.

    Two tiles of middling height run faster than a full one and a very short one.
    """
    return 4 if TILE_ROWS < remaining <= 8 else min(TILE_ROWS, remaining)


@inlined
def _in_blocks(
    one_tile: Callable[..., None], unit: int,
    rows: int, columns: int, depth: int, a: int, a_row: int, a_step: int,
    b: int, b_step: int, b_column: int, c: int, c_row: int, start: int, start_row: int,
) -> None:  # fmt: skip
    """Do what `multiply` does, on elements that each take the room of `unit` floats."""
    lines, packed = workspace(), b_step == PACKED and b_column == PACKED
    scattered = a_row == unit and a_step > 4 * SQUARE and not packed
    # Shallower blocks are wider, so that scattered columns are gathered less often.
    block_depth = equal_depth(depth, DEPTH // 2 if scattered else DEPTH)
    padded = -(-columns // PANEL) * PANEL
    blocks = -(-padded // (_BLOCK // block_depth // PANEL * PANEL))
    block_width = -(-padded // (blocks * PANEL)) * PANEL
    for left in range(0, columns, block_width):
        width = min(block_width, columns - left)
        for top in range(0, max(1, depth), block_depth):
            height, panels = min(block_depth, depth - top), lines + DEPTH * SQUARE
            if packed:
                panels = b + top * padded + left * height
            else:
                block = b + top * b_step + left * b_column
                pack_block(height, width, block, b_step, b_column, panels)
            begin, begin_row = (c, c_row) if top else (start, start_row)
            row = 0
            while row < rows:
                count = tile_rows(rows - row)
                source, source_step = a + row * a_row + top * a_step, a_step
                ahead, ahead_step = source, 0
                if scattered:
                    line = unit * SQUARE
                    for step in range(height):
                        for at in range(0, line, SQUARE):
                            first = source + step * a_step + at
                            copy_square_line(first, lines + step * line + at, unit * count - at)
                    ahead, ahead_step = source + 4 * unit * TILE_ROWS, a_step
                    source, source_step = lines, line
                for column in range(left, left + width, PANEL):
                    one_tile(
                        count, min(PANEL, left + width - column), height,
                        source, a_row, source_step, panels + (column - left) * height,
                        c + row * c_row + column, c_row,
                        begin + row * begin_row + column if begin else 0, begin_row,
                        ahead, ahead_step,
                    )  # fmt: skip
                row += count


@routine
def multiply(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_step: int,
    b: int, b_step: int, b_column: int, c: int, c_row: int, start: int, start_row: int,
) -> None:  # fmt: skip
    """Set c = start + a·b, for a of shape (rows, depth) and b of shape (depth, columns).

    Each matrix is an address followed by its strides. `start` may be 0 for none, c itself to
    accumulate, or a bias row if `start_row` is 0.
    """
    if rows <= 2 and a_step == 1 and b_step == 1:  # Packing would cost more than it saves.
        for column in range(0, columns, SQUARE):
            for row in range(rows):
                first = start + row * start_row + column if start else 0
                count, target = min(SQUARE, columns - column), c + row * c_row + column
                dots(count, depth, a + row * a_row, b + column * b_column, b_column, target, first)
        return
    given = rows, columns, depth, a, a_row, a_step, b, b_step, b_column, c, c_row, start, start_row
    _in_blocks(tile, 1, *given)


@routine
def multiply_doubles(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_step: int,
    b: int, b_step: int, b_column: int, c: int, c_row: int, start: int, start_row: int,
) -> None:  # fmt: skip
    """Do so in float64. `columns` and strides count floats, and the rows of b are contiguous."""
    given = rows, columns, depth, a, a_row, a_step, b, b_step, b_column, c, c_row, start, start_row
    _in_blocks(double_tile, 2, *given)


MULTIPLY = ir.FunctionType(ir.VoidType(), [INDEX] * 13)
"""The type of `multiply`, and of any routine that stands in for it."""


@instructions()
def _call_multiply(
    emitter: Emitter, code: ir.Value, rows: ir.Value, columns: ir.Value, depth: ir.Value,
    a: ir.Value, a_row: ir.Value, a_step: ir.Value, b: ir.Value, b_step: ir.Value,
    b_column: ir.Value, c: ir.Value, c_row: ir.Value, start: ir.Value, start_row: ir.Value,
) -> None:  # fmt: skip
    operands = [a, a_row, a_step, b, b_step, b_column, c, c_row, start, start_row]
    function = emitter.builder.inttoptr(code, MULTIPLY.as_pointer())
    emitter.builder.call(function, [rows, columns, depth, *operands])


@inlined
def multiply_with(
    code: int, rows: int, columns: int, depth: int, a: int, a_row: int, a_step: int,
    b: int, b_step: int, b_column: int, c: int, c_row: int, start: int, start_row: int,
) -> None:  # fmt: skip
    """Call the stand-in for `multiply` at the address `code`, or for 0, `multiply` itself."""
    given = rows, columns, depth, a, a_row, a_step, b, b_step, b_column, c, c_row, start, start_row
    if code and depth:
        _call_multiply(code, *given)
    else:
        multiply(*given)


class _Product(NamedTuple):
    code: int
    rows: int
    columns: int
    depth: int
    a: int
    a_row: int
    a_step: int
    b: int
    b_step: int
    b_column: int
    c: int
    c_row: int
    start: int
    start_row: int
    batch: int = 1  # So many products, whose a, b and c each follow the last without a gap.


@kernel
def _product(job: _Product) -> None:
    rows, columns, depth = job.rows, job.columns, job.depth
    for at in range(job.batch):
        multiply_with(
            job.code, rows, columns, depth, job.a + at * rows * depth, job.a_row, job.a_step,
            job.b + at * depth * columns, job.b_step, job.b_column,
            job.c + at * rows * columns, job.c_row, job.start, job.start_row,
        )  # fmt: skip


def _filled(target: Row, scalar: Row) -> None:
    target[0] = scalar.scalars(1)[0]


def product(
    c: tl.Array,
    a: tl.Array,
    b: tl.Array,
    start: tl.Array | None = None,
    threads: int = 1,
    mixed: Mixed | None = None,
) -> Program:
    """Prepare c = start + a·b, where `start` is a matrix, a row or None."""
    (rows, depth), columns = a.shape, b.shape[1]
    assert c.shape == (rows, columns) and len(b) == depth and (columns == 1 or stride(c, 1) == 1)
    is_bias = start is None or start.ndim == 1
    if columns == 1 < rows and stride(a, 1) == stride(c, 0) == stride(b, 0) == 1 and is_bias:
        # A tile would use one lane. Transposed, this is a row of dot products.
        row = c[:, 0][None]
        fill = [] if start is None else each_row(compiled(_filled), row[0], start).stages
        return Program([*fill, *product(row, b.T, a.T, row if fill else None, threads).stages])
    code = mixed.multiply if mixed and mixed.repays(rows, columns, depth) else 0
    whole, cost = slice(None), c.size * depth
    if rows >= columns:
        parts = [(part, whole) for part in split(rows, cost, threads, TILE_ROWS)]
    else:
        parts = [(whole, part) for part in split(columns, cost, threads, PANEL)]
    jobs = []
    for down, across in parts:
        target = c[down, across]
        begin = (
            start if start is None else start[across] if start.ndim == 1 else start[down, across]
        )
        start_row = 0 if start is None or start.ndim == 1 else stride(start, 0)
        result = _matrix(target)
        operands = (*_matrix(a[down]), *_matrix(b[:, across]), result.address, result.row_stride)
        jobs.append(
            _Product(
                code, len(target), target.shape[1], depth, *operands, address(begin), start_row
            )
        )
    return at_once(map(_product, jobs))


def batched_product(c: tl.Array, a: tl.Array, b: tl.Array, threads: int) -> Program:
    """Prepare c[i] = a[i]·b[i]. The arrays are contiguous, but a and b may be seen transposed."""
    (batch, rows, depth), columns = a.shape, b.shape[2]
    if batch == 1:
        return product(c[0], a[0], b[0], None, threads)
    jobs = []
    for part in split(batch, c.size * depth, threads):
        operands = *_matrix(a[part.start]), *_matrix(b[part.start]), address(c[part]), columns
        jobs.append(_Product(0, rows, columns, depth, *operands, 0, 0, part.stop - part.start))
    return at_once(map(_product, jobs))


class _Matrix(NamedTuple):
    address: int
    row_stride: int
    column_stride: int


def _matrix(array: tl.Array) -> _Matrix:
    # An axis of one element can have any stride, and 1 is the one with fast paths.
    down, across = (stride(array, axis) if array.shape[axis] > 1 else 1 for axis in (0, 1))
    return _Matrix(address(array), down, across)


class Packing(NamedTuple):
    """The arguments of `pack`."""

    depth: int
    columns: int
    left: int
    right: int
    b: int
    b_step: int
    b_column: int
    packed: int


@kernel
def _packing(job: Packing) -> None:
    pack(job.depth, job.columns, job.left, job.right, job.b, job.b_step, job.b_column, job.packed)


def packed_size(depth: int, columns: int) -> int:
    """Return the floats that a packed (depth, columns) matrix takes."""
    return depth * -(-columns // PANEL) * PANEL


def packing(packed: tl.Array, b: tl.Array, threads: int, mixed: Mixed | None = None) -> Program:
    """Pack `b`, for `multiply` or that of `mixed` to take with `PACKED` strides."""
    (depth, columns), prepare = b.shape, mixed.packing if mixed else _packing
    assert packed.size >= packed_size(depth, columns)
    return at_once(
        prepare(Packing(depth, columns, part.start, part.stop, *_matrix(b), address(packed)))
        for part in split(columns, _PACKING_COST * b.size, threads, PANEL)
    )
