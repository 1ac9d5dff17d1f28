"""The innermost loops of a matrix product, which keep their sums in vector registers.

A *tile* is a small rectangle of the result. The *depth* is the axis that the product sums over.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.compiling import routine_from_assembly
from tapeloom_plugins.backends.numba.blocks.emitting import (
    DOUBLE,
    INDEX,
    WORD,
    Emitter,
    instructions,
)
from tapeloom_plugins.backends.numba.blocks.formulas import new_function
from tapeloom_plugins.backends.numba.blocks.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS

SQUARE = 8
"""The side of the blocks that are transposed, and the number of dot products done at once."""
_TILE = ir.FunctionType(ir.VoidType(), [INDEX] * 13)
_UNROLL = 4
_SUMS_IN_FLIGHT = 8  # Two multiply-adds start in each cycle, and each takes four.


def tile_of(total: Callable[..., list[ir.Value]]) -> Any:
    """Return a tile whose sums are `total(emitter, lefts, b, width, depth, steps, *extras)`.

    It is a function of its own, as Numba would take a second more to compile it inside its caller.
    """
    write = functools.partial(_tile_assembly, total)
    return routine_from_assembly(total.__name__, write, len(_TILE.args))


def _tile_assembly(total: Callable[..., list[ir.Value]]) -> str:
    function, emitter = new_function(_TILE)
    rows, columns, depth, a, a_row, steps, b, c, c_row, start, start_row, *extras = function.args
    builder = emitter.builder
    spare = builder.sdiv(builder.sub(columns, INDEX(1)), INDEX(LANES))
    tail = builder.sub(columns, builder.mul(spare, INDEX(LANES)))

    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, INDEX(TILE_VECTORS)), spare), done)
    for height, width in itertools.product(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
        case = builder.append_basic_block()
        switch.add_case(INDEX(height * TILE_VECTORS + width - 1), case)
        builder.position_at_end(case)
        lefts, targets, starts = (
            [emitter.offset(emitter.pointer(base), row, step) for row in range(height)]
            for base, step in ((a, a_row), (c, c_row), (start, start_row))
        )
        for target in targets:
            emitter.prefetch(emitter.offset(target, width * LANES - 1))
        sums = total(emitter, lefts, emitter.pointer(b), width, depth, steps, *extras)
        _finish(emitter, sums, targets, starts, start, tail)
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()
    return str(function.module)


def evenly(emitter: Emitter, a_step: ir.Value, index: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the offsets into a and into a panel, at one step of the depth."""
    return emitter.builder.mul(index, a_step), emitter.builder.mul(index, INDEX(PANEL))


def _from_table(emitter: Emitter, table: ir.Value, index: ir.Value) -> tuple[ir.Value, ir.Value]:
    builder = emitter.builder
    pair = emitter.offset(builder.bitcast(emitter.pointer(table), WORD.as_pointer()), index, 2)
    first, second = (builder.sext(builder.load(emitter.offset(pair, at)), INDEX) for at in (0, 1))
    return first, second


def _even_sums(
    emitter: Emitter, lefts: list[ir.Value], b: ir.Value, width: int, depth: ir.Value,
    a_step: ir.Value, ahead: ir.Value, ahead_step: ir.Value,
) -> list[ir.Value]:  # fmt: skip
    def place(index: ir.Value) -> tuple[ir.Value, ir.Value]:
        emitter.prefetch(emitter.offset(emitter.pointer(ahead), index, ahead_step), level=2)
        return evenly(emitter, a_step, index)

    return accumulate(emitter, lefts, vectors(emitter, b, width), place, depth)


