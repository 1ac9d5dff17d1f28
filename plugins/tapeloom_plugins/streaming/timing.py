"""How a value lies in time.

A plan runs chunks of whole hops, a hop being the fewest steps that every stride divides. For a
chunk of n steps that starts at step t, a value has n·rate + extra places on its time axis, and
place j stands for place t·rate + j − lag of the whole sequence's value.
"""

from fractions import Fraction
from typing import Final, Literal, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import sizes

TIME = sizes.Size.axis(None, "time")
"""The number of steps that the inputs have."""


class RefusalError(tl.UsageError):
    """Why a node cannot run in chunks. The message follows the node's name."""


@attrs.frozen
class Steps:
    """A value with a time axis.

    Attributes:
        axis: Where time is.
        rate: How many places it has for each step of the input.
        extra: How many more places than that, as after padding.
        lag: How many of a sequence's first places are blank, as a window is not yet full.
        ready: How many places of the whole sequence's value no later step can change. Any after
            those read padding, where a longer sequence has steps.
        inner: The elements for each place, if a reshape has merged a free axis in after time.
        kind: `"constant"` if it is the same at every place. `"positions"` if it follows from
            positions alone: it then has no batch axis, so a chunk's rows lie end to end in time.
    """

    axis: int
    rate: Fraction = Fraction(1)
    extra: int = 0
    lag: int = 0
    ready: sizes.Length = TIME
    inner: sizes.Length = 1
    kind: Literal["data", "constant", "positions"] = "data"

    @property
    def grid(self) -> tuple[object, ...]:
        """What values must share for their places to line up."""
        return self.rate, self.extra, self.lag, self.inner

    @property
    def whole(self) -> int:
        """How many more places than `rate` gives the whole sequence's value has."""
        return self.extra - self.lag

    def places(self, steps: sizes.Length) -> sizes.Length:
        """Return the places that so many steps give, in whole hops and without the extra ones."""
        return steps * self.rate.numerator // self.rate.denominator

    def regrouped(self, factor: Fraction) -> "Steps | None":
        """Return it with `factor` places for each that it has, or None if they cannot be cut so."""
        extra, lag = self.extra * factor, self.lag * factor
        if extra.denominator != 1 or lag.denominator != 1:
            return None
        ready = self.ready * factor.numerator // factor.denominator
        kind = "data" if self.kind == "constant" and factor != 1 else self.kind
        return Steps(self.axis, self.rate * factor, int(extra), int(lag), ready, 1, kind)


LATEST: Final = "latest"
"""A value without a time axis that belongs to the last step so far, such as a cell's state."""

Timing: TypeAlias = Steps | Literal["latest"] | None
"""None is for a value that is the same at every step."""
