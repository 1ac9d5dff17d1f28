"""An arena with guard regions, which catches a kernel that strays outside its buffers."""

import contextlib

import numpy as np

from tapeloom._execution import arena as _arena
from tapeloom._execution import binding as _binding

GUARD = 256
POISON = 0xFF  # As a float, a NaN: reading it by mistake spoils the result.


@contextlib.contextmanager
def guarded_arenas(monkeypatch):
    """Give every buffer memory of its own between guards, and check the guards at the end."""
    memories = {}
    ordinary = _binding.Binding._array

    def array(binding, slot):
        if not isinstance(slot.home, _arena.Block):
            return ordinary(binding, slot)
        if slot.home not in memories:
            memories[slot.home] = np.full(slot.home.size + 2 * GUARD, POISON, np.uint8)
        return memories[slot.home][GUARD:-GUARD].view(slot.spec.dtype).reshape(slot.spec.shape)

    with monkeypatch.context() as patch:
        patch.setattr(_binding.Binding, "_array", array)
        yield
    for memory in memories.values():
        assert (memory[:GUARD] == POISON).all(), "a kernel wrote before its buffer"
        assert (memory[-GUARD:] == POISON).all(), "a kernel wrote past its buffer"


def framed(matrix, transposed):
    """Return `matrix` as a view, in either order, with NaNs all round it."""
    stored = matrix.T if transposed else matrix
    frame = np.full((stored.shape[0] + 2, stored.shape[1] + 70), np.nan, np.float32)
    view = frame[1:-1, 3:-67]
    view[...] = stored
    return frame, view.T if transposed else view
