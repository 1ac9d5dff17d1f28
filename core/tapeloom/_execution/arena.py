"""The arena: one stretch of memory that all the buffers of a pass share.

Two buffers may overlap in it if they are never needed at the same time.
"""

import bisect
import itertools
import operator
import sys
from collections.abc import Sequence

import attrs

from tapeloom._contracts.backend import ALIGNMENT

_LAST = operator.attrgetter("last")
_WALL = sys.maxsize


@attrs.define(eq=False)
class Block:
    """A buffer in the arena: `size` bytes, needed from tick `first` to tick `last` inclusive.

    A tick is a moment in a pass, as `layout` counts them.
    """

    size: int
    first: int
    last: int
    offset: int = 0

    @property
    def span(self) -> int:
        """The size, rounded up to whole cache lines."""
        return -(-self.size // ALIGNMENT) * ALIGNMENT


def live_peak(blocks: Sequence[Block]) -> int:
    """Return the most bytes that are live at once, which no layout can beat."""
    changes = [(block.first, 0, block.span) for block in blocks]
    changes += [(block.last, 1, -block.span) for block in blocks]
    return max(itertools.accumulate(change for _, _, change in sorted(changes)), default=0)


def lay_out(blocks: Sequence[Block]) -> int:
    """Give each block an offset at which it overlaps no other live one, and return the size.

    The best layout is NP-hard to find. This packs rectangles, with time across and offsets upward.
    The top of those placed so far is a skyline, at `heights[k]` from tick `edges[k]` on. A valley
    in it takes the block that ends latest of those that fit, or else is raised to its
    lower side.
    """
    waiting = [block for block in blocks if block.size]
    waiting.sort(key=lambda block: (block.last, -block.first, block.size))
    edges, heights, at, size = [-1, 0, _WALL], [_WALL, 0, _WALL], 1, 0
    while waiting:
        left, floor, right = heights[at - 1 : at + 2]
        if left < floor or right < floor:
            at += -1 if left < floor else 1
        elif floor in (left, right):
            at -= left == floor
            del edges[at + 1], heights[at + 1]
        elif block := _take_within(waiting, edges[at], edges[at + 1]):
            block.offset, top = floor, floor + block.span
            edges[at + 1 : at + 1] = block.first, block.last + 1
            heights[at + 1 : at + 1] = top, floor
            size = max(size, top)
        else:
            heights[at] = min(left, right)
    return size


def _take_within(waiting: list[Block], start: int, stop: int) -> Block | None:
    """Remove and return the last block that lives only from tick `start` until before `stop`."""
    for at in reversed(range(bisect.bisect_left(waiting, stop, key=_LAST))):
        if waiting[at].last < start:
            break
        if waiting[at].first >= start:
            return waiting.pop(at)
    return None
