"""Truncated backpropagation through time, over parallel streams."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import checked, fingerprint


class Streams(tl.Source):
    """Long sequences in short windows, with recurrent state carried from one to the next.

    One sequence is cut into `streams` equal parts. A list of sequences is dealt out among the
    streams, and a stream's state is reset where a new one starts. In each epoch every time step
    is scored exactly once, and only a window at a time is read.

    Args:
        inputs: A (time, ...) array or memory map, or a list of them.
        targets: Likewise, of the same lengths.
        streams: The batch size.
        interval: Time steps from one update to the next.
        depth: Time steps that gradients flow back through: by default `interval`. If it is more,
            windows overlap and only their last `interval` steps are scored.
        shuffle: Whether each epoch deals the sequences in a new order, or cuts one at new places.
    """

    def __init__(
        self,
        inputs: Any,
        targets: Any,
        *,
        streams: int = 32,
        interval: int = 32,
        depth: int | None = None,
        shuffle: bool = False,
    ) -> None:
        several = isinstance(inputs, list | tuple)
        self._inputs = [np.asarray(array) for array in (inputs if several else [inputs])]
        self._targets = [np.asarray(array) for array in (targets if several else [targets])]
        self._streams: int = checked("streams", streams, tl.Positive[int])
        self._interval: int = checked("interval", interval, tl.Positive[int])
        self._depth: int = checked("depth", depth, tl.Positive[int] | None) or interval
        self._shuffle = shuffle
        if self._depth < interval:
            raise tl.UsageError(
                f"depth must be at least the interval, {interval}, but got {depth}."
            )
        lengths = [[a.shape[:1] for a in arrays] for arrays in (self._inputs, self._targets)]
        if lengths[0] != lengths[1] or not lengths[0] or {(), (0,)} & set(lengths[0]):
            raise tl.UsageError(
                "Streams needs an array of (time, ...) or a list of them, not empty, and targets "
                f"of the same lengths, but got lengths {lengths[0]!r:.60} and {lengths[1]!r:.60}."
            )
        for arrays in (self._inputs, self._targets):
            if len(shapes := {array.shape[1:] for array in arrays}) > 1:
                raise tl.UsageError(f"The sequences' steps must have one shape, but have {shapes}.")
        self._dtypes = [
            np.result_type(*{array.dtype for array in arrays})
            for arrays in (self._inputs, self._targets)
        ]

    def identity(self) -> dict[str, Any]:
        sampled = range(0, len(self._inputs), -(-len(self._inputs) // 16))
        return {
            "lengths": fingerprint([len(array) for array in self._inputs]),
            "inputs": {str(index): fingerprint(self._inputs[index]) for index in sampled},
            "targets": {str(index): fingerprint(self._targets[index]) for index in sampled},
            "streams": self._streams,
            "interval": self._interval,
            "depth": self._depth,
            "shuffle": self._shuffle,
        }

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        waiting = iter(self._parts(random))
        rows: list[Any] = [None] * self._streams  # (sequence, first step, end, whether it is new)
        for number in itertools.count():
            for index, row in enumerate(rows):
                if row is not None and row[1] + self._depth < row[2]:
                    rows[index] = (row[0], row[1] + self._interval, row[2], False)
                else:
                    rows[index] = next(waiting, None)
            if not any(rows):
                return
            if number == 0:
                rows = [row for row in rows if row]
            if number >= start:
                yield self._window(rows)

    def _parts(self, random: np.random.Generator) -> list[tuple[int, int, int, bool]]:
        if len(self._inputs) > 1:
            count = len(self._inputs)
            order = random.permutation(count).tolist() if self._shuffle else range(count)
            return [(index, 0, len(self._inputs[index]), True) for index in order]
        length = len(self._inputs[0])
        size = -(-length // self._streams)
        # Slack in the last part lets the cuts move without adding a window.
        size = -(-size // self._interval) * self._interval if self._shuffle else size
        slack = min(size * self._streams - length, size - 1)
        first = -int(random.integers(slack + 1)) if self._shuffle else 0
        return [(0, max(at, 0), min(at + size, length), True) for at in range(first, length, size)]

    def _window(self, rows: list[Any]) -> tl.Batch:
        width = min(self._depth, max(row[2] - row[1] for row in rows if row))
        inputs, targets = (
            np.zeros((len(rows), width, *arrays[0].shape[1:]), dtype)
            for arrays, dtype in zip((self._inputs, self._targets), self._dtypes, strict=True)
        )
        mask, reset = np.zeros((len(rows), width), bool), np.ones(len(rows), bool)
        for index, row in enumerate(rows):
            if row is not None:
                sequence, first, end, reset[index] = row
                count = min(width, end - first)
                inputs[index, :count] = self._inputs[sequence][first : first + count]
                targets[index, :count] = self._targets[sequence][first : first + count]
                mask[index, 0 if reset[index] else self._depth - self._interval : count] = True
        advance = self._interval if self._interval < width else None
        return tl.Batch(
            inputs, targets, mask=None if mask.all() else mask, reset=reset, advance=advance
        )
