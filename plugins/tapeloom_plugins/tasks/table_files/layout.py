"""Finding the table in a file: its header, and the titles and notes around it."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import (
    MISSING,
    PLACEHOLDERS,
    Row,
    counted,
    fold,
    shown,
)
from tapeloom_plugins.tasks.table_files.date_spellings import date_parts
from tapeloom_plugins.tasks.table_files.headers import full_names
from tapeloom_plugins.tasks.table_files.number_spellings import is_number, parse_number
from tapeloom_plugins.tasks.table_files.options import ReadingOptions
from tapeloom_plugins.tasks.table_files.wide import time_headings

_MARGIN = 50  # The most rows that may stand above or below a table.
_SAMPLE = 300
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totaal|totale):?", re.I)
_MEAN = re.compile(r"(average|mean):?", re.I)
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


class _Merit(NamedTuple):
    """How much a row looks like the header. The fields are compared in this order."""

    known_names: int
    distinct_cells: int
    after_gap: bool
    earliness: int


class _Profile:
    """What the bulk of the rows look like, so that other rows stand out."""

    def __init__(self, rows: list[Row], missing: Iterable[str]) -> None:
        self.absent = MISSING | PLACEHOLDERS | set(missing)
        self.is_value = functools.cache(lambda cell: is_number(cell) or bool(date_parts(cell)))
        lengths = collections.Counter(len(row.cells) for row in rows if any(row.cells[1:]))
        length = max(lengths, key=lambda length: (lengths[length], length), default=1)
        if 4 * lengths[length] < len(rows) - _MARGIN:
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

    def recurring_and_new(self, row: Row) -> _TextCells:
        """Count the row's words that recur in their columns, and those that stand out."""
        recurring = new = 0
        for position, (cell, counts) in enumerate(zip(row.cells, self.counts, strict=False)):
            if position not in self.typed and cell:
                recurring += counts[cell] > 1
                new += counts[cell] <= 1 and 2 * len(counts) <= counts.total()
        return _TextCells(recurring, new)


def find_table(
    rows: list[Row],
    options: ReadingOptions,
    known: Sequence[str],
    named: Sequence[str],
    origin: str,
    notes: list[str],
    *,
    join_headers: bool,
) -> tuple[Sequence[str] | None, list[Row]]:
    """Return the header, if any, and the data rows. Every other row is mentioned in `notes`.

    `known` are column names that the file is likely to have, and `named` those that the user
    asked for. With `join_headers`, a name that repeats is completed from the next header row.
    """

    def left_out(skipped: list[Row], what: str) -> None:
        if skipped:
            first, last = skipped[0], skipped[-1]
            lines = f"line {first.line}" if first is last else f"lines {first.line} to {last.line}"
            text = shown(", ".join(filter(None, first.cells)))
            notes.append(f"{origin}, {lines}: left out {what}: {text}.")

    rows = [row for row in rows if any(row.cells)]
    if not rows:
        raise tl.UsageError(f"{origin} is empty. It should hold a table with a row per example.")
    top = _find_times(rows) if options.wide else None
    profile = _Profile(rows[top:], options.missing)
    start, has_header = (
        _find_start(rows, profile, options, known, named) if top is None else (top, True)
    )
    if has_header is None:
        has_header = _guess_header(rows[start], profile, origin)
        if has_header:
            notes.append(
                f"{origin}, line {rows[start].line} was taken to name the columns. "
                f"If it is data, pass --no-header."
            )
    left_out(rows[:start], "text above the table (--skip-rows says where it starts)")
    header, body = (rows[start].cells, rows[start + 1 :]) if has_header else (None, rows[start:])
    if header:
        depth = 0
        while depth < min(len(body) - 1, _MARGIN) and _extends_header(body[depth], profile):
            depth += 1
        below, body = body[:depth], body[depth:]
        left_out(below, "a second header row (--skip-rows says which to use)")
        body, repeats = _without_repeats(body, rows[: start + 1], below, profile)
        left_out(repeats, f"{counted(len(repeats), 'repeat')} of the header or the rows beside it")
        if join_headers:
            header = full_names(rows[max(start - 1, 0) : start], header, below)
    if comments := [row for row in body if _is_comment(row, profile)]:
        left_out(comments, counted(len(comments), "comment"))
        body = [row for row in body if not _is_comment(row, profile)]
    footer = options.skip_footer
    end = _find_end(body, profile) if footer is None else max(len(body) - footer, 0)
    left_out(body[end:], "totals or notes below the table (--skip-footer says how many)")
    if not (body := body[:end]):
        raise tl.UsageError(
            f"{origin} has column names but no rows. If line {rows[start].line} is data, "
            f"pass --no-header."
        )
    return header, _squared(body, header, profile.width, origin)


