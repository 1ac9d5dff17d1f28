"""recur's hidden layer, with the arithmetic of every version and exact gradients."""

from typing import Any

import attrs

import tapeloom as tl
from tapeloom.internal import ArrayModule
from tapeloom_plugins.formats.recur.fields import MOST_CLOCKWORK_CYCLES, padded


@attrs.frozen
class RecurCell(tl.Cell):
    """a = activation(clip(Σu)·(x·W_ihᵀ + b_ih + h·W_hhᵀ) - penalty), and h = clip(Σa)·a.

    Here u is x, h and the bias unit together. Past a limit L, clip(s) is
    2r / (1 + 0.99r² + 0.01r⁴) with r = s/L; below it, 1. The defaults are those of version 10.

    Attributes:
        activation: recur's are `relu`, `clipped_relu` and the `rectified_` ones.
        penalty: Taken off each unit's sum.
        input_limit: L for Σu, for each element of u as recur pads it.
        hidden_limit: Likewise for Σa, or None for no such clip.
        spare_units: How many of the last units count in Σa and are then set to 0. They stand for
            recur's padding and bias slot, in a file that has weights into those.
    """

    activation: tl.Activation | str = "relu"
    penalty: tl.NonNegative[float] = 0.0
    input_limit: tl.Positive[float] = 16.0
    hidden_limit: tl.Positive[float] | None = None
    spare_units: tl.NonNegative[int] = 0

    def check(self) -> None:
        super().check()
        if self.spare_units >= self.units:
            raise tl.UsageError(f"spare_units must be under units, but is {self.spare_units}.")

    def step_parameters(self, features: int) -> dict[str, tl.Parameter]:
        """Declare one bias, so that it learns at the same rate as in recur."""
        parameters = super().step_parameters(features)
        parameters.pop("bias_hh", None)
        return parameters

    def step(self, step: tl.Step) -> None:
        xp, previous = step.xp, step.previous[0]
        total = step.input.sum(axis=1, keepdims=True) + previous.sum(axis=1, keepdims=True)
        limit = self.input_limit * padded(self.bias + self._live_units + step.input.shape[1])
        sums = step.gates[0] * _soft_clip(xp, total + self.bias, limit)
        if (resting := self._resting(step)) is not None:
            sums = xp.where(resting, previous, sums)
        hidden = tl.Activation.resolve(self.activation).forward(xp, sums - self.penalty)
        if self.hidden_limit:
            limit = self.hidden_limit * self._hidden_size
            hidden = hidden * _soft_clip(xp, hidden.sum(axis=1, keepdims=True), limit)
        step.next[0] = hidden
        step.next[0, :, self._live_units :] = 0

    @property
    def _live_units(self) -> int:
        return self.units - self.spare_units

    @property
    def _hidden_size(self) -> int:
        return padded(self.bias + self._live_units)

    def _resting(self, step: tl.Step) -> tl.Array | None:
        """Return a mask of the units that keep their old value in this step, or None if none do."""
        return None


@attrs.frozen
class RecurClockwork(RecurCell):
    """Version 7's cell, in which each of `cycles` bands of units steps half as often as the last.

    A second block of state counts the steps. No unit is computed in the very first.
    """

    cycles: int = 2

    states = ("hidden", "clock")

    def check(self) -> None:
        super().check()
        if not 2 <= self.cycles <= MOST_CLOCKWORK_CYCLES:
            raise tl.UsageError(
                f"cycles must be from 2 to {MOST_CLOCKWORK_CYCLES}, but is {self.cycles}."
            )

    def step(self, step: tl.Step) -> None:
        super().step(step)
        # The pattern repeats, so the clock can wrap and stay exact in floating point.
        step.next[1] = self._clock(step) % 2 ** (self.cycles - 1) + 1

    def _clock(self, step: tl.Step) -> Any:
        return step.xp.rint(step.previous[1][:, :1]).astype("int64")

    def _resting(self, step: tl.Step) -> Any:
        xp, clock, size = step.xp, self._clock(step), self._hidden_size
        bands = (clock % 2 ** xp.arange(self.cycles) == 0).sum(axis=1, keepdims=True) * (clock != 0)
        computed = padded(bands * size // self.cycles)
        return (xp.arange(self.units) + self.bias) % size >= computed


def _soft_clip(xp: ArrayModule, total: tl.Array, limit: float) -> tl.Array:
    """Return the factor for a vector whose sum is `total`."""
    # In terms of 1/r nothing overflows, however loud the input.
    inverse = limit / xp.maximum(total, limit)
    square = inverse * inverse
    return xp.where(total <= limit, 1, 2 * inverse * square / (0.01 + square * (0.99 + square)))
