"""Laying buffers out in one block of memory by their lifetimes."""

import itertools
import math
from collections.abc import Callable, Sequence

import attrs

from tapeloom._contracts.backend import ALIGNMENT


@attrs.define(eq=False)
class Block:
    """`size` bytes that are needed from tick `first` to tick `last`, inclusive."""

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
    sizes = []
    for order in _ORDERS:
        sizes.append(_first_fit(sorted(blocks, key=order)))
        if sizes[-1] <= good_enough:
            return sizes[-1]
    return _first_fit(sorted(blocks, key=_ORDERS[sizes.index(min(sizes))]))


def _first_fit(blocks: Sequence[Block]) -> int:
    placed: list[tuple[int, int, float, float]] = []
    for block in blocks:
        offset, span, first, last = 0, block.span, block.first, block.last
        for start, end, _, _ in sorted(p for p in placed if p[2] <= last and first <= p[3]):
            if start - offset >= span:
                break
            offset = max(offset, end)
        block.offset = offset
        placed.append((offset, offset + span, first, last))
    return max((end for _, end, _, _ in placed), default=0)