def _find_start(
    rows: list[Row],
    profile: _Profile,
    options: ReadingOptions,
    known: Sequence[str],
    named: Sequence[str],
) -> tuple[int, bool | None]:
    """Return the index of the table's first row, and whether it is a header if that is plain."""
    top = rows[: 1 if options.skip_rows is not None else _MARGIN]
    names = {fold(name) for name in known if not profile.is_value(name)}
    above = list(itertools.takewhile(lambda row: not profile.is_data(row), top))

    def merit(index: int) -> _Merit:
        cells = set(filter(None, rows[index].cells))
        after_gap = index > 0 and rows[index].line > rows[index - 1].line + 1
        return _Merit(len(names & set(map(fold, cells))), len(cells), after_gap, -index)

    if options.header is not False:
        candidates = range(min(len(above) + 1, len(top)))
        best = max(candidates, key=merit)
        if 2 * merit(best).known_names > min(len(names), merit(best).distinct_cells):
            return best, True
        asked = {fold(name) for name in named if not profile.is_value(name)}
        full = [index for index in candidates if profile.is_full(rows[index])]
        if naming := [at for at in full if asked and asked <= set(map(fold, rows[at].cells))]:
            return max(naming, key=merit), True
        if headers := [index for index, row in enumerate(above) if _is_header(row, profile)]:
            return max(headers, key=merit), True
    titles = itertools.takewhile(lambda row: _is_remark(row, profile), above[: len(top) - 1])
    start = len(list(titles))
    if options.header is not None:
        return start, options.header
    if known and not names and (len(rows) == 1 or not profile.typed):  # As in training.
        return start, False
    return start, None


def _find_times(rows: list[Row]) -> int | None:
    """Return the index of a wide table's header: the first long row with times in it."""
    top = [list(filter(None, row.cells)) for row in rows[:_MARGIN]]
    longest = max(map(len, top))
    fit = (2 * len(cells) > longest and len(time_headings(cells)) > 1 for cells in top)
    return next(itertools.compress(itertools.count(), fit), None)


def _is_header(row: Row, profile: _Profile) -> bool:
    values, words = profile.values_and_words(row)
    recurring, new = profile.recurring_and_new(row)
    return profile.is_full(row) and not values and words > 0 and recurring <= new + words


def _guess_header(row: Row, profile: _Profile, origin: str) -> bool:
    """Return whether the first row is a header, where it is not plainly words above numbers."""
    values, words = profile.values_and_words(row)
    recurring, new = profile.recurring_and_new(row)
    if not values:
        return recurring <= new if words else not profile.typed and 3 * recurring <= new
    # Columns are sometimes named by year, or numbered.
    numbers = [
        int(cell) for cell in row.cells if cell.isascii() and cell.isdigit() and cell[:9] == cell
    ]
    if len(numbers) == values and all(b == a + 1 for a, b in itertools.pairwise(numbers)):
        if (words or new) and not recurring and (values > 2 or (values > 1 and numbers[0] > 1800)):
            return True
        whole = [sum(map(str.isdigit, counts.elements())) for counts in profile.counts]
        if numbers[0] == 0 and (values > 3 or (values > 1 and max(whole) == 1 < profile.depth)):
            return True
    if not words or words > values + recurring:
        return bool(words)
    word = next(
        cell
        for position, cell in enumerate(row.cells)
        if position in profile.typed and cell not in profile.absent and not profile.is_value(cell)
    )
    raise tl.UsageError(
        f"{origin}, line {row.line} could be column names or data: it has numbers, but also "
        f"{shown(word)} above a column of numbers or dates. Pass --header or --no-header."
    )


def _extends_header(row: Row, profile: _Profile) -> bool:
    """Say whether a row below the header holds units or further names, and no data."""
    values, words = profile.values_and_words(row)
    if values or profile.recurring_and_new(row).recurring or not profile.typed:
        return False
    if words and (len(profile.typed) > 1 or (profile.width > 1 and not any(row.cells[1:]))):
        return True
    return all(_UNIT.fullmatch(cell) for cell in row.cells if cell)


