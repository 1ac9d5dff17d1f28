"""Finding and reading the time of a table, which may be spread over several columns."""

import contextlib
import itertools
import re
from collections.abc import Sequence

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast import weeks
from tapeloom_plugins.tasks.table_files import Table
from tapeloom_plugins.tasks.table_files.date_spellings import dates_from_counts, dates_from_digits

_PARTS = {"year": 9999, "month": 12, "day": 31, "hour": 24, "minute": 59, "second": 60}
_COUNTERS = ("time", "timestamp", "date", "datetime", "year", "month")
_YEAR = re.compile(r"(?i)year[ _]?(n[or]|num|number)?$|^(yr|fy|ja[ah]r|ann[eé]e|a(nn?|ñ)o)$")
_QUARTER = re.compile(r"quart(er|al)$|^(qtr|q)$", re.IGNORECASE)
_UNIX_NAME = re.compile(r"time|date|epoch|unix|(^|[\W_])(ts|dt)($|[\W_])", re.IGNORECASE)
_TIME_OF_DAY = re.compile(  # Perhaps the start of an interval.
    r"([01]?\d|2[0-4])[:.]([0-5]\d)(?:[:.]([0-5]\d(?:\.\d+)?))?(?:\s?([ap])m)?"
    r"(?: ?(?:[-–]|to) ?\d\d?[:.][\d:.]+(?:\s?[ap]m)?)?",
    re.IGNORECASE,
)


def find_time(table: Table, target: str, series: str | None) -> tuple[str, ...]:
    """Return the columns that hold the time, or none."""
    free = [name for name in table.names if name not in (target, series)]

    def named(name: str) -> str | None:
        return column if (column := table.get(name)) not in (target, series) else None

    dated = [n for n in free if table.kind(n) == "date" and not find_numbering(table, [n])]
    hour = next((c for c in map(named, ("time", "hour", "hh")) if c and c not in dated), None)
    if dated := _varying(table, dated, series, hour):
        dates = table.dates(dated[0])
        whole_days = not (dates > dates.astype("datetime64[D]")).any()
        return (dated[0], hour) if whole_days and hour else (dated[0],)
    parts = []
    for part in _PARTS:
        if (column := named(part)) is None or table.kind(column) != "number":
            break
        parts.append(column)
    years = (name for name in free if _YEAR.search(name) and _highest(table, name) > 999)
    periods = (
        name
        for name in free
        if (weeks.NAME.search(name) and 7 < _highest(table, name) <= 53)
        or (len(parts) < 2 and _QUARTER.search(name) and _highest(table, name) == 4)
    )
    if len(parts) < 3 and (pairs := list(itertools.product(years, periods))):
        # The time tells the rows apart, which a quarter beside weeks or `weekly_orders` does not.
        return max(pairs, key=lambda pair: (_distinct(table, *pair, series), -len("".join(pair))))
    if len(parts) > 1:
        return tuple(parts)
    if stamp := next((name for name in free if _is_stamp(table, name)), None):
        daily = np.nanmax(table.numbers(stamp)) < 1e8
        return (stamp, hour) if daily and hour and hour != stamp else (stamp,)
    for name in free:
        if _QUARTER.search(name) and _are_quarters(table, name):
            return (name,)
        found = weeks.years_and_weeks(table, name) if find_numbering(table, [name]) else None
        if found is not None and (np.diff(np.unique(100 * found[0] + found[1])) == 1).mean() > 0.5:
            return (name,)
    for column in filter(None, map(named, _COUNTERS)):
        if table.kind(column) == "number":
            table.check_digits(column)
            # A year beside a quarter, or a month with no year, repeats without being the time.
            _, counts = np.unique(table.numbers(column), return_counts=True)
            if series is not None or (counts > 1).mean() < 0.1:
                return (column,)
    return ()


