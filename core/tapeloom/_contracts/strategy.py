"""How processes share a run."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from tapeloom._plugins.discovery import Extension

if TYPE_CHECKING:
    from tapeloom._contracts.backend import Backend

_Result = TypeVar("_Result")


class Strategy(Extension):
    """A way for several processes, called ranks, to share each batch. This base is one process.

    Every rank runs the same program on the same global batches, and calls these methods in the
    same order.
    """

    _kind = "strategies"

    rank: int = 0
    size: int = 1
    rounds_alike: bool = True
    """Whether equal gradients keep the ranks' weights equal. If not, each pass takes rank 0's."""

    def place(self, backend: "Backend") -> None:
        """Fit a new trainer's backend to this rank's share of the machine."""

    def shard(self, rows: int) -> slice:
        """Return this rank's part of a batch, which is never empty.

        With fewer rows than ranks, a spare rank repeats a row and adds zeros in `sum`.
        """
        return slice(0, rows)

    def sum(self, array: NDArray[Any]) -> None:
        """Replace `array` by its sum over the ranks. Every rank gets the same bits."""

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return flag

    def lead(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` on rank 0 alone, and give every rank its result or its error."""
        return action()

    def together(self) -> contextlib.AbstractContextManager[object]:
        """Guard collective work: an error on one rank is raised on all, so none waits."""
        return contextlib.nullcontext()
