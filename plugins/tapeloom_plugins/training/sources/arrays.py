"""The sources behind `fit` and `evaluate` on arrays."""

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, fingerprint
from tapeloom.internal import Objective, allocating, as_array, count_rows, is_ragged
from tapeloom_plugins.training.sources.ragged import RaggedSource


def as_source(objective: Objective, data: tl.Batch, size: int, shuffle: bool) -> tl.Source:
    """Return batches of `size` rows from arrays, or from lists of sequences."""
    if data.rows is not None or data.reset is not None:
        raise tl.UsageError("A Batch with rows or reset is a single step. Yield it from a Source.")
    if is_ragged(data):
        return RaggedSource(data, objective.model_graph, objective.losses, size, shuffle)
    data = _as_arrays(data)
    return ArraySource(data, count_rows(objective.arrange(data), objective.axes), size, shuffle)


def _as_arrays(batch: tl.Batch) -> tl.Batch:
    """Convert a whole data set once, so that taking a batch from it copies only that batch."""

    def converted(part: object) -> object:
        if isinstance(part, Mapping):
            return {name: converted(array) for name, array in part.items()}
        return None if part is None else as_array("The data", part, keep_mask=True)

    return tl.Batch(*map(converted, (batch.inputs, batch.targets, batch.weights, batch.mask)))


@attrs.frozen
class ArraySource(tl.Source):
    """The source behind `fit((inputs, targets))`: batches of rows from arrays or memory maps."""

    data: tl.Batch
    count: int
    batch_size: int
    shuffle: bool
    strategy: Strategy | None = None

    def for_rank(self, strategy: Strategy) -> "ArraySource":
        return attrs.evolve(self, strategy=strategy)

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        with allocating(8 * self.count * self.shuffle, lambda: f"Shuffling {self.count:,} rows"):
            return Epoch(self, random.permutation(self.count) if self.shuffle else None, start)

    def identity(self) -> dict[str, object]:
        parts = ("inputs", "targets", "weights", "mask")
        arrays = {part: fingerprint(getattr(self.data, part), self.strategy) for part in parts}
        return {**arrays, "batch_size": self.batch_size, "shuffle": self.shuffle}


@attrs.define(eq=False)
class Epoch(Iterator[tl.Batch]):
    """The batches of arrays from number `position` on, with the rows in `order`, if any."""

    source: ArraySource
    order: tl.Array | None
    position: int

    def rows(self, first: int, count: int) -> tl.Array | slice:
        """Return the rows of `count` batches."""
        size = self.source.batch_size
        rows = slice(first * size, min((first + count) * size, self.source.count))
        return rows if self.order is None else self.order[rows]

    def __next__(self) -> tl.Batch:
        if self.position * self.source.batch_size >= self.source.count:
            raise StopIteration
        data, rows = self.source.data, self.rows(self.position, 1)
        self.position += 1
        return tl.Batch(data.inputs, data.targets, data.weights, data.mask, rows=rows)
