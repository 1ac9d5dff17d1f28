"""The nest of loops that computes one value: which axis takes the lanes, and what is unrolled.

A reduction keeps a *tile* of results in registers while it runs along the reduced axes. Loads that
several of them share are written once, so a matrix product is as fast however it is spelled.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs
from llvmlite import ir

from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, Emitter
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.nests.elements import widened
from tapeloom_plugins.backends.numba.nests.indices import ZERO, Index, Lanes, Position
from tapeloom_plugins.backends.numba.nests.memory import Function

Combine: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]
_UNROLLED = 160  # Instructions in a nest that is written out whole.
_TILE = 16 if LANES == 16 else 8
_LONG = 1000  # What a free size counts as.


@attrs.define
class Axis:
    """One loop of a nest.

    Attributes:
        strides: How far each array that the nest reads moves along it. The target is last.
        lanes: How many places a vector holds.
        copies: How many vectors a round of the loop does.
    """

    size: int
    strides: tuple[int, ...]
    is_reduced: bool = False
    lanes: int = 1
    copies: int = 1

    @property
    def count(self) -> int:
        """The number of vectors."""
        return -(-(self.size if isinstance(self.size, int) else _LONG) // self.lanes)


def arrange(axes: Sequence[Axis], cost: int, width: int, registers: int) -> None:
    """Merge axes, give one up to `width` lanes, and unroll.

    `cost` is the instructions for one element, and each value takes so many `registers`.
    """
    moving = [axis for axis in axes if axis.size != 1]
    for outer, inner in itertools.pairwise(moving):
        following = tuple(stride * inner.size for stride in inner.strides)
        if outer.is_reduced == inner.is_reduced and outer.strides == following:
            outer.size, inner.size = 1, outer.size * inner.size
    kept, reduced = ([a for a in axes if a.size != 1 and a.is_reduced == r] for r in (False, True))
    depth = math.prod(axis.count for axis in reduced)

    def time_for(axis: Axis) -> float:
        """Estimate the instructions for each element, if this axis takes the lanes."""
        vectors = -(-axis.count // width)
        lanes, scattered = axis.count / vectors, [stride not in (0, 1) for stride in axis.strides]
        folding = 2 * math.log2(lanes) / depth * axis.is_reduced
        return cost / lanes + 2 * sum(scattered[:-1]) + 2 * scattered[-1] / depth + folding

    if width > 1 and (best := min([*kept, *reduced], key=time_for, default=None)):
        best.lanes = min(width, best.count) if time_for(best) < cost else 1
    budget = max(1, _UNROLLED // cost)
    if is_small := math.prod(axis.count for axis in axes) <= budget:
        for axis in axes:
            axis.copies = axis.count
    elif reduced:
        tile = max(1, min(_TILE // registers, budget))
        tiled = sorted(kept, key=lambda axis: axis.lanes > 1)[::-1][:2]
        for axis, share in zip(tiled, [4 if len(tiled) > 1 else 8, tile], strict=False):
            axis.copies = _even_part(axis.count, min(share, tile, 8))
            tile, budget = tile // axis.copies, budget // axis.copies
        # Further sums of the same result hide the latency of adding, where there are few results.
        last = reduced[-1]
        last.copies = (
            last.count if last.count <= budget else _even_part(last.count, min(tile // 4, budget))
        )
    for axis in () if is_small or reduced else kept[::-1]:
        axis.copies = axis.count if axis.count <= budget // 2 else 1
        budget = budget // axis.count


def _even_part(count: int, most: int) -> int:
    """Return a size of up to `most` for parts of `count`, if possible one that leaves no rest."""
    most = max(1, min(most, count))
    return next((size for size in range(most, most // 2, -1) if not count % size), most)


def rounds(function: Function, axis: Axis, carried: list[ir.Value]) -> Iterator[list[Index]]:
    """Yield the places of each different round of an axis, with the builder inside its loop."""

    def places(first: Index, count: int) -> list[Index]:
        widths = [(at, min(axis.lanes, count - at)) for at in range(0, count, axis.lanes)]
        return [first + at + (Index.of(Lanes(n)) if n > 1 else 0) for at, n in widths]

    step = axis.lanes * axis.copies
    done = axis.size // step * step
    if done == step:
        yield places(ZERO, step)
    elif done != 0:
        with function.loop(INDEX(0), axis.size, step, carried) as counter:
            yield places(counter, step)
    if isinstance(rest := axis.size - done, sizes.Size):
        with function.loop(function.argument(done), axis.size, 1, carried) as counter:
            yield [counter]
    elif rest:
        yield places(Index(done), rest)


def tiles(function: Function, axes: Sequence[Axis]) -> Iterator[list[Position]]:
    """Yield the positions of each different round of a nest. Reduced axes stay at 0."""
    if not axes:
        yield [()]
        return
    for own in [[ZERO]] if axes[0].is_reduced else rounds(function, axes[0], []):
        for inner in tiles(function, axes[1:]):
            yield [(index, *rest) for index in own for rest in inner]


def lanes_at(position: Sequence[Index]) -> int:
    """Return how many elements a position stands for."""
    found = (k.count for index in position for k, _ in index.terms if isinstance(k, Lanes))
    return max(found, default=1)


class Reduction(NamedTuple):
    """How values are combined, and a value of one lane that changes nothing."""

    combine: Combine
    neutral: ir.Value


def reduce(
    function: Function,
    axes: Sequence[Axis],
    tile: Sequence[Position],
    term: Callable[[Position], ir.Value],
    reduction: Reduction,
    rows: int,
) -> list[ir.Value]:
    """Return the result for each position of a tile. Terms have `rows` lanes, or an axis's."""
    builder, (combine, neutral) = function.builder, reduction
    along = [at for at, axis in enumerate(axes) if axis.is_reduced]
    across = max(axes[at].lanes for at in along)
    sums = min(axes[along[-1]].copies, max(1, 4 // len(tile)))
    starts = [widened(builder, neutral, max(rows, across, lanes_at(p))) for p in [*tile] * sums]
    totals = list(starts)

    def add(chosen: dict[int, Index], first: int) -> None:
        if len(chosen) < len(along):
            axis = along[len(chosen)]
            for places in rounds(function, axes[axis], totals):
                for copy, index in enumerate(places):
                    add(chosen | {axis: index}, copy % sums * len(tile))
            return
        for at, position in enumerate(tile, first):
            value = term(tuple(chosen.get(axis, index) for axis, index in enumerate(position)))
            if (used := lanes_at(list(chosen.values()))) < across:
                value, spare = widened(builder, value, used), widened(builder, neutral, used)
                value = Emitter(builder).shuffle(
                    value, spare, [min(n, used) for n in range(across)]
                )
            value = widened(builder, value, totals[at].type.count)
            totals[at] = value if totals[at] is starts[at] else combine(totals[at], value)

    add({}, 0)
    for at in reversed(range(len(tile), len(totals))):
        totals[at - len(tile)] = combine(totals[at - len(tile)], totals[at])
    return [fold(builder, total, combine) if across > 1 else total for total in totals[: len(tile)]]


def fold(builder: ir.IRBuilder, value: ir.Value, combine: Combine) -> ir.Value:
    """Combine a vector's lanes into one, pairwise."""

    def part(first: int, end: int) -> ir.Value:
        return Emitter(builder).shuffle(value, value, range(first, end))

    half, is_odd = divmod(count := value.type.count, 2)
    if not half:
        return value
    total = fold(builder, combine(part(0, half), part(half, 2 * half)), combine)
    return combine(total, part(count - 1, count)) if is_odd else total
