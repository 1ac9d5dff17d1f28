"""Everything between raw rows and the network, which a checkpoint keeps as `metadata["table"]`."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.table_files import ReadingOptions, Table, read_table
from tapeloom_plugins.tasks.table_files.cells import counted
from tapeloom_plugins.tasks.table_files.dialect import Dialect, upgraded
from tapeloom_plugins.tasks.tables.columns import Column, locate
from tapeloom_plugins.tasks.tables.features import Features
from tapeloom_plugins.tasks.tables.target import Target

VERSION = 3
_KINDS = {"number": "Numbers", "text": "Categories", "date": "Dates"}


@attrs.frozen(eq=False)
class Schema(Picklable):
    """What a table model knows about its table: the columns, their encoding and the target.

    `dialect` says how the training file was written, so that later files are read alike. A run of
    `version` 1 has a single network, and one before 3 holds out rows without regard to copies.
    """

    columns: Sequence[Column]
    features: Features
    target: Target
    dialect: Dialect
    version: int

    @classmethod
    def of(cls, model: tl.Model) -> "Schema":
        """Return the schema that a model carries."""
        stored = model.metadata.get("table")
        if not isinstance(stored, dict):
            raise tl.UsageError(
                "This is not a model of a table: it has no columns in metadata['table']. "
                "Train one with `tapeloom table train`, in a run folder of its own."
            )
        if stored.get("version") not in range(1, VERSION + 1):
            raise tl.FileError(
                f"This table model has version {stored.get('version')!r}, but the newest known "
                f"here is {VERSION}. Upgrade Tapeloom."
            )
        try:
            return cls(
                [Column(**column) for column in stored["columns"]],
                Features(**{key: np.array(array) for key, array in stored["features"].items()}),
                Target(**stored["target"]),
                upgraded(stored["habits"]),
                stored["version"],
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise tl.FileError(f"The model's metadata['table'] is damaged: {error!r}.") from error

    def describe(self) -> dict[str, object]:
        """Return plain data and arrays."""
        return {
            "version": self.version,
            "columns": [_plain(column) for column in self.columns],
            "features": attrs.asdict(self.features),
            "target": _plain(self.target),
            "habits": self.dialect,
        }

    def groups(self) -> dict[str, Sequence[str]]:
        """Return the classes, and the names of the columns of each kind, under titles."""
        return {"Classes": self.target.classes} | {
            title: [column.name for column in self.columns if column.kind == kind]
            for kind, title in _KINDS.items()
        }

    def open(self, data: object, reading: ReadingOptions | None) -> Table:
        """Read a later table in the way that the training table was read."""
        labels = [
            *self.target.classes,
            *(text for each in self.columns for text in each.categories),
        ]
        reading = checked("reading", reading, ReadingOptions | None)
        return read_table(data, reading, self.dialect, labels=filter(None, labels))

    def values(self, table: Table) -> tl.Array:
        """Return the values that `features` encodes."""
        names = self._locate(table, [column.name for column in self.columns])
        values, place = read_values(table, self.columns, names), 0
        gappy = set(self.features.gappy.tolist())
        for column, name in zip(self.columns, names, strict=True):
            gaps = np.flatnonzero(np.isnan(values[:, place]))
            if len(gaps) and column.kind != "text" and place not in gappy:
                table.note(
                    f"{table.where(gaps[0], name)} is empty, which it never was in training, so "
                    f"it counts as an average value ({counted(len(gaps), 'such row')})."
                )
            place += len(column.sizes)
        return values

    def targets(self, table: Table) -> tuple[tl.Array, tl.Array]:
        """Return which rows have a target, and those targets."""
        return self.target.read(table, self._locate(table, [self.target.name])[0])

    def _locate(self, table: Table, wanted: list[str]) -> list[str]:
        return locate(table, wanted, self.dialect["names"], self.target.name)


def read_values(table: Table, columns: Sequence[Column], names: Sequence[str]) -> tl.Array:
    """Return the values of `columns`, which the table calls `names`."""
    pairs = zip(columns, names, strict=True)
    return np.column_stack([part for column, name in pairs for part in column.read(table, name)])


def _plain(part: Column | Target) -> dict[str, object]:
    fields = attrs.asdict(part).items()
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields}
