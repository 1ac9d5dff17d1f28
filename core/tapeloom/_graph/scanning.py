"""`scan`, which wires a recurrence of your own."""

from collections.abc import Callable
from typing import Any, Protocol

from tapeloom._graph.tensors import Operand
from tapeloom._plugins.services import service


class WireScan(Protocol):
    def __call__(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        start: object,
        sequences: object,
        lengths: Operand | None,
        resets: Operand | None,
        reverse: bool,
        name: str | None,
    ) -> tuple[Any, Any]: ...


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    start: object,
    sequences: object,
    *,
    lengths: Operand | None = None,
    resets: Operand | None = None,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Repeat a step over time, and return the final state and the outputs, (batch, time, ...).

    The state, the sequences and the outputs are each a tensor, or a tuple or dict of them.

    Args:
        step: From (state, one time step of the sequences) to (next state, output), all with the
            batch first. Any other tensor that it uses is constant over time.
        start: The first state. A part without the batch axis is the same for every row.
        sequences: Of shape (batch, time, ...).
        lengths: Integers, (batch,). Past its length, a row keeps its state and its output is 0.
        resets: Flags, (batch, time). At each, a new sequence begins from `start`.
        reverse: Run from the end to the start.
        name: The node's name.
    """
    return service(WireScan)(step, start, sequences, lengths, resets, reverse, name)