def _ordinals(table: Table, name: str) -> tl.Array:
    """Read whole numbers that may follow a word, as in W05, Q3 or FY2024. Anything else is -1."""
    texts = table.texts(name)
    matches = {text: re.fullmatch(r"[A-Za-z]* ?(\d{1,4})(\.0)?", text) for text in {*texts} if text}
    numbers = {text: float(match[1]) if match else -1 for text, match in matches.items()}
    return np.array([numbers.get(text, np.nan) for text in texts])


def _highest(table: Table, name: str) -> float:
    """Return the highest of a column's ordinals, or -1 if it holds anything else."""
    values = _ordinals(table, name)
    return -1 if (values < 0).any() else float(np.nanmax(values, initial=-1))


def _distinct(table: Table, *names: str | None) -> int:
    """Count the rows that differ in these columns."""
    return len(set(zip(*(table.texts(n, keeping=["NA"]) for n in names if n), strict=True)))


def _varying(table: Table, dated: list[str], series: str | None, hour: str | None) -> list[str]:
    """Return the date columns that tell rows apart, unlike an export's date or a query's range."""
    if len(dated) < 2:
        constant = dated and len(table) > 1 and not hour and _distinct(table, dated[0]) == 1
        return [] if constant else dated
    counts = [_distinct(table, name, series, hour) for name in dated]
    return [name for name, count in zip(dated, counts, strict=True) if 2 * count > max(counts)]


def _is_stamp(table: Table, name: str) -> bool:
    """Say whether a column holds numbers such as 2024013113, or by its name Unix time."""
    if table.kind(name) != "number":
        return False
    try:
        values = table.numbers(name)
    except tl.UsageError:
        return False
    values = np.unique(values[~np.isnan(values)])
    if len(values) < 10 or values[0] < 1e7:
        return False
    unix = _UNIX_NAME.search(name) and values[0] > 9e8 and dates_from_counts(values)
    return bool(unix or dates_from_digits(values))


def find_numbering(table: Table, names: Sequence[str]) -> str | None:
    """Return what the time's numbers count: a system of weeks, "quarters" or None.

    It is settled in training, since a later file's 202301 to 202312 could be weeks or months.
    """
    if not 0 < len(names) < 3:
        return None
    name, named = names[-1], weeks.NAME.search(names[-1])
    if len(names) == 1 and _QUARTER.search(name) and _are_quarters(table, name):
        return "quarters"
    if len(names) == 2:
        if _highest(table, names[0]) < 1000:
            return None
        if _QUARTER.search(name):
            return "quarters"
        if named or (12 < _highest(table, name) <= 53 and "month" not in name.lower()):
            return weeks.find_system(_ordinals(table, names[0]), _ordinals(table, name), name)
        return None
    if (found := weeks.years_and_weeks(table, name)) is not None:
        lettered = any("w" in text.lower() for text in table.texts(name) if text)
        # A month of 13 among others is a slip, where weeks would go on.
        if lettered or (named and "month" not in name.lower()) or (found[1] > 12).mean() > 0.1:
            return weeks.find_system(found[0], found[1], name)
    return None


