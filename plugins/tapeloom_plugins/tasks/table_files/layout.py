"""Finding the table in a file: its header, and the titles and notes around it."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import (
    Row,
    counted,
    digest,
    fold,
    shown,
)
from tapeloom_plugins.tasks.table_files.dialect import Dialect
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


class FoundTable(NamedTuple):
    """A table's header, if it has one, its data rows, and the digests of its footer's labels."""

    header: Sequence[str] | None
    body: list[Row]
    footer: list[int]


def find_table(
    rows: list[Row],
    options: ReadingOptions,
    like: Dialect,
    named: Sequence[str],
    labels: Iterable[str],
    origin: str,
    notes: list[str],
) -> FoundTable:
    """Find the table among the rows. Every other row is mentioned in `notes`.

    `like`, `named` and `labels` are those of `read_table`.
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
    profile = Profile(rows[top:], options.missing, labels, like)
    start, has_header = (
        _find_start(rows, profile, options, like.get("names", ()), named)
        if top is None
        else (top, True)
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
        if like.get("joins_headers", True):
            header = full_names(rows[max(start - 1, 0) : start], header, below)
    if comments := [row for row in body if is_comment(row, profile)]:
        left_out(comments, counted(len(comments), "comment"))
        body = [row for row in body if not is_comment(row, profile)]
    count = options.skip_footer
    end = (
        _find_end(body, profile, like.get("footer")) if count is None else max(len(body) - count, 0)
    )
    footer = [digest(_label(row)) for row in body[end:] if not profile.is_value(_label(row))]
    left_out(body[end:], "totals or notes below the table (--skip-footer says how many)")
    if not (body := body[:end]):
        raise tl.UsageError(
            f"{origin} has column names but no rows. If line {rows[start].line} is data, "
            f"pass --no-header."
        )
    return FoundTable(header, _squared(body, header, profile.width, origin), footer)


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
        if known and not options.header and profile.is_example(rows[0]):
            return 0, False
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


def _label(row: Row) -> str:
    return next(filter(None, row.cells))


def _is_total(row: Row, above: list[Row], profile: Profile, trained: list[int] | None) -> bool:
    """Say whether a last row sums up. `trained` is the training file's footer, for a later file."""
    label = _label(row)
    position, is_sum = row.cells.index(label), bool(_TOTAL.fullmatch(label))
    is_usual = digest(label) in (trained or ())
    if not (is_usual or is_sum or _MEAN.fullmatch(label)) or profile.is_example(row):
        return False
    if any(other.cells[position : position + 1] == (label,) for other in above):
        return False
    has_gaps = sum(map(bool, row.cells)) < profile.width
    if is_usual or position in profile.typed or (is_sum and (trained is None or has_gaps)):
        return True
    # "Average" may be a category, as "Good" is, so a figure has to bear it out.
    for at, mark in itertools.product(profile.typed, ".,"):
        *values, last = (parse_number("".join(r.cells[at : at + 1]), mark) for r in (*above, row))
        numbers = [value for value in values if value is not None]
        figure = sum(numbers) / (1 if is_sum else max(len(numbers), 1))
        if last and len(set(numbers)) > (1 if is_sum else 2) and abs(figure / last - 1) < 1e-3:
            return True
    return False


def _find_end(body: list[Row], profile: Profile, trained: list[int] | None) -> int:
    """Return the number of rows that come before any totals and notes."""
    end = len(body)
    for index in range(len(body) - 1, max(0, len(body) - MARGIN), -1):
        row = body[index]
        if index == end - 1 and (
            _is_total(row, body[:index], profile, trained) or is_remark(row, profile)
        ):
            end = index
        elif profile.is_data(row) and len(row.cells) >= profile.width:
            break
        elif row.line > body[index - 1].line + 1 and all(
            len(below.cells) < profile.width
            or (
                0 in profile.typed
                and not profile.is_value(below.cells[0])
                and below.cells[0] not in profile.absent
            )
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
