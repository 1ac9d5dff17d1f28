"""Matrix products in mixed precision: floats in and out, and 16-bit integers between.

Integers have 12 bits here where bfloat16 has 8, and more processors multiply them quickly.
`integer_tiles` has the arithmetic. A packed operand holds a row of panels for each block of depth.
"""

from tapeloom_plugins.backends.numba.blocks.compiling import (
    inlined,
    linked,
    routine,
)
from tapeloom_plugins.backends.numba.blocks.integer_tiles import (
    integer_tile,
    is_lopsided,
    round_columns,
    round_row,
)
from tapeloom_plugins.backends.numba.blocks.memory import clear, read
from tapeloom_plugins.backends.numba.blocks.products import (
    DEPTH,
    PACKED,
    Mixed,
    Packing,
    equal_depth,
    multiply,
    pack_block,
    tile_rows,
)
from tapeloom_plugins.backends.numba.blocks.programs import kernel
from tapeloom_plugins.backends.numba.blocks.target import PANEL
from tapeloom_plugins.backends.numba.blocks.workspaces import WORKSPACE, workspace

_ROW = DEPTH // 2 + 16  # Between rows of pairs, so that they fall in different cache sets.
# The workspace holds a panel of floats, then the left operand's scales and pairs, then a block.
_LEFT = DEPTH * PANEL
_RIGHT = _LEFT + (DEPTH // 2 + 1) * PANEL
_BY_CHANCE = 6  # The votes of a feature that is seldom on, and was small twice.
_FEWEST_ROWS, _FEWEST_COLUMNS, _LEAST_DEPTH = 32, 48, 32


@inlined
def _panel_size(block_depth: int) -> int:
    return (block_depth // 2 + 1) * PANEL


@routine
def round_block(
    depth: int, columns: int, b: int, b_step: int, b_column: int, panel: int, panel_size: int
) -> None:
    """Round (depth, columns) into panels."""
    for column in range(0, columns, PANEL):
        count, source, step = min(PANEL, columns - column), b + column * b_column, b_step
        if b_column != 1:
            floats = workspace()
            pack_block(depth, count, source, b_step, b_column, floats)
            source, step = floats, PANEL
        round_columns(depth, count, source, step, panel)
        panel += panel_size


@routine
def multiply_mixed(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_step: int,
    b: int, b_step: int, b_column: int, c: int, c_row: int, start: int, start_row: int,
) -> None:  # fmt: skip
    """Do what `products.multiply` does, for a depth above 0."""
    scales, block_depth = workspace() + _LEFT, equal_depth(depth, DEPTH)
    size, panels = _panel_size(block_depth), -(-columns // PANEL)
    blocks = -(-panels // ((WORKSPACE - _RIGHT) // size))
    block_width = -(-panels // blocks) * PANEL
    for left in range(0, columns, block_width):
        right = min(left + block_width, columns)
        for top in range(0, depth, block_depth):
            height, block = min(block_depth, depth - top), scales - _LEFT + _RIGHT
            if b_step == PACKED and b_column == PACKED:
                block = b + (top // block_depth * panels + left // PANEL) * size
            else:
                source = b + top * b_step + left * b_column
                round_block(height, right - left, source, b_step, b_column, block, size)
            begin, begin_row = (c, c_row) if top else (start, start_row)
            row = first = end = 0  # The rows from `first` to `end` have been rounded.
            pair_row, pair_step = (_ROW, 1) if a_step == 1 else (1, PANEL)
            while row < rows:
                if row == end:
                    first, source = row, a + row * a_row + top * a_step
                    if a_step == 1:
                        end = row + tile_rows(rows - row)
                        for at in range(end - row):
                            pairs = scales + PANEL + at * _ROW
                            round_row(height, source + at * a_row, pairs, scales + at)
                    else:
                        end = min(row + PANEL, rows)
                        round_block(height, end - row, source, a_step, a_row, scales, 0)
                count, panel = tile_rows(end - row), block
                for column in range(left, right, PANEL):
                    integer_tile(
                        count, min(PANEL, right - column), (height + 1) // 2,
                        scales + PANEL + (row - first) * pair_row, pair_row, pair_step, panel,
                        c + row * c_row + column, c_row,
                        begin + row * begin_row + column if begin else 0, begin_row,
                        scales + row - first, 0,
                    )  # fmt: skip
                    panel += size
                row += count


@inlined
def _would_drown(rows: int, depth: int, a: int, a_row: int) -> bool:
    block_depth, tally = equal_depth(depth, DEPTH), workspace()
    for top in range(0, depth, block_depth):
        clear(tally, DEPTH)
        for row in range(rows):
            if is_lopsided(min(block_depth, depth - top), a + row * a_row + top, tally):
                return True
        for feature in range(block_depth):
            if read(tally + feature) > _BY_CHANCE:
                return True
    return False


@routine
def multiply_inputs(
    rows: int, columns: int, depth: int, a: int, a_row: int, a_step: int,
    b: int, b_step: int, b_column: int, c: int, c_row: int, start: int, start_row: int,
) -> None:  # fmt: skip
    """Multiply a layer's input, in float32 if rounding would lose much of a row or a feature."""
    given = rows, columns, depth, a, a_row, a_step, b, b_step, b_column, c, c_row, start, start_row
    if _would_drown(rows, depth, a, a_row):
        multiply(*given)
    else:
        multiply_mixed(*given)


@kernel
def _packing(job: Packing) -> None:
    block_depth = equal_depth(job.depth, DEPTH)
    size, panels = _panel_size(block_depth), -(-job.columns // PANEL)
    for top in range(0, job.depth, block_depth):
        round_block(
            min(block_depth, job.depth - top), job.right - job.left,
            job.b + top * job.b_step + job.left * job.b_column, job.b_step, job.b_column,
            job.packed + (top // block_depth * panels + job.left // PANEL) * size, size,
        )  # fmt: skip


def _repays(rows: int, columns: int, depth: int) -> bool:
    return rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS and depth >= _LEAST_DEPTH


MIXED = Mixed(linked(multiply_mixed), linked(multiply_inputs), _packing, _repays)
