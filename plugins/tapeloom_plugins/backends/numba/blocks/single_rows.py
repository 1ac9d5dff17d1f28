"""The product of one row and a small packed matrix, compiled for the matrix's size.

A cell that runs one sequence does such a product at every step, and waits for each. A tile would
keep too few sums in flight, and finding the right tiles would take as long as running them.
"""

import functools
import itertools

from tapeloom_plugins.backends.numba.blocks.emitting import INDEX
from tapeloom_plugins.backends.numba.blocks.formulas import new_function
from tapeloom_plugins.backends.numba.blocks.linking import machine_code
from tapeloom_plugins.backends.numba.blocks.products import DEPTH, MULTIPLY
from tapeloom_plugins.backends.numba.blocks.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS
from tapeloom_plugins.backends.numba.blocks.tiles import accumulate, evenly

_MOST_VECTORS = 64  # With more, the code takes long to compile, and the product waits for memory.


def single_row_product(depth: int, columns: int, adds: bool) -> int:
    """Return the address of a stand-in for `multiply`, or 0 if the matrix is too large for one."""
    if depth > DEPTH or columns > _MOST_VECTORS * LANES:
        return 0
    return machine_code(_assembly(depth, columns, adds))


@functools.lru_cache(64)
def _assembly(depth: int, columns: int, adds: bool) -> str:
    function, emitter = new_function(MULTIPLY)
    a, b, c = (emitter.pointer(function.args[at]) for at in (3, 6, 9))
    place, firsts = functools.partial(evenly, emitter, INDEX(1)), range(0, columns, LANES)
    groups = -(-len(firsts) // (TILE_ROWS * TILE_VECTORS))
    for start, stop in itertools.pairwise(len(firsts) * at // groups for at in range(groups + 1)):
        group = firsts[start:stop]
        rights = [emitter.offset(b, (at - at % PANEL) * depth + at % PANEL) for at in group]
        sums = accumulate(emitter, [a], rights, place, INDEX(depth))
        for first, value in zip(group, sums, strict=True):
            mask = emitter.first_lanes(INDEX(columns - first)) if first + LANES > columns else None
            target = emitter.offset(c, first)
            if adds:
                value = emitter.builder.fadd(value, emitter.load(target, mask))
            emitter.store(value, target, mask)
    emitter.builder.ret_void()
    return str(function.module)
