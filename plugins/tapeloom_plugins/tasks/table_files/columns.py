"""The columns of a table as they were read, and finding one by its name or position."""

import re
from typing import TYPE_CHECKING

import attrs
import numpy as np
from numpy.typing import NDArray

import tapeloom as tl
from tapeloom.extend import suggest
from tapeloom_plugins.tasks.table_files.cells import fold
from tapeloom_plugins.tasks.table_files.options import ReadingOptions

if TYPE_CHECKING:
    from pandas.api.extensions import ExtensionArray


@attrs.frozen(eq=False)
class Cells:
    """A column of text. Row `i` holds `distinct[codes[i]]`, so each spelling is parsed once.

    For a column of a data frame, `source` has the values that the texts were made from.
    """

    distinct: list[str]
    codes: NDArray[np.intp]
    source: "ExtensionArray | None" = None


@attrs.define(eq=False, repr=False)
class NamedColumns:
    """Columns by name, with what a message needs to point at one of their cells.

    Attributes:
        origin: What messages call the table, such as the file's path.
        columns: Each is `Cells`, or an array if it came with a type.
        rows: The number of the line or row that each data row came from.
        row_word: "line" or "row", whichever those numbers count.
        has_header: Whether the names came from the table itself.
        options: What the user said about how to read it.
        notes: Sentences that tell the user how it was read.
    """

    origin: str
    columns: dict[str, Cells | tl.Array]
    rows: NDArray[np.intp]
    row_word: str
    has_header: bool
    options: ReadingOptions
    notes: list[str]
    _noted: set[str] = attrs.field(init=False, factory=set)
    _by_folded_name: dict[str, list[str]] = attrs.field(init=False, factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def names(self) -> list[str]:
        """The columns' names. Without a header they are "0", "1" and so on."""
        return list(self.columns)

    def where(self, index: int, name: str | None = None) -> str:
        """Name a row, or a cell, for a message."""
        place = f"{self.origin}, {self.row_word} {self.rows[index]}"
        return place if name is None else f"{place}, column {name!r}"

    def note(self, message: str) -> None:
        """Add to the notes, once."""
        if message not in self._noted:
            self._noted.add(message)
            self.notes.append(message)

    def get(self, name: str) -> str | None:
        """Return the column with this name, whatever its case and spaces, or None."""
        if name in self.columns:
            return name
        if not self._by_folded_name:
            for column in self.columns:
                self._by_folded_name.setdefault(fold(column), []).append(column)
        matches = self._by_folded_name.get(fold(name), [])
        if len(matches) > 1:
            raise tl.UsageError(
                f"In {self.origin}, {name!r} could be {' or '.join(map(repr, matches))}. "
                f"Spell it exactly."
            )
        return matches[0] if matches else None

    def find(self, key: str | int) -> str:
        """Return the name of the column with this name or 0-based position."""
        if isinstance(key, str) and (name := self.get(key)) is not None:
            return name
        count = len(self.columns)
        if re.fullmatch(r"-?\d{1,9}", str(key)) and -count <= int(key) < count:
            return self.names[int(key)]
        advice = (
            suggest(str(key), self.names)
            if self.has_header
            else f"It has no header, so give a position from 0 to {count - 1}, or pass --header."
        )
        if count == 1:
            advice += " If the file was split wrongly, pass --separator."
        causes = [note for note in self.notes if "--skip-rows" in note or "--sheet" in note]
        raise tl.UsageError(" ".join([f"{self.origin} has no column {key!r}.", advice, *causes]))
