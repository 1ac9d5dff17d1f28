"""The arena: one stretch of memory that all the buffers of a pass share.

Two buffers may overlap in it if they are never needed at the same time.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from tapeloom._contracts.backend import ALIGNMENT

_Ranges: TypeAlias = list[int]
"""Separate ranges of bytes in rising order, as their edges: start, stop, start, stop and so on."""

_MOST_ROUNDS = 32  # Of the search for one gap, so that scattered rivals cannot make it quadratic.


@attrs.define(eq=False)
class Block:
    """A buffer in the arena: `size` bytes, needed from tick `first` to tick `last` inclusive.

    A tick is a moment in a pass, as `layout` counts them.
    """

    size: int
    first: float = math.inf
    last: float = -math.inf
    offset: int = 0

    def touch(self, tick: float) -> None:
        """Extend the lifetime to cover `tick`."""
        self.first, self.last = min(self.first, tick), max(self.last, tick)

    @property
    def span(self) -> int:
        """The size, rounded up to whole cache lines."""
        return -(-self.size // ALIGNMENT) * ALIGNMENT


def live_peak(blocks: Sequence[Block]) -> int:
    """Return the most bytes that are live at once, which no layout can beat."""
    changes = [(block.first, 0, block.span) for block in blocks]
    changes += [(block.last, 1, -block.span) for block in blocks]
    return max(itertools.accumulate(change for _, _, change in sorted(changes)), default=0)


_ORDERS: list[Callable[[Block], tuple[float, float]]] = [
    lambda block: (-block.size, block.first),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
    lambda block: (-block.last, -block.size),
    lambda block: (block.first, -block.size),
]


def lay_out(blocks: Sequence[Block]) -> int:
    """Give each block an offset at which it overlaps no other live one, and return the size.

    The best layout is NP-hard to find. First fit in one of a few orders comes close.
    """
    good_enough = 1.02 * live_peak(blocks)
    best, best_size = dict[Block, int](), math.inf
    for order in _ORDERS:
        offsets = _first_fit(sorted(blocks, key=order))
        size = max((offset + block.span for block, offset in offsets.items()), default=0)
        if size < best_size:
            best, best_size = offsets, size
        if size <= good_enough:
            break
    for block, offset in best.items():
        block.offset = offset
    return int(best_size)


def _first_fit(blocks: Sequence[Block]) -> dict[Block, int]:
    """Return offsets that put each block in turn in the lowest gap that is free while it lives.

    Two lifetimes meet if either starts within the other. A binary tree over the ticks finds both
    kinds of rival without visiting each: node k has the children 2k and 2k + 1, and stands for
    the ticks at the leaves below it.
    """
    leaves = int(max((block.last for block in blocks), default=0)) + 1
    starting_within: dict[int, _Ranges] = collections.defaultdict(list)
    living_throughout: dict[int, _Ranges] = collections.defaultdict(list)
    offsets = dict.fromkeys(blocks, 0)
    for block in blocks:
        if span := block.span:
            start = leaves + int(block.first)
            above = [start >> level for level in range(start.bit_length())]
            lifetime = _covering_nodes(start, leaves + int(block.last) + 1)
            rivals = [*map(living_throughout.get, above), *map(starting_within.get, lifetime)]
            offset = offsets[block] = _lowest_gap(list(filter(None, rivals)), span)
            for node in above:
                _occupy(starting_within[node], offset, offset + span)
            for node in lifetime:
                _occupy(living_throughout[node], offset, offset + span)
    return offsets


def _covering_nodes(start: int, stop: int) -> list[int]:
    """Return the few nodes whose leaves are together those from `start` up to `stop`."""
    nodes = []
    while start < stop:
        if start % 2:
            nodes.append(start)
        if stop % 2:
            nodes.append(stop - 1)
        start, stop = (start + 1) // 2, stop // 2
    return nodes


def _lowest_gap(rivals: Sequence[_Ranges], span: int) -> int:
    """Return the lowest offset at which `span` bytes meet no rival, or else the top of them all."""
    offset = 0
    for _ in range(_MOST_ROUNDS):
        before = offset
        for edges in rivals:
            passed = bisect.bisect_left(edges, offset + span)
            if passed:  # Of the ranges that start below the gap's end, the last reaches furthest.
                offset = max(offset, edges[(passed - 1) | 1])
        if offset == before:
            return offset
    return max(edges[-1] for edges in rivals)


def _occupy(edges: _Ranges, start: int, stop: int) -> None:
    """Add a range of bytes, merging it with those that it touches."""
    low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
    # An odd number of edges before a place means that it lies inside a range.
    edges[low:high] = (start, stop)[low % 2 : 2 - high % 2]
