"""Running a batch in parts, one after another, as if they ran side by side."""

import contextlib
import re
from collections.abc import Callable, Sequence

import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy
from tapeloom.internal import (
    Binder,
    Objective,
    Runner,
    Shard,
    Totals,
    added,
    count_rows,
    is_ragged,
    take_rows,
)
from tapeloom_plugins.training.masking.padding import UnpaddableError
from tapeloom_plugins.training.sources import ragged
from tapeloom_plugins.training.sources.masked import count_item_axes
from tapeloom_plugins.training.sources.padded import padded_for


def split(objective: Objective, batch: tl.Batch, strategy: Strategy) -> list[Shard]:
    """Split this rank's share of a batch into rows of equal lengths, or else single rows."""
    if not is_ragged(batch):
        arrays, axes = objective.shard(batch, strategy).arrays, objective.axes
        rows = range(count_rows(arrays, axes))
        return [Shard(take_rows(arrays, axes, slice(row, row + 1))) for row in rows]
    return [
        Shard(objective.shard(alike, Strategy()).arrays, numbers=numbers)
        for numbers, alike in ragged.split(batch, objective.model_graph, objective.losses, strategy)
    ]


def run(runner: Runner, batch: tl.Batch, seed: tuple[int, ...]) -> Totals:
    """Run a batch a part at a time, for the totals and gradients that the whole would give."""
    objective, buffers = runner.objective, runner.buffers
    parts, singly = split(objective, batch, runner.strategy), objective.graph.one_at_a_time
    if batch.reset is not None:
        raise tl.UsageError("This model runs one sample at a time, so it cannot carry state.")
    # Ranks would have to agree on the route, as the two take different numbers of sums.
    if (
        len(parts) > 1
        and runner.strategy.size == 1
        and not singly
        and (padded := padded_for(runner))
    ):
        # An error or an infinity may come from the padding. If not, it recurs and names its rows.
        with contextlib.suppress(UnpaddableError, tl.UsageError):
            totals = _in_turn(runner, padded.binder, padded.merged(parts), seed)
            flats = buffers.gradients.flat, buffers.statistics.flat
            if np.isfinite(objective.loss(totals) + sum(float(flat.sum()) for flat in flats)):
                return totals
    return _in_turn(runner, runner.for_parts, parts, seed)


def _in_turn(runner: Runner, binder: Binder, parts: list[Shard], seed: tuple[int, ...]) -> Totals:
    objective, gradients = runner.objective, runner.buffers.gradients
    singly = binder.graph.one_at_a_time
    turns, numbers = InTurn(parts, runner.strategy.sum), list[float]()
    summed = runner.model.backend.xp.zeros_like(gradients.flat)
    # One loss can be divided by its weight afterwards. Several must know theirs beforehand.
    weighs_first = objective.mean and len(objective.losses) > 1

    def one_pass(number: int, part: Shard) -> None:
        nonlocal numbers, summed
        binding = binder.bind(part.arrays)
        binder.reseed(*seed, runner.strategy.rank, number)
        totals = runner.forward(binding, part.arrays)
        if gradients:
            weights = np.ones(len(objective.losses))
            if weighs_first:
                weights[:] = objective.weights(totals)
                turns.sum(weights)
            runner.backward(binding, weights.tolist())
            summed += gradients.flat
        numbers = added(numbers, totals)

    if not singly:
        binder.context.sum_across_ranks = turns.sum
    turns.run(one_pass)
    if not singly:
        check_divisible(objective, parts[0])
    totals = runner.over_ranks(numbers)
    if gradients:
        gradients.flat[...] = summed
        runner.strategy.sum(gradients.flat)
        if objective.mean and not weighs_first:
            gradients.flat /= objective.weights(totals)[0] or 1.0
    return totals


def check_divisible(objective: Objective, part: Shard) -> None:
    """Refuse a loss whose value would depend on how a batch is split into parts."""
    for name in objective.losses:
        if not count_item_axes(objective, name, part.arrays[: len(objective.axes)]):
            raise tl.UsageError(
                f"The loss of {name} is one number for the whole batch, but rows of different "
                "lengths need a loss for each row or item. Leave the mean to the trainer."
            )


class _SumNeeded(BaseException):
    """A pass cannot go on until every part has added its share to a sum."""

    def __init__(self, share: tl.Array) -> None:
        self.share = share


class InTurn:
    """Parts that take turns, and yet share sums as ranks do, such as batch norm's moments.

    A pass that asks for a sum not yet known is broken off. Once every part has given its share,
    all start again. So n sums cost up to n + 1 passes, and the memory of one.
    """

    def __init__(
        self, parts: Sequence[Shard], sum_across_ranks: Callable[[tl.Array], None]
    ) -> None:
        self._parts, self._sum_across_ranks = parts, sum_across_ranks
        self._known: list[tl.Array] = []
        self._asked = 0

    def sum(self, array: tl.Array) -> None:
        """Replace `array` by its sum over all parts on all ranks."""
        if len(self._parts) == 1:
            return self._sum_across_ranks(array)
        if self._asked == len(self._known):
            raise _SumNeeded(array.copy())
        array[...] = self._known[self._asked]
        self._asked += 1
        return None

    def run(self, one_pass: Callable[[int, Shard], None]) -> None:
        """Call `one_pass` with each part's number and the part, until it has finished for all."""
        while True:
            shares = []
            for number, part in enumerate(self._parts):
                self._asked = 0
                try:
                    one_pass(number, part)
                except _SumNeeded as needed:
                    shares.append(needed.share)
                except tl.UsageError as error:
                    if not part.numbers:
                        raise
                    if re.search(r"\brow \d", str(error)):
                        raise part.renumbered(error) from None
                    raise tl.UsageError(
                        f"{error} This came from rows {part.numbers!r:.60}."
                    ) from None
            if not shares:
                return
            if len(shares) != len(self._parts):
                raise tl.UsageError(
                    "A layer takes sums over the batch for some lengths and not for others, so "
                    "it cannot train on rows of different lengths. Give rows of one length."
                )
            self._known.append(sum(shares[1:], shares[0]))
            self._sum_across_ranks(self._known[-1])
