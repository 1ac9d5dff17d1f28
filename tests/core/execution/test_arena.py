import itertools

import numpy as np
import pytest

from tapeloom._execution.arena import Block, lay_out, live_peak


def collisions(blocks):
    first, last, offset, size = np.array([(b.first, b.last, b.offset, b.size) for b in blocks]).T
    meet = (first[:, None] <= last) & (offset[:, None] < offset + size) & (size > 0)
    return np.triu(meet & meet.T, 1).sum()


@pytest.mark.parametrize(
    ("count", "ticks"), list(itertools.product([1, 7, 60, 500], [1, 5, 37, 300]))
)
def test_blocks_that_live_together_never_overlap(count, ticks):
    random = np.random.default_rng([count, ticks])
    lifetimes = np.sort(random.integers(ticks, size=(count, 2))).tolist()
    blocks = [Block(int(random.integers(20)) * 50, *lifetime) for lifetime in lifetimes]
    size = lay_out(blocks)
    assert not collisions(blocks)
    assert live_peak(blocks) <= size == max(block.offset + block.span for block in blocks)


def test_a_deep_stack_of_many_sizes_stays_near_its_live_peak():
    sizes = np.random.default_rng(0).integers(1, 5000, 400).tolist()
    end = 2 * len(sizes) + 1
    blocks = [Block(size, tick, end - tick) for tick, size in enumerate(sizes)]
    blocks += [Block(size, end - tick - 1, end - tick) for tick, size in enumerate(sizes)]
    assert lay_out(blocks) <= 1.15 * live_peak(blocks)
    assert not collisions(blocks)
