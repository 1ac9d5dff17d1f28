"""Finding and reading the time of a table, which may be spread over several columns."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import Table
from tapeloom_plugins.tasks.table_files.date_spellings import dates_from_counts, dates_from_digits

_PARTS = {"year": 9999, "month": 12, "day": 31, "hour": 24, "minute": 59, "second": 60}
_COUNTERS = ("time", "timestamp", "date", "datetime", "year", "month")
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

    dated = [name for name in free if table.kind(name) == "date"]
    hour = next((c for c in map(named, ("time", "hour", "hh")) if c and c not in dated), None)
    if dated := dated[:1] if table.first_rules else _varying(table, dated, series, hour):
        dates = table.dates(dated[0])
        whole_days = not (dates > dates.astype("datetime64[D]")).any()
        return (dated[0], hour) if whole_days and hour else (dated[0],)
    parts = []
    for part in _PARTS:
        if (column := named(part)) is None or table.kind(column) != "number":
            break
        parts.append(column)
    if len(parts) > 1:
        return tuple(parts)
    if not table.first_rules and (stamp := next((n for n in free if _is_stamp(table, n)), None)):
        daily = np.nanmax(table.numbers(stamp)) < 1e8
        return (stamp, hour) if daily and hour and hour != stamp else (stamp,)
    for column in filter(None, map(named, _COUNTERS)):
        if table.kind(column) == "number":
            table.check_digits(column)
            # A year beside a quarter, or a month with no year, repeats without being the time.
            _, counts = np.unique(table.numbers(column), return_counts=True)
            if series is not None or (counts > 1).mean() < 0.1:
                return (column,)
    return ()


def _varying(table: Table, dated: list[str], series: str | None, hour: str | None) -> list[str]:
    """Return the date columns that tell rows apart, unlike an export's date or a query's range."""

    def distinct(*names: str | None) -> int:
        columns = [table.texts(name, keeping=["NA"]) for name in names if name]
        return len(set(zip(*columns, strict=True)))

    if len(dated) < 2:
        constant = dated and len(table) > 1 and not hour and distinct(dated[0]) == 1
        return [] if constant else dated
    counts = [distinct(name, series, hour) for name in dated]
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


def read_time(table: Table, names: Sequence[str]) -> tl.Array | None:
    """Read one column, a date and a time of day, or year, month, day, hour, minute, second."""
    if not names:
        return None
    first = names[0]
    if len(names) == 1:
        return _from_numbers(table, first) if table.kind(first) == "number" else table.dates(first)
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


def _from_numbers(table: Table, name: str) -> tl.Array:
    """Keep counters as numbers, but read 202401, 20240131 and Unix time as dates."""
    values = table.numbers(name)
    known = values[~np.isnan(values)]
    if ((known > 100_000) & (known < 300_000) & np.isin(known % 100, range(1, 13))).all():
        return _months(values // 100, values % 100).astype("datetime64[us]")
    # A late cut of a counter may look like a spreadsheet's days, so training decides.
    serial = ((known > 30_000) & (known < 60_000)).all() and not table.first_rules
    table.learn("serial", name, serial := table.habit("serial", name, bool(serial)))
    if (known >= 10_000_000).all() or "date" in name.lower() or serial:
        table.check_digits(name)
        with contextlib.suppress(tl.UsageError):
            return table.dates(name)
    return values


def _part(table: Table, name: str, part: str) -> tl.Array:
    values, lowest = table.numbers(name), int(part in ("month", "day"))
    wrong = (values < lowest) | (values > _PARTS[part]) | (values % 1 > 0)
    for index in np.flatnonzero(wrong).tolist():
        raise tl.UsageError(
            f"{table.where(index, name)}: expected the {part}, from {lowest} to {_PARTS[part]}, "
            f"but got {values[index]:g}. Name the time's columns from the year down with --time."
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
