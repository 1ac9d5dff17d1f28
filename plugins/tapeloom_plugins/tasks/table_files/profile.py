"""What the bulk of a file's rows look like, and how the other rows stand out."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from tapeloom_plugins.tasks.table_files.cells import MISSING, PLACEHOLDERS, STATES, TRUTHS, Row
from tapeloom_plugins.tasks.table_files.date_spellings import date_parts
from tapeloom_plugins.tasks.table_files.dialect import Dialect
from tapeloom_plugins.tasks.table_files.number_spellings import is_number
from tapeloom_plugins.tasks.table_files.units import factor, split_unit

MARGIN = 50  # The most rows that may stand above or below a table.
_SAMPLE = 300
_UNIT = re.compile(r"\(.*\)|\[.*\]|[-–$€£¥%]|°[CF]?")
_REMARK = re.compile(r"(notes?|sources?|quelle)\b.*:|[#*©]\s*[^\W\d]|```", re.I)


class _TypedCells(NamedTuple):
    """A row's cells in the columns of numbers or dates: how many fit, and how many are words."""

    values: int
    words: int


class _TextCells(NamedTuple):
    """A row's cells in the text columns: how many recur in their column, and how many are new.

    A new word counts only in a column whose words mostly repeat.
    """

    recurring: int
    new: int


class Profile:
    """What the bulk of the rows look like, so that other rows stand out.

    `labels` are the categories that training saw, and `like` is its dialect.
    """

    def __init__(
        self, rows: list[Row], missing: Iterable[str], labels: Iterable[str], like: Dialect
    ) -> None:
        self._units = {each["unit"] for each in like.get("columns", {}).values() if "unit" in each}
        self._labels = {label.casefold() for label in labels}.union(STATES, TRUTHS if like else ())
        self.absent = MISSING | PLACEHOLDERS | set(missing)
        self.is_value = functools.cache(lambda cell: is_number(cell) or bool(date_parts(cell)))
        lengths = collections.Counter(len(row.cells) for row in rows if any(row.cells[1:]))
        length = max(lengths, key=lambda length: (lengths[length], length), default=1)
        if 4 * lengths[length] < len(rows) - MARGIN:
            length = max(len(row.cells) for row in rows[-_SAMPLE:])
        bulk = [row.cells for row in rows[:_SAMPLE] if len(row.cells) == length] or [("",)]
        columns, self.depth = list(zip(*bulk, strict=True)), len(bulk)
        self.width = max((at + 1 for at, cells in enumerate(columns) if any(cells)), default=1)
        self.counts = [collections.Counter(cells) for cells in columns[: self.width]]
        self.unmarked = 2 * sum(cell.startswith("#") for cell in columns[0]) < len(bulk)
        self.typed = set()
        for position, cells in enumerate(columns):
            present = [cell for cell in cells[len(bulk) > 1 :] if cell not in self.absent]
            if present and 5 * sum(map(self.is_value, present)) >= 2 * len(present):
                self.typed.add(position)

    def values_and_words(self, row: Row) -> _TypedCells:
        """Count the numbers or dates, and the words, in the columns of numbers or dates."""
        cells = [row.cells[at] for at in self.typed if at < len(row.cells)]
        fits = [self.is_value(cell) for cell in cells if cell not in self.absent]
        return _TypedCells(sum(fits), len(fits) - sum(fits))

    def is_full(self, row: Row) -> bool:
        filled = sum(map(bool, row.cells))
        return 2 * filled > self.width or (filled == self.width - 1 and not row.cells[0])

    def is_data(self, row: Row) -> bool:
        values, words = self.values_and_words(row)
        return self.is_full(row) and (values > words or not self.typed)

    def is_example(self, row: Row) -> bool:
        """Say whether a row is data wherever it stands, by a label, unit or state, or its gaps."""
        known = self.absent.issuperset(row.cells)
        for at, cell in enumerate(row.cells):
            if cell in self.absent or self.is_value(cell):
                continue
            unit = split_unit(cell).unit
            measured = unit and any(factor(unit, each) for each in self._units)
            if measured or cell.casefold() in self._labels:
                known = True
            elif at in self.typed:
                return False
        return known and len(row.cells) >= self.width

    def recurring_and_new(self, row: Row) -> _TextCells:
        """Count the row's words that recur in their columns, and those that stand out."""
        recurring = new = 0
        for position, (cell, counts) in enumerate(zip(row.cells, self.counts, strict=False)):
            if position not in self.typed and cell:
                recurring += counts[cell] > 1
                new += counts[cell] <= 1 and 2 * len(counts) <= counts.total()
        return _TextCells(recurring, new)


def is_header(row: Row, profile: Profile) -> bool:
    """Say whether a row has words where the others have numbers or dates."""
    values, words = profile.values_and_words(row)
    recurring, new = profile.recurring_and_new(row)
    return profile.is_full(row) and not values and words > 0 and recurring <= new + words


def extends_header(row: Row, profile: Profile) -> bool:
    """Say whether a row below the header holds units or further names, and no data."""
    values, words = profile.values_and_words(row)
    if values or profile.recurring_and_new(row).recurring > words or not profile.typed:
        return False
    if profile.is_example(row):
        return False
    if words and (len(profile.typed) > 1 or (profile.width > 1 and not any(row.cells[1:]))):
        return True
    return all(_UNIT.fullmatch(cell) for cell in row.cells if cell)


def is_comment(row: Row, profile: Profile) -> bool:
    """Say whether a row is an annotation, and not data that starts with a label such as #7."""
    first = row.cells[0]
    if not first.startswith(("#", "//")) or first in profile.absent or not profile.typed:
        return False
    values, words = profile.values_and_words(row)
    stands_out = not values and (words > 0 or profile.unmarked) and not profile.is_example(row)
    return len(row.cells) < profile.width or stands_out


def is_remark(row: Row, profile: Profile) -> bool:
    """Say whether a row at the table's edge is prose, and not a row with gaps."""
    first = row.cells[0]
    if profile.is_example(row):
        return False
    if 0 not in profile.typed and profile.counts[0][first] > 1 and first[:1].isalnum():
        return False
    values, words = profile.values_and_words(row)
    if _REMARK.match(first) and not (profile.is_data(row) and profile.width > 1):
        return True
    if values or first in profile.absent or profile.width == 1:
        return False
    # A lone word that has its separators may be a row in which all else is missing.
    lone = not any(row.cells[1:]) and (words > 0 or " " in first)
    return lone or len(row.cells) < profile.width
