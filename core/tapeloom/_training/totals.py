"""Weighted sums of losses and metrics, which add up over samples, batches and ranks."""

import operator
from collections.abc import Sequence
from typing import Any

import attrs


@attrs.define
class Total:
    """Σ weight·value over some items, and Σ weight. Their quotient is the mean.

    A metric with `bins` has an array for its sum.
    """

    sum: Any
    weight: float


@attrs.define
class Totals:
    """A `Total` for each loss and for each metric."""

    losses: list[Total]
    metrics: list[Total]

    @classmethod
    def from_numbers(cls, numbers: Sequence[float], loss_count: int) -> "Totals":
        """Undo `numbers`."""
        totals = list(map(Total, numbers[::2], numbers[1::2]))
        return cls(totals[:loss_count], totals[loss_count:])

    def numbers(self) -> list[float]:
        """Return each sum followed by its weight: the form in which they are stored and sent."""
        return [number for one in self.losses + self.metrics for number in (one.sum, one.weight)]

    def has_weight(self) -> bool:
        """Return whether any item counted in any loss."""
        return bool(self.losses[0].weight) or any(total.weight for total in self.losses)

    def added_to(self, numbers: Sequence[float]) -> list[float]:
        """Return the sum with earlier totals, in the form of `numbers`. Those may be empty."""
        return list(map(operator.add, numbers, self.numbers())) if numbers else self.numbers()
