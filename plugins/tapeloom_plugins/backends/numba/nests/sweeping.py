"""The loop over time. A small state stays in registers, and a large one swaps two buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs

from tapeloom_plugins.backends.numba.blocks.emitting import INDEX
from tapeloom_plugins.backends.numba.nests.memory import Buffer, Function
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.scans import Recurrence

Placed: TypeAlias = Sequence[tuple[Expression, Buffer]]
_SMALL_STATE = 64  # Elements.


def sweep(
    function: Function,
    loop: Recurrence,
    given: Mapping[Expression, Buffer],
    results: Mapping[Expression, Buffer],
    rows: int,
    write: Callable[[Placed, Placed], None],
) -> None:
    """Write a scan.

    Args:
        function: Where it goes.
        loop: The step.
        given: The buffer of the operand behind each of the step's leaves.
        results: The buffers to fill.
        rows: The lanes of a state.
        write: Writes a block, from the leaves in their buffers to some values in theirs.
    """
    old, new = (
        {x: function.allocate(x.size, given[x].dtype, rows) for x in loop.states} for _ in range(2)
    )
    small = [x for x in loop.states if isinstance(x.size, int) and x.size <= _SMALL_STATE]
    large = [x for x in loop.states if x not in small]
    pointers = [buffers[x].pointer for buffers in (old, new) for x in large]

    def swapped(buffers: dict[Expression, Buffer], first: int) -> dict[Expression, Buffer]:
        pairs = zip(large, pointers[first:], strict=False)
        return buffers | {x: attrs.evolve(buffers[x], pointer=pointer) for x, pointer in pairs}

    write(list(given.items()), list(old.items()))
    with function.loop(INDEX(0), loop.length, 1, pointers) as counter:
        time = counter * -1 + (loop.length - 1) if loop.reverse else counter
        before, after = swapped(old, 0), swapped(new, len(large))
        entries = {x: function.moved(given[x], time * x.size) for x in loop.entries}
        stacks = [(x.setting, buffer) for x, buffer in results.items() if x.operation == "steps"]
        targets = [*zip(loop.following, after.values(), strict=True)]
        targets += [(x, function.moved(buffer, time * x.size)) for x, buffer in stacks]
        write(list({**given, **before, **entries}.items()), targets)
        write(list(after.items()), [(x, before[x]) for x in small])
        pointers[:] = pointers[len(large) :] + pointers[: len(large)]
    finals = [(loop.states[x.setting], to) for x, to in results.items() if x.operation == "final"]
    write(list(swapped(old, 0).items()), finals)