def _is_comment(row: Row, profile: _Profile) -> bool:
    first = row.cells[0]
    if not first.startswith(("#", "//")) or first in profile.absent or not profile.typed:
        return False
    if 0 in profile.typed or len(row.cells) < profile.width:
        return True
    values, words = profile.values_and_words(row)
    return not values and (words > 0 or profile.unmarked)


def _without_repeats(
    body: list[Row], top: list[Row], below: list[Row], profile: _Profile
) -> tuple[list[Row], list[Row]]:
    """Return the data rows of tables that follow one another, and the rows that head them.

    `top` are the rows down to the first header, and `below` its further rows. The cells under a
    later header are put in the order of the first.
    """
    *titles, (_, header) = top
    names, openings = set(header) - {""}, {row.cells[0] for row in titles}
    data: list[Row] = []
    repeats: list[Row] = []
    own, order, further = header, None, 0

    def is_title(row: Row) -> bool:
        if row.cells[0] and row.cells[0] in openings and not profile.is_data(row):
            return True
        return _is_remark(row, profile) or _is_comment(row, profile)

    for row in body:
        if row.cells == header or (
            2 * len(names.intersection(row.cells)) > max(len(names), 2) and _is_header(row, profile)
        ):
            while data and is_title(data[-1]):
                repeats.append(data.pop())
            repeats.append(row)
            own, further = row.cells, len(below)
            places = {name: at for at, name in reversed(list(enumerate(own)))}
            order = None if own == header else [places.get(name) for name in header]
        elif further and _extends_header(row, profile):
            repeats.append(row)
            further -= 1
        elif order and len(row.cells) == len(own) and not _is_comment(row, profile):
            data.append(Row(row.line, tuple("" if at is None else row.cells[at] for at in order)))
        else:
            data.append(row)
            further = 0
    return data, sorted(repeats)


def _is_remark(row: Row, profile: _Profile) -> bool:
    """Say whether a row at the table's edge is prose, and not a row with gaps."""
    first = row.cells[0]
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


def _is_total(row: Row, above: list[Row], profile: _Profile) -> bool:
    position, label = next((at, cell) for at, cell in enumerate(row.cells) if cell)
    if not _TOTAL.fullmatch(label) and not _MEAN.fullmatch(label):
        return False
    if any(other.cells[position : position + 1] == (label,) for other in above):
        return False
    if _TOTAL.fullmatch(label) or position in profile.typed:
        return True
    # "Average" may be a category, as "Good" is, so a figure has to bear it out.
    for at, mark in itertools.product(profile.typed, ".,"):
        *values, mean = (parse_number("".join(r.cells[at : at + 1]), mark) for r in (*above, row))
        numbers = [value for value in values if value is not None]
        if mean and len(set(numbers)) > 2 and abs(sum(numbers) / len(numbers) / mean - 1) < 1e-3:
            return True
    return False


def _find_end(body: list[Row], profile: _Profile) -> int:
    """Return the number of rows that come before any totals and notes."""
    end = len(body)
    for index in range(len(body) - 1, max(0, len(body) - _MARGIN), -1):
        row = body[index]
        if index == end - 1 and (_is_total(row, body[:index], profile) or _is_remark(row, profile)):
            end = index
        elif profile.is_data(row) and len(row.cells) >= profile.width:
            break
        elif row.line > body[index - 1].line + 1 and all(
            len(below.cells) < profile.width
            or (0 in profile.typed and not profile.is_value(below.cells[0]) and below.cells[0])
            for below in body[index:end]
        ):
            end = index  # A block set off by an empty line, such as "Exported,2024-01-31".
    return end


def _squared(body: list[Row], header: Sequence[str] | None, width: int, origin: str) -> list[Row]:
    """Check that every row has every cell, since one too few or many shifts all the rest."""
    if header:
        named = max(position + 1 for position, name in enumerate(header) if name)
        width = max(named, min(width, len(header)))
    length = len(header or min((row.cells for row in body), key=len))
    for line, cells in body:
        if len(cells) < width or any(cells[max(length, width) :]):
            raise tl.UsageError(
                f"{origin}, line {line} has {counted(len(cells), 'cell')}, but the table has "
                f"{counted(width, 'column')}. Mend the line, and put quotes around cells that "
                f"contain the separator. If the file was split wrongly, pass --separator or "
                f"--skip-rows."
            )
    return body
