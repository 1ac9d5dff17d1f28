"""The arena: one stretch of memory that all the buffers of a pass share.

Two buffers may overlap in it if they are never needed at the same time.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import attrs

from tapeloom._contracts.backend import ALIGNMENT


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
    sizes = []
    for order in _ORDERS:
        sizes.append(_first_fit(sorted(blocks, key=order)))
        if sizes[-1] <= good_enough:
            return sizes[-1]
    return _first_fit(sorted(blocks, key=_ORDERS[sizes.index(min(sizes))]))


def _first_fit(blocks: Sequence[Block]) -> int:
    """Put each block in turn in the lowest gap that is free for its whole lifetime."""
    for index, block in enumerate(blocks):
        rivals = [
            other
            for other in blocks[:index]
            if other.first <= block.last and block.first <= other.last
        ]
        block.offset, span = 0, block.span
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if rival.offset - block.offset >= span:
                break
            block.offset = max(block.offset, rival.offset + rival.span)
    return max((block.offset + block.span for block in blocks), default=0)
