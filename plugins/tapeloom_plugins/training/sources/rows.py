"""Data whose rows differ in shape, from which rows of one shape are taken as arrays."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, fingerprint
from tapeloom.internal import Picklable, as_array

FIELDS = ("inputs", "targets", "weights", "mask")


@attrs.frozen(eq=False)
class Column(Picklable):
    """One input, target, set of weights or mask.

    Attributes:
        label: Its name in messages.
        data: An array of objects that holds an array for each row, or else a plain array.
        axis: The batch axis of the arrays that are taken. If None, all rows share `data`.
        padding: The value that fills up short rows, if the loss has one that means "nothing".
    """

    label: str
    data: Any
    axis: int | None
    padding: int | None = None

    @property
    def is_listed(self) -> bool:
        """Whether each row is an array of its own."""
        return self.axis is not None and self.data.dtype == object

    def count(self) -> int:
        """Return the number of rows."""
        axis = 0 if self.is_listed else self.axis or 0
        return int(self.data.shape[axis]) if axis < self.data.ndim else 0

    def take(self, rows: list[int]) -> Any:
        """Return some rows as one array. Without `padding` they must have one shape."""
        if self.axis is None:
            return self.data
        if not self.is_listed:
            return self.data[(slice(None),) * self.axis + (rows,)]
        arrays = list(self.data[rows])
        if self.padding is not None:
            return _padded(arrays, self.padding)
        stack: Any = np.ma.stack if any(map(np.ma.isMaskedArray, arrays)) else np.stack
        return stack(arrays, min(self.axis, arrays[0].ndim))

    def identity(self) -> object:
        """Return plain data that changes when the column does."""
        if not self.is_listed:
            return fingerprint(self.data)
        hashed = hashlib.sha256()
        for row in self.data:
            hashed.update(repr(fingerprint(row)).encode())
        return {"rows": len(self.data), "hash": hashed.hexdigest()[:16]}


def _padded(arrays: list[tl.Array], padding: int) -> tl.Array:
    dtype = np.result_type(np.int64, *{array.dtype for array in arrays if array.size})
    padded = np.full((len(arrays), max(1, *map(len, arrays))), padding, dtype)
    for target, array in zip(padded, arrays, strict=True):
        target[: len(array)] = array
        target[: len(array)][np.ma.getmaskarray(array)] = padding
    return padded


def _column(label: str, given: Any, axis: int | None, padding: int | None = None) -> Column:
    holds_objects = getattr(given, "dtype", None) == np.dtype(object) and np.ndim(given) > 0
    if axis is None or not (holds_objects or isinstance(given, list | tuple)):
        return Column(label, as_array(f"The {label}", given, keep_mask=True), axis)
    rows = np.empty(len(given), object)
    for index, row in enumerate(given):
        rows[index] = as_array(f"Row {index} of the {label}", row, keep_mask=True)
        if padding is not None and rows[index].ndim != 1:
            raise tl.UsageError(
                f"Row {index} of the {label} should be a sequence of labels, but has shape "
                f"{rows[index].shape}."
            )
    column = Column(label, rows, axis, padding)
    if len(rows) and not any(row.ndim for row in rows):  # Such as a class for each row.
        return Column(label, column.take(list(range(len(rows)))), 0)
    return column


def _check_input(column: Column, source: tl.Input) -> None:
    """Refuse a row that the input cannot take, now and not in the middle of an epoch."""
    expected = tuple(size for axis, size in enumerate(source.shape) if axis != column.axis)
    for index, row in enumerate(column.data if column.is_listed else ()):
        pairs = zip(expected, row.shape, strict=False)
        if row.ndim != len(expected) or any(isinstance(a, int) and a != n for a, n in pairs):
            raise tl.UsageError(
                f"Row {index} of the {column.label} should have shape {expected}, but has "
                f"{row.shape}. The data must be rectangular, except along the input's free axes."
            )
        if not row.size:
            raise tl.UsageError(
                f"Row {index} of the {column.label} is empty: it has shape {row.shape}. "
                "Leave that row out."
            )


class Rows:
    """A batch's fields as columns with the same number of rows.

    Attributes:
        fields: For each of `FIELDS`: None, a `Column`, or a dict of them by name.
        count: The number of rows.
    """

    def __init__(self, batch: tl.Batch, graph: Graph, losses: Mapping[str, Any]) -> None:
        sources = {s.name: (s, a) for s, a in zip(graph.inputs, graph.batch_axes(), strict=True)}
        targeted = [name for name, loss in losses.items() if loss.needs_target]

        def column(field: str, name: str, given: object) -> Column:
            if field != "inputs":
                padding = getattr(losses.get(name), "target_padding", None)
                along = graph.output_batch_axes.get(name, 0)
                label = f"{field} of {name!r}" if len(losses) > 1 else field
                return _column(label, given, along, padding if field == "targets" else None)
            source, axis = sources.get(name, (None, 0))
            found = _column(f"input {name!r}", given, axis)
            if source is not None and (len(sources) == 1 or isinstance(batch.inputs, Mapping)):
                _check_input(found, source)  # The model itself refuses wrong or missing names.
            return found

        self.fields: list[Any] = []
        self._columns: list[Column] = []
        for field in FIELDS:
            given = getattr(batch, field)
            if isinstance(given, Mapping):
                named = {k: column(field, k, data) for k, data in given.items() if data is not None}
                self.fields.append(named)
                self._columns += named.values()
            elif given is None:
                self.fields.append(None)
            else:
                name = next(iter(sources if field == "inputs" else targeted or losses))
                self._columns.append(column(field, name, given))
                self.fields.append(self._columns[-1])
        counts = {c.label: c.count() for c in self._columns if c.axis is not None}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise tl.UsageError(
                f"The data must have the same number of rows, at least one, but has {counts}."
            )
        self.count = max(counts.values())
        self._shaping = [c.data for c in self._columns if c.is_listed and c.padding is None]

    def each(self, action: Callable[[Column], object]) -> list[Any]:
        """Return `fields` with each column replaced by what `action` makes of it."""
        return [
            {name: action(column) for name, column in field.items()}
            if isinstance(field, dict)
            else field and action(field)
            for field in self.fields
        ]

    def shapes(self, row: int) -> tuple[tuple[int, ...], ...]:
        """Return the shapes in which a row may differ from others, the inputs' first."""
        return tuple(column[row].shape for column in self._shaping)

    def groups(self, rows: Iterable[int], most: int) -> list[list[int]]:
        """Sort rows into groups of the same shapes and at most `most` rows.

        The longest come first, so that working memory seldom has to grow.
        """
        alike = defaultdict(list)
        for row in rows:
            alike[self.shapes(row)].append(row)
        return [
            alike[shapes][start : start + most]
            for shapes in sorted(alike, reverse=True)
            for start in range(0, len(alike[shapes]), most)
        ]

    def take(self, group: list[int]) -> tl.Batch:
        """Return a group of rows as a batch of plain arrays."""
        return tl.Batch(*self.each(lambda column: column.take(group)))
