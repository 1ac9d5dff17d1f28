"""Training and prediction on sequences of different lengths.

Rows of the same shapes run together, so each gives what it would alone in any graph, whatever its
layers do along time. In training, `padded` merges such groups where that changes nothing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Strategy, checked, free_specs, sizes
from tapeloom_plugins.training.sources.rows import FIELDS, Rows

_POOLED_BATCHES = 32  # Sorting more at once would give every epoch nearly the same batches.


@attrs.define(eq=False)
class _CheckedBatch(tl.Batch):
    """A batch of a `RaggedSource`, whose columns need not be read and checked again."""

    table: Rows = attrs.field(kw_only=True)


class RaggedSource(tl.Source):
    """The source behind `fit` on lists of sequences.

    Shuffled rows are sorted by length in pools of some batches, which then come in random order.
    Without `shuffle`, rows keep their order.
    """

    def __init__(
        self, data: tl.Batch, graph: Graph, losses: Mapping[str, object], size: int, shuffle: bool
    ) -> None:
        self._table, self._size, self._shuffle = Rows(data, graph, losses), size, shuffle

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        table, size = self._table, self._size
        order = list(range(table.count))
        if self._shuffle:
            order, pool = random.permutation(table.count).tolist(), size * _POOLED_BATCHES
            # Only full batches are sorted. Otherwise the short one would always hold the longest
            # rows, and those would count for more than the others.
            full = table.count - table.count % size
            for first in range(0, full, pool):
                pooled = slice(first, min(first + pool, full))
                order[pooled] = sorted(order[pooled], key=table.shapes)
        starts = np.arange(0, table.count, size)
        fields = table.each(lambda column: column.data)
        for first in (random.permutation(starts) if self._shuffle else starts)[start:].tolist():
            yield _CheckedBatch(*fields, rows=order[first : first + size], table=table)

    def identity(self) -> dict[str, object]:
        columns = self._table.each(lambda column: column.identity())
        batching = {"batch_size": self._size, "shuffle": self._shuffle}
        return dict(zip(FIELDS, columns, strict=True)) | batching


def split(
    batch: tl.Batch, graph: Graph, losses: Mapping[str, object], strategy: Strategy
) -> list[tuple[list[int], tl.Batch]]:
    """Return this rank's rows in groups of the same shapes: their numbers, and their arrays."""
    if batch.reset is not None:
        raise tl.UsageError(
            "Rows of different lengths cannot carry state. Give them to tl.sources.Streams."
        )
    table = batch.table if isinstance(batch, _CheckedBatch) else Rows(batch, graph, losses)
    rows = batch.rows
    if not isinstance(batch, _CheckedBatch):
        rows = np.arange(table.count)[slice(None) if rows is None else rows].tolist()
    if not rows:
        raise tl.UsageError("A batch must have at least one row, but its `rows` selects none.")
    groups = table.groups(rows[strategy.shard(len(rows))], 1 if graph.one_at_a_time else len(rows))
    return [(group, table.take(group)) for group in groups]


def predict(model: tl.Model, inputs: object, batch_size: int | None) -> Any:
    """Return each output as a list of rows if it has a free axis, and otherwise as an array."""
    graph = model.graph
    table = Rows(tl.Batch(inputs), graph, {})
    most = checked("batch_size", batch_size, tl.Positive[int] | None) or table.count
    results: dict[str, Any] = {name: [None] * table.count for name in graph.outputs}
    for group in table.groups(range(table.count), most):
        try:
            outputs = model.predict(table.take(group).inputs)
        except tl.UsageError as error:
            raise tl.UsageError(f"{error} This came from rows {group!r:.60}.") from None
        for name, rows in results.items():
            output = outputs[name] if len(results) > 1 else outputs
            axis = graph.output_batch_axes.get(name, 0)
            if output.shape[axis : axis + 1] != (len(group),):
                raise tl.UsageError(
                    f"Output {name!r} has shape {output.shape} for {len(group)} rows, so it "
                    "cannot be given row by row. Predict each sequence in a call of its own."
                )
            for row, values in zip(group, np.moveaxis(output, axis, 0), strict=True):
                rows[row] = values
    free = _free_outputs(model)
    for name, rows in results.items():
        if name not in free and len({row.shape for row in rows}) == 1:
            results[name] = np.stack(rows, graph.output_batch_axes.get(name, 0))
    return results if len(results) > 1 else results.popitem()[1]


def _free_outputs(model: tl.Model) -> set[str]:
    """Return the outputs whose shape follows the inputs' lengths, even if these rows' agree."""
    graph, specs = model.graph, free_specs(model.graph, model.dtype)
    batches = zip(graph.inputs, graph.batch_axes(), strict=True)
    rows = {specs[source.name].shape[axis] for source, axis in batches if axis is not None}
    outputs = {name: specs[value].shape for name, value in graph.outputs.items()}
    return {name for name, shape in outputs.items() if set(sizes.free_axes(shape)) - rows}
