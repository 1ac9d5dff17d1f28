"""How a value lies in time.

A graph in chunks keeps every shape that it has on a whole sequence of the chunk's length. For a
chunk that starts at step t, place j of a value's time axis stands for place t + j of the whole.
"""

from typing import Final, Literal, TypeAlias

import attrs

import tapeloom as tl


class RefusalError(tl.UsageError):
    """Why a node cannot run in chunks. The message follows the node's name."""


@attrs.frozen
class Steps:
    """A value with a time axis.

    Attributes:
        axis: Where time is.
        extra: How many more places than the chunk has steps, as after padding.
        spoiled: How many of the last places read padding, where the whole sequence has later steps.
        inner: The elements for each place, if a reshape has merged later axes into this one.
    """

    axis: int
    extra: int = 0
    spoiled: int = 0
    inner: int = 1

    def changed(self, start: int, end: int, window: int = 1) -> "Steps":
        """Return the value after adding places at its ends, or removing some, and then a window."""
        spoiled = max(self.spoiled + end, 0)
        extra = self.extra + start + end - (window - 1)
        if (ahead := spoiled - extra) > 0:
            steps = "1 step" if ahead == 1 else f"{ahead:,} steps"
            raise RefusalError(
                f"needs {steps} that a chunk does not have yet. Pad time at its start only, "
                'before any window or cut, as padding="causal" does'
            )
        return attrs.evolve(self, extra=extra, spoiled=spoiled)


LATEST: Final = "latest"
"""A value without a time axis that belongs to the last step so far, such as a cell's state."""

Timing: TypeAlias = Steps | Literal["latest"] | None
"""None is for a value that is the same at every step."""
