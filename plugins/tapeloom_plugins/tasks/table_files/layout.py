"""Finding the table in a file: its header, and the titles and notes around it."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import (
    Row,
    counted,
    fold,
    shown,
)
from tapeloom_plugins.tasks.table_files.headers import full_names, without_repeats
from tapeloom_plugins.tasks.table_files.number_spellings import parse_number
from tapeloom_plugins.tasks.table_files.options import ReadingOptions
from tapeloom_plugins.tasks.table_files.profile import (
    MARGIN,
    Profile,
    extends_header,
    is_comment,
    is_header,
    is_remark,
)
from tapeloom_plugins.tasks.table_files.wide import time_headings

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totaal|totale):?", re.I)
_MEAN = re.compile(r"(average|mean):?", re.I)


class _Merit(NamedTuple):
    """How much a row looks like the header. The fields are compared in this order."""

    known_names: int
    distinct_cells: int
    after_gap: bool
    earliness: int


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
    profile = Profile(rows[top:], options.missing)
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
        while depth < min(len(body) - 1, MARGIN) and extends_header(body[depth], profile):
            depth += 1
        below, body = body[:depth], body[depth:]
        left_out(below, "a second header row (--skip-rows says which to use)")
        body, repeats = without_repeats(body, rows[: start + 1], below, profile)
        left_out(repeats, f"{counted(len(repeats), 'repeat')} of the header or the rows beside it")
        if join_headers:
            header = full_names(rows[max(start - 1, 0) : start], header, below)
    if comments := [row for row in body if is_comment(row, profile)]:
        left_out(comments, counted(len(comments), "comment"))
        body = [row for row in body if not is_comment(row, profile)]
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
    profile: Profile,
    options: ReadingOptions,
    known: Sequence[str],
    named: Sequence[str],
) -> tuple[int, bool | None]:
    """Return the index of the table's first row, and whether it is a header if that is plain."""
    top = rows[: 1 if options.skip_rows is not None else MARGIN]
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
        if headers := [index for index, row in enumerate(above) if is_header(row, profile)]:
            return max(headers, key=merit), True
    titles = itertools.takewhile(lambda row: is_remark(row, profile), above[: len(top) - 1])
    start = len(list(titles))
    if options.header is not None:
        return start, options.header
    if known and not names and (len(rows) == 1 or not profile.typed):  # As in training.
        return start, False
    return start, None


def _find_times(rows: list[Row]) -> int | None:
    """Return the index of a wide table's header: the first long row with times in it."""
    top = [list(filter(None, row.cells)) for row in rows[:MARGIN]]
    longest = max(map(len, top))
    fit = (2 * len(cells) > longest and len(time_headings(cells)) > 1 for cells in top)
    return next(itertools.compress(itertools.count(), fit), None)


def _guess_header(row: Row, profile: Profile, origin: str) -> bool:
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


def _is_total(row: Row, above: list[Row], profile: Profile) -> bool:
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


def _find_end(body: list[Row], profile: Profile) -> int:
    """Return the number of rows that come before any totals and notes."""
    end = len(body)
    for index in range(len(body) - 1, max(0, len(body) - MARGIN), -1):
        row = body[index]
        if index == end - 1 and (_is_total(row, body[:index], profile) or is_remark(row, profile)):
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
