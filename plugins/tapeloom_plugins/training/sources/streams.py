"""Truncated backpropagation through time, over parallel streams."""

import copy
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, checked, fingerprint

_UNNAMED = ""


class _Part(NamedTuple):
    """What a stream has left to read of one sequence."""

    sequence: int
    first: int
    end: int
    fresh: bool = True


class _Column:
    """The sequences of one input or target."""

    def __init__(self, given: Any) -> None:
        several = isinstance(given, list | tuple)
        arrays = given if several else [given]
        if any(map(np.ma.is_masked, arrays)):
            raise tl.UsageError(
                "Streams cannot take masked elements. Fill them, with filled(value)."
            )
        self.sequences = [np.asarray(array) for array in arrays]
        self.mapped = any(isinstance(array, np.memmap) for array in arrays)
        self.lengths = [len(array) if array.ndim else 0 for array in self.sequences]
        if not self.lengths or not all(self.lengths):
            raise tl.UsageError(
                "Streams needs an array of (time, ...) or a list of them, none of them empty, "
                f"but got shapes {[array.shape for array in self.sequences]!r:.60}."
            )
        if len(shapes := {array.shape[1:] for array in self.sequences}) > 1:
            raise tl.UsageError(f"The sequences' steps must have one shape, but have {shapes}.")
        self._dtype = np.result_type(*{array.dtype for array in self.sequences})

    def window(self, rows: list[_Part | None], wanted: slice, width: int) -> tl.Array:
        """Return (rows, width, ...), with zeros past a part's end and outside the wanted rows."""
        window = np.zeros((len(rows), width, *self.sequences[0].shape[1:]), self._dtype)
        for target, row in zip(window[wanted], rows[wanted], strict=True):
            if row:
                steps = self.sequences[row.sequence][row.first : min(row.first + width, row.end)]
                target[: len(steps)] = steps
        return window


def _columns(given: Any) -> dict[str, _Column]:
    named = given if isinstance(given, Mapping) and given else {_UNNAMED: given}
    return {name: _Column(sequences) for name, sequences in named.items()}


class Streams(tl.Source):
    """Long sequences in short windows, with recurrent state carried from one to the next.

    One sequence is cut into `streams` equal parts. A list of sequences is dealt out among the
    streams, and a stream's state is reset where a new one starts. In each epoch every time step
    is scored exactly once, and only a window at a time is read.

    Args:
        inputs: A (time, ...) array or memory map, or a list of them; or a dict of those by name.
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
        self._inputs, self._targets = _columns(inputs), _columns(targets)
        self._streams: int = checked("streams", streams, tl.Positive[int])
        self._interval: int = checked("interval", interval, tl.Positive[int])
        self._depth: int = checked("depth", depth, tl.Positive[int] | None) or interval
        self._shuffle, self._strategy = shuffle, Strategy()
        if self._depth < interval:
            raise tl.UsageError(
                f"depth must be at least the interval, {interval}, but got {depth}."
            )
        self._lengths, *others = (
            column.lengths for column in (*self._inputs.values(), *self._targets.values())
        )
        for other in others:
            if other != self._lengths:
                raise tl.UsageError(
                    "Streams needs inputs and targets of the same lengths, but got "
                    f"{self._lengths!r:.60} and {other!r:.60}."
                )

    def identity(self) -> dict[str, Any]:
        sampled = range(0, len(self._lengths), -(-len(self._lengths) // 16))
        inputs, targets = (
            {
                f"{name}{index}": fingerprint(column.sequences[index])
                for name, column in columns.items()
                for index in sampled
            }
            for columns in (self._inputs, self._targets)
        )
        columns = [*self._inputs.values(), *self._targets.values()]
        whole = {}
        if len(sampled) < len(self._lengths) and not any(column.mapped for column in columns):
            everything = [fingerprint(array) for column in columns for array in column.sequences]
            whole["whole_hash"] = hashlib.sha256(repr(everything).encode()).hexdigest()[:16]
        return {
            **whole,
            "lengths": fingerprint(self._lengths),
            "inputs": inputs,
            "targets": targets,
            "streams": self._streams,
            "interval": self._interval,
            "depth": self._depth,
            "shuffle": self._shuffle,
        }

    def for_rank(self, strategy: Strategy) -> "Streams":
        mine = copy.copy(self)
        mine._strategy = strategy
        return mine

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        waiting = iter(self._parts(random))
        rows: list[_Part | None] = list(itertools.islice(waiting, self._streams))
        for number in itertools.count():
            if not any(rows):
                return
            if number >= start:
                yield self._window(rows)
            rows = [
                _Part(row.sequence, row.first + self._interval, row.end, fresh=False)
                if row and row.first + self._depth < row.end
                else next(waiting, None)
                for row in rows
            ]

    def _parts(self, random: np.random.Generator) -> list[_Part]:
        if (count := len(self._lengths)) > 1:
            order = random.permutation(count).tolist() if self._shuffle else range(count)
            return [_Part(index, 0, self._lengths[index]) for index in order]
        (length,) = self._lengths
        size = -(-length // self._streams)
        # Slack in the last part lets the cuts move without adding a window.
        size = -(-size // self._interval) * self._interval if self._shuffle else size
        slack = min(size * self._streams - length, size - 1)
        first = -int(random.integers(slack + 1)) if self._shuffle else 0
        return [_Part(0, max(at, 0), min(at + size, length)) for at in range(first, length, size)]

    def _window(self, rows: list[_Part | None]) -> tl.Batch:
        width = min(self._depth, max(row.end - row.first for row in rows if row))
        mask, reset = np.zeros((len(rows), width), bool), np.ones(len(rows), bool)
        for index, row in enumerate(rows):
            if row:
                overlap = 0 if row.fresh else self._depth - self._interval
                mask[index, overlap : row.end - row.first], reset[index] = True, row.fresh
        mine = self._strategy.shard(len(rows))

        def read(columns: dict[str, _Column]) -> Any:
            arrays = {name: column.window(rows, mine, width) for name, column in columns.items()}
            return arrays.get(_UNNAMED, arrays)

        return tl.Batch(
            read(self._inputs),
            read(self._targets),
            mask=None if mask.all() else mask,
            reset=reset,
            advance=self._interval if self._interval < width else None,
        )