def read_time(
    table: Table, names: Sequence[str], numbering: str | None, counts: bool | None
) -> tl.Array | None:
    """Read one column, a date and a time of day, or the year and its smaller parts.

    `counts` says whether training took a column of numbers for a counter and not for dates.
    """
    if not names:
        return None
    first = names[0]
    if numbering in weeks.SYSTEMS:
        if len(names) == 2:
            found: tl.Array | None = np.stack(
                [_part(table, first, "year"), _part(table, names[1], "week")]
            )
        else:
            found = weeks.years_and_weeks(table, first)
        if found is None:
            raise tl.UsageError(
                f"{table.origin}, column {first!r}: expected weeks such as 2024-W05 or 202405 in "
                "every row, as in training."
            )
        table.note(f"Column {names[-1]!r} was read as {numbering}, each dated by its first day.")
        return weeks.first_days(weeks.counted_years(found[0], found[1]), found[1], numbering)
    if numbering == "quarters":
        if len(names) == 2:
            year, quarter = _part(table, first, "year"), _part(table, names[1], "quarter")
        else:
            year, quarter = np.divmod(table.numbers(first), 10)
        return _months(year, 3 * quarter - 2).astype("M8[us]")
    if len(names) == 1:
        table.check_digits(first)
        if table.kind(first) == "number" and (
            not _are_dates(table, first) if counts is None else counts
        ):
            return table.numbers(first)
        return table.dates(first)
    if len(names) == 2 and (table.kind(first) != "number" or _is_day(table, first)):
        return _plus(table.dates(first), _seconds_into_day(table, names[1]))
    if len(names) > len(_PARTS):
        raise tl.UsageError(f"The time has at most the parts {list(_PARTS)}, but got {names}.")
    year, month, *rest = (_part(table, *pair) for pair in zip(names, _PARTS, strict=False))
    day, hour, minute, second = rest + [np.array(start) for start in (1, 0, 0, 0)[len(rest) :]]
    months = _months(year, month)
    days = _plus(months, (day - np.ones(len(table))) * 86400)
    for index in np.flatnonzero(days.astype("datetime64[M]") > months).tolist():
        raise tl.UsageError(f"{table.where(index, names[2])}: {months[index]} has no such day.")
    return _plus(days, np.asarray(hour * 3600 + minute * 60 + second))


def _is_day(table: Table, name: str) -> bool:
    """Say whether a column of numbers holds days, such as 20240131, rather than years."""
    return bool((table.numbers(name) > _PARTS["year"]).any())


def _are_quarters(table: Table, name: str) -> bool:
    """Say whether a column holds numbers such as 20243."""
    return all(re.fullmatch(r"[12]\d{3}[1-4]", text) for text in {*table.texts(name)} if text)


def _are_dates(table: Table, name: str) -> bool:
    """Say whether numbers are dates, as 202401, 20240131 and Unix time are, or a counter."""
    known = (values := table.numbers(name))[~np.isnan(values)]
    months = (known > 100_000) & (known < 300_000) & np.isin(known % 100, range(1, 13))
    serial = (known > 30_000) & (known < 60_000)  # A spreadsheet's days.
    if months.all() or serial.all() or (known >= 10_000_000).all() or "date" in name.lower():
        with contextlib.suppress(tl.UsageError):
            return bool(table.dates(name).size)
    return False


def _part(table: Table, name: str, part: str) -> tl.Array:
    values = table.numbers(name) if table.kind(name) == "number" else _ordinals(table, name)
    lowest = int(part in ("quarter", "month", "day"))
    highest = (_PARTS | {"quarter": 4, "week": 53})[part]
    wrong = (values < lowest) | (values > highest) | (values % 1 > 0)
    for index in np.flatnonzero(wrong).tolist():
        raise tl.UsageError(
            f"{table.where(index, name)}: expected the {part}, from {lowest} to {highest}, "
            f"but got {table.texts(name)[index]:.40}. Name the time's columns from the year down "
            "with --time."
        )
    return values


def _seconds_into_day(table: Table, name: str) -> tl.Array:
    if table.kind(name) == "number":
        return _part(table, name, "hour") * 3600
    seconds = np.full(len(table), np.nan)
    for index, text in enumerate(table.texts(name)):
        if text is not None:
            if (found := _TIME_OF_DAY.fullmatch(text)) is None:
                raise tl.UsageError(
                    f"{table.where(index, name)}: expected a time of day such as 17:30, but got "
                    f"{text!r:.40}. Correct it, or name the date's column alone with --time."
                )
            hour = int(found[1]) % 12 + 12 * (found[4] in "pP") if found[4] else int(found[1])
            seconds[index] = hour * 3600 + int(found[2]) * 60 + float(found[3] or 0)
    return seconds


def _months(year: tl.Array, month: tl.Array) -> tl.Array:
    months: tl.Array = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    return months


def _plus(times: tl.Array, seconds: tl.Array) -> tl.Array:
    later: tl.Array = times + np.rint(seconds * 1e6).astype("timedelta64[us]")
    return later