def _double_sums(emitter: Emitter, *given: Any) -> list[ir.Value]:
    return _even_sums(Emitter(emitter.builder, LANES // 2, DOUBLE), *given)


def listed_sums(
    emitter: Emitter,
    lefts: list[ir.Value],
    b: ir.Value,
    width: int,
    depth: ir.Value,
    table: ir.Value,
    *_: ir.Value,
) -> list[ir.Value]:
    """Return the sums of a tile whose `steps` is a table of int32 offsets into a and into b."""
    place = functools.partial(_from_table, emitter, table)
    return accumulate(emitter, lefts, vectors(emitter, b, width), place, depth)


def vectors(emitter: Emitter, start: ir.Value, count: int) -> list[ir.Value]:
    """Return pointers to the first vectors of a row."""
    return [emitter.offset(start, at * LANES) for at in range(count)]


tile = tile_of(_even_sums)
"""Set c = start + a·b, for up to `TILE_ROWS` rows and a panel b. `steps` is a's stride.

Meanwhile it fetches memory for later into the cache. The extras are its address and stride.
"""
double_tile = tile_of(_double_sums)
"""The same in float64. Each element then counts as two in `columns` and in the strides."""


def accumulate(
    emitter: Emitter,
    lefts: list[ir.Value],
    rights: list[ir.Value],
    place: Callable[[ir.Value], tuple[ir.Value, ir.Value]],
    depth: ir.Value,
    multiply_pairs: Callable[[Emitter, ir.Value, ir.Value, ir.Value], ir.Value] | None = None,
) -> list[ir.Value]:
    """Return a tile's sums, row by row. A small tile keeps several sets, to hide latency.

    With `multiply_pairs`, which takes two operands and a sum, the sums are integers.
    """
    builder, size = emitter.builder, len(lefts) * len(rights)
    sets = min(_UNROLL, -(-_SUMS_IN_FLIGHT // size))
    sums = [emitter.constant(0, WORD if multiply_pairs else None)] * (size * sets)

    def add_step(index: ir.Value, first: int) -> None:
        into_a, into_b = place(index)
        line = [emitter.load(emitter.offset(right, into_b)) for right in rights]
        for row, left in enumerate(lefts):
            source = builder.bitcast(emitter.offset(left, into_a), emitter.element.as_pointer())
            factor = emitter.spread(builder.load(source, align=4))
            for at, right in enumerate(line, first + row * len(line)):
                if multiply_pairs:
                    sums[at] = multiply_pairs(emitter, factor, right, sums[at])
                else:
                    sums[at] = emitter.math("fmuladd", factor, right, sums[at])

    with emitter.loop(INDEX(0), depth, _UNROLL, sums) as index:
        for step in range(_UNROLL):
            add_step(builder.add(index, INDEX(step)), step % sets * size)
    add = builder.add if multiply_pairs else builder.fadd
    sums[:] = [functools.reduce(add, sums[at::size]) for at in range(size)]
    with emitter.loop(emitter.reached, depth, 1, sums) as index:
        add_step(index, 0)
    return sums


def _finish(
    emitter: Emitter,
    sums: list[ir.Value],
    targets: list[ir.Value],
    starts: list[ir.Value],
    start: ir.Value,
    tail: ir.Value,
) -> None:
    """Store the sums, plus any starting values. A row's last vector has `tail` lanes in use."""
    builder, width = emitter.builder, len(sums) // len(targets)
    # Masked stores are slow on some processors, so whole vectors get a path of their own.
    for partial in emitter.either(builder.icmp_signed("<", tail, INDEX(emitter.lanes))):
        for adding in emitter.either(builder.icmp_signed("!=", start, INDEX(0))):
            for at, value in enumerate(sums):
                row, column = divmod(at, width)
                mask = emitter.first_lanes(tail) if partial and column == width - 1 else None
                if adding:
                    earlier = emitter.load(emitter.offset(starts[row], column * LANES), mask)
                    value = builder.fadd(value, builder.bitcast(earlier, value.type))
                value = builder.bitcast(value, emitter.vector)
                emitter.store(value, emitter.offset(targets[row], column * LANES), mask)


def transposed(emitter: Emitter, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose 8 × 8 by interleaving single floats, then pairs, then halves."""
    rounds = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    )
    for distance, low, shift in rounds:
        rows = [
            emitter.shuffle(
                rows[at & ~distance],
                rows[at | distance],
                [lane + shift * bool(at & distance) for lane in low],
            )
            for at in range(SQUARE)
        ]
    return [rows[at] for at in (0, 2, 1, 3, 4, 6, 5, 7)]


@instructions()
def transpose_square(
    emitter: Emitter, source: ir.Value, source_row: ir.Value, target: ir.Value, target_row: ir.Value
) -> None:
    """Transpose a `SQUARE` × `SQUARE` block."""
    emitter = Emitter(emitter.builder, SQUARE)
    rows = [
        emitter.load(emitter.offset(emitter.pointer(source), at, source_row))
        for at in range(SQUARE)
    ]
    for at, row in enumerate(transposed(emitter, rows)):
        emitter.store(row, emitter.offset(emitter.pointer(target), at, target_row))


def _padded_copy(lanes: int) -> Callable[..., None]:
    @instructions()
    def copy(emitter: Emitter, source: ir.Value, target: ir.Value, count: ir.Value) -> None:
        emitter = Emitter(emitter.builder, lanes)
        values = emitter.load(emitter.pointer(source), emitter.first_lanes(count))
        emitter.store(values, emitter.pointer(target))

    return copy


copy_panel_line, copy_square_line = _padded_copy(PANEL), _padded_copy(SQUARE)
"""Copy `count` floats, and fill the rest of a line of `PANEL` or `SQUARE` with zeros."""


@instructions()
def dots(
    emitter: Emitter,
    count: ir.Value,
    depth: ir.Value,
    a: ir.Value,
    b: ir.Value,
    b_row: ir.Value,
    c: ir.Value,
    start: ir.Value,
) -> None:
    """Set c[i] = start[i] + a·b[i], for up to `SQUARE` rows of b."""
    builder, narrow = emitter.builder, Emitter(emitter.builder, SQUARE)
    wide, last = Emitter(builder, max(LANES, SQUARE)), builder.sub(count, INDEX(1))
    rows = [
        wide.offset(
            wide.pointer(b),
            builder.select(builder.icmp_signed("<", INDEX(at), count), INDEX(at), last),
            b_row,
        )
        for at in range(SQUARE)
    ]
    sums = [wide.constant(0)] * SQUARE

    def add_step(index: ir.Value, mask: ir.Value) -> None:
        left = wide.load(wide.offset(wide.pointer(a), index), mask)
        for at, row in enumerate(rows):
            sums[at] = wide.math(
                "fmuladd", left, wide.load(wide.offset(row, index), mask), sums[at]
            )

    with wide.loop(INDEX(0), depth, wide.lanes, sums) as index:
        add_step(index, None)
    # One more round if there is a remainder.
    with wide.loop(
        wide.reached, builder.add(depth, INDEX(wide.lanes - 1)), wide.lanes, sums
    ) as index:
        add_step(index, wide.first_lanes(builder.sub(depth, index)))
    if wide.lanes > SQUARE:
        halves = range(SQUARE), range(SQUARE, 2 * SQUARE)
        sums = [
            builder.fadd(*(wide.shuffle(total, total, half) for half in halves)) for total in sums
        ]
    sums = transposed(narrow, sums)
    while len(sums) > 1:
        sums = [builder.fadd(*pair) for pair in zip(sums[::2], sums[1::2], strict=True)]
    targets, starts = [narrow.pointer(c)], [narrow.pointer(start)]
    _finish(narrow, sums, targets, starts, start, count)
