"""Rounding floats to 16-bit integers, and the tile that multiplies those.

Each row of the left operand and each column of the right has a *scale* of its own in each block
of the depth: x ≈ scale·q, where the largest |q| is `_LARGEST`. A NaN or an infinity goes into the
scale, and so reaches the result. Two steps of the depth share one 32-bit word, a *pair*.
"""

import functools
import math
from collections.abc import Iterator

from llvmlite import ir
from numba import types

from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, WORD, Emitter, instructions
from tapeloom_plugins.backends.numba.blocks.products import DEPTH
from tapeloom_plugins.backends.numba.blocks.target import DOT_PAIRS, LANES, PANEL
from tapeloom_plugins.backends.numba.blocks.tiles import accumulate, evenly, tile_of, vectors

_LARGEST = math.isqrt(2**31 // DEPTH) - 2  # So that no block's sum can overflow.
_TINY = 0x08000000  # The bits of 2⁻¹¹¹. `_LARGEST` over anything much less would overflow.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a whole number in the lowest bits.
_COARSE = 8  # Bits. What is so far below the largest of its row has about ten integers to take.
_SHORT = ir.IntType(16)


def _larger(emitter: Emitter, first: ir.Value, second: ir.Value) -> ir.Value:
    return emitter.call(f"llvm.smax.v{emitter.lanes}i32", first.type, first, second)


def _magnitudes(emitter: Emitter, floats: ir.Value) -> ir.Value:
    """Return the bits of |x|. As integers they are in the same order, with NaN above all."""
    mask = emitter.constant(2**31 - 1, WORD)
    return emitter.builder.and_(emitter.builder.bitcast(floats, mask.type), mask)


def _scale_and_inverse(emitter: Emitter, magnitudes: ir.Value) -> tuple[ir.Value, ir.Value]:
    builder = emitter.builder
    largest = builder.bitcast(magnitudes, emitter.vector)
    scale = builder.fmul(largest, emitter.constant(1 / _LARGEST))
    return scale, builder.fdiv(emitter.constant(_LARGEST), largest)


def _rounded(emitter: Emitter, floats: ir.Value, inverse: ir.Value) -> ir.Value:
    """Return words whose lower halves are the integers."""
    shifted = emitter.math("fmuladd", floats, inverse, emitter.constant(_ROUNDER))
    return emitter.builder.bitcast(shifted, ir.VectorType(WORD, emitter.lanes))


def _each_vector(
    wide: Emitter, source: ir.Value, depth: ir.Value, carried: list[ir.Value]
) -> Iterator[ir.Value]:
    """Yield the place and the floats of each vector of a row, with zeros past its end."""
    source, end = wide.pointer(source), wide.builder.add(depth, INDEX(wide.lanes - 1))
    with wide.loop(INDEX(0), depth, wide.lanes, carried) as index:
        yield index, wide.load(wide.offset(source, index))
    with wide.loop(wide.reached, end, wide.lanes, carried) as index:
        mask = wide.first_lanes(wide.builder.sub(depth, index))
        yield index, wide.load(wide.offset(source, index), mask)


def _largest_in_row(wide: Emitter, source: ir.Value, depth: ir.Value) -> ir.Value:
    largest = [wide.constant(_TINY, WORD)]
    for _, floats in _each_vector(wide, source, depth, largest):
        largest[0] = _larger(wide, largest[0], _magnitudes(wide, floats))
    return wide.fold(largest[0], functools.partial(_larger, wide))


@instructions(types.boolean)
def is_lopsided(emitter: Emitter, depth: ir.Value, source: ir.Value, tally: ir.Value) -> ir.Value:
    """Whether rounding would all but lose over a quarter of a row's numbers, zeros aside.

    Each number has a vote, 3 if it is lost and -1 if not, which is also added to `tally`.
    """
    builder, zeros = emitter.builder, emitter.constant(0, WORD)
    limit = builder.sub(_largest_in_row(emitter, source, depth), WORD(_COARSE << 23))
    limit, votes = emitter.spread(limit), [zeros]
    for index, floats in _each_vector(emitter, source, depth, votes):
        sizes = _magnitudes(emitter, floats)
        is_lost = builder.icmp_signed("<", sizes, limit)
        vote = builder.select(is_lost, emitter.constant(3, WORD), emitter.constant(-1, WORD))
        vote = builder.select(builder.icmp_signed(">", sizes, zeros), vote, zeros)
        votes[0], place = builder.add(votes[0], vote), emitter.offset(emitter.pointer(tally), index)
        emitter.store(
            builder.fadd(emitter.load(place), builder.sitofp(vote, emitter.vector)), place
        )
    return builder.icmp_signed(">", emitter.fold(votes[0], builder.add), WORD(0))


@instructions()
def round_row(
    emitter: Emitter, depth: ir.Value, source: ir.Value, pairs: ir.Value, scale: ir.Value
) -> None:
    """Round a row. Its pairs are followed by zeros, up to a whole vector."""
    builder, wide = emitter.builder, Emitter(emitter.builder, 2 * LANES)
    overall = emitter.spread(_largest_in_row(wide, source, depth))
    scales, inverse = _scale_and_inverse(emitter, overall)
    builder.store(builder.extract_element(scales, WORD(0)), wide.pointer(scale))
    inverse = wide.shuffle(inverse, inverse, [0] * wide.lanes)
    for index, floats in _each_vector(wide, source, depth, []):
        shorts = builder.trunc(_rounded(wide, floats, inverse), ir.VectorType(_SHORT, wide.lanes))
        target = wide.offset(wide.pointer(pairs), builder.lshr(index, INDEX(1)))
        emitter.store(builder.bitcast(shorts, emitter.vector), target)


@instructions()
def round_columns(
    emitter: Emitter,
    depth: ir.Value,
    columns: ir.Value,
    source: ir.Value,
    step: ir.Value,
    panel: ir.Value,
) -> None:
    """Round up to `PANEL` columns into a panel: a line of scales, then a line for each pair."""
    builder, wide = emitter.builder, Emitter(emitter.builder, PANEL)
    source, panel = wide.pointer(source), wide.pointer(panel)
    for is_partial in wide.either(builder.icmp_signed("<", columns, INDEX(PANEL))):
        mask, largest = (
            wide.first_lanes(columns) if is_partial else None,
            [wide.constant(_TINY, WORD)],
        )
        with wide.loop(INDEX(0), depth, 1, largest) as index:
            line = wide.offset(source, index, step)
            for ahead in range(PANEL, 2 * PANEL, 16):
                wide.prefetch(wide.offset(line, ahead + 15), level=2)
            largest[0] = _larger(wide, largest[0], _magnitudes(wide, wide.load(line, mask)))
        scales, inverse = _scale_and_inverse(wide, largest[0])
        wide.store(scales, panel)
        for count in (2, 1):  # A last step may have no partner.
            with wide.loop(INDEX(0) if count == 2 else wide.reached, depth, count, []) as index:
                lines = (
                    wide.offset(source, builder.add(index, INDEX(at)), step) for at in range(count)
                )
                low, *high = (_rounded(wide, wide.load(line, mask), inverse) for line in lines)
                words = builder.and_(low, wide.constant(2**16 - 1, WORD))
                if high:
                    words = builder.or_(words, builder.shl(high[0], wide.constant(16, WORD)))
                target = wide.offset(wide.offset(panel, PANEL), index, PANEL // 2)
                wide.store(builder.bitcast(words, wide.vector), target)


def _multiply_pairs(emitter: Emitter, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    builder = emitter.builder
    if DOT_PAIRS:  # No sum saturates, but LLVM would split the plain instruction into two.
        words = (builder.bitcast(each, total.type) for each in (left, right))
        return emitter.call(f"llvm.x86.avx512.vpdpwssds.{32 * LANES}", total.type, total, *words)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[LANES]
    shorts = (builder.bitcast(each, ir.VectorType(_SHORT, 2 * LANES)) for each in (left, right))
    return builder.add(total, emitter.call(f"llvm.x86.{name}", total.type, *shorts))


def _scaled_sums(
    emitter: Emitter, lefts: list[ir.Value], panel: ir.Value, width: int, pairs: ir.Value,
    a_step: ir.Value, row_scales: ir.Value, _: ir.Value,
) -> list[ir.Value]:  # fmt: skip
    builder, place = emitter.builder, functools.partial(evenly, emitter, a_step)
    rights = vectors(emitter, emitter.offset(panel, PANEL), width)
    sums = accumulate(emitter, lefts, rights, place, pairs, _multiply_pairs)
    for at, total in enumerate(sums):
        row_scale = builder.load(emitter.offset(emitter.pointer(row_scales), at // width))
        scaled = builder.fmul(builder.sitofp(total, emitter.vector), emitter.spread(row_scale))
        column_scales = emitter.load(emitter.offset(panel, at % width * LANES))
        sums[at] = builder.fmul(scaled, column_scales)
    return sums


integer_tile = tile_of(_scaled_sums)
"""Like `tiles.tile`, on pairs and a panel from `round_columns`. The extra has the rows' scales."""
