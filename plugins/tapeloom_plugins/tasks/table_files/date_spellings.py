"""Dates and times as people write them."""

import datetime
import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Not `calendar.month_name`, which follows the locale.
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES, 1)
    for spelling in (name, name[:3], name[:4])
}
_YEAR, _ANY_YEAR = r"(?P<year>\d{4})", r"(?P<year>\d{4}|\d\d)"
_MONTH, _NAME = r"(?P<month>\d\d?)", rf"(?P<month>{'|'.join(_MONTHS)})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?:(?:t|,? +| at )(?P<hour>\d\d?)(?=:| ?[ap]m)(?::(?P<minute>\d\d))?"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?"
)
_COMPACT = re.compile(
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)[t :_-](?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?"
    r"(?P<half>)(?P<zone>z|[+-]\d{4})?",
    re.ASCII,
)
_UNTIL = re.compile(r" ?[–—~] ?| - | to |(?<=:\d\d)-(?=\d+[-/.])|(?<=[\dz])/(?=\d{4}-)")
_END = re.compile(r"\d\d?:\d\d(:\d\d)?( ?[ap]m)?")
_ZONE_NAME = re.compile(r" \([a-z]{3,4}\)|\[[a-z_/]+\]$| ?(gmt|utc)(?=[+-]\d\d)")
# Only abbreviations that stand for one offset the world over.
_OFFSETS = {
    "wet": "+00",
    "west": "+01",
    "cet": "+01",
    "cest": "+02",
    "eet": "+02",
    "eest": "+03",
    "est": "-05",
    "edt": "-04",
    "mst": "-07",
    "mdt": "-06",
    "pst": "-08",
    "pdt": "-07",
    "jst": "+09",
    "aest": "+10",
    "aedt": "+11",
    "nzst": "+12",
    "nzdt": "+13",
}
_SPELLINGS = [
    re.compile(_WEEKDAY + date + _TIME, re.ASCII)
    for date in (
        rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
        rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<next>\d\d?)(?P=mark) ?{_ANY_YEAR}",
        rf"{_YEAR}[-/m]{_MONTH}",
        rf"{_MONTH}[-/]{_YEAR}",
        rf"{_DAY}[-/ ]?{_NAME},?[-/ ]?{_ANY_YEAR}",
        rf"{_NAME}[-/ ]{_DAY},?[-/ ]{_ANY_YEAR}",
        rf"{_NAME},?[-/ ]{_ANY_YEAR}",
        rf"{_YEAR}[-/ ]{_NAME}(?:[-/ ]{_DAY})?",
        rf"{_YEAR}[- ]?q(?P<quarter>[1-4])",
        rf"q(?P<quarter>[1-4])[-/ ]{_YEAR}",
        rf"{_YEAR}年{_MONTH}月(?:{_DAY}日)?",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)(?=[t ])",
    )
]

Parts = dict[str, str | None]


def date_parts(cell: str) -> Parts | None:
    """Return the named parts of a date or of an interval's start, or None if it is neither."""
    cell = unicodedata.normalize("NFKC", cell).lower()
    if parts := _moment(cell):
        return parts
    start, *ends = _UNTIL.split(_ZONE_NAME.sub("", cell), maxsplit=1)
    if ends and not (_END.fullmatch(ends[0]) or _moment(_with_offset(ends[0]))):
        return None
    return None if (start := _with_offset(start)) == cell else _moment(start)


def _with_offset(text: str) -> str:
    time, _, zone = text.rpartition(" ")
    return time + _OFFSETS[zone] if zone in _OFFSETS and ":" in time else text


def _moment(text: str) -> Parts | None:
    for spelling in (*_SPELLINGS, _COMPACT):
        if match := spelling.fullmatch(text):
            return match.groupdict()
    return None


def offset_minutes(parts: Parts) -> int:
    """Return how far a time is ahead of UTC, or 0 if it does not say."""
    if (zone := parts["zone"]) and zone[0] in "+-":
        return int(zone[0] + "1") * (60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0))
    return 0


def offsets_are_ends(column: Collection[Parts]) -> bool:
    """Say whether times such as 13:00-14:00 are intervals: their "offset" moves with the hour."""
    lengths = {
        (-offset_minutes(parts) - 60 * int(parts["hour"] or 0) - int(parts["minute"] or 0)) % 1440
        for parts in column
    }
    return len(lengths) == 1 and len({parts["zone"] for parts in column}) > 2


def evident_order(parts: Parts) -> bool | None:
    """Return True for 31/01/2024, False for 01/31/2024 and None where the date doesn't tell."""
    first, second = int(parts.get("first") or 0), int(parts.get("next") or 0)
    return None if (first > 12) == (second > 12) else first > 12


def to_datetime(parts: Parts, day_first: bool) -> datetime.datetime | None:
    """Return the moment, in UTC if it has an offset, or None if there is no such moment."""
    day, month = parts.get("day") or "1", parts.get("month") or "1"
    if (first := parts.get("first")) and (second := parts["next"]):
        day, month = (first, second) if day_first else (second, first)
    if quarter := parts.get("quarter"):
        month = str(3 * int(quarter) - 2)
    year = int(written := parts["year"] or "")
    if len(written) == 2:
        year += 2000 if year < 69 else 1900  # The POSIX rule.
    hour, minute = int(parts["hour"] or 0), int(parts["minute"] or 0)
    seconds = float((parts["second"] or "0").replace(",", "."))
    if hour > (12 if parts["half"] else 24) or minute > 59 or seconds >= 61:
        return None
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    minute -= offset_minutes(parts)
    try:
        midnight = datetime.datetime(year, _MONTHS.get(month) or int(month), int(day))
        return midnight + datetime.timedelta(hours=hour, minutes=minute, seconds=seconds)
    except (ValueError, OverflowError):
        return None


class _Count(NamedTuple):
    name: str
    low: float
    high: float
    origin: str
    per_tick: float
    tick: str


# A fraction of a day is good to about a second, and a float of Unix seconds to a millisecond.
_COUNTS = (
    _Count("spreadsheet serial dates", 1e4, 8e4, "1899-12-30", 1 / 86_400, "s"),
    _Count("Unix seconds", 1e8, 5e9, "1970-01-01", 1e-3, "ms"),
    _Count("Unix milliseconds", 1e11, 5e12, "1970-01-01", 1, "ms"),
    _Count("Unix microseconds", 1e14, 5e15, "1970-01-01", 1, "us"),
    _Count("Unix nanoseconds", 1e17, 5e18, "1970-01-01", 1e3, "us"),
)
_STAMP = "YYYYMMDDhhmmss"


class NumberedDates(NamedTuple):
    """The dates that numbers stand for, and the name of the convention."""

    dates: NDArray[np.datetime64]
    convention: str


def dates_from_counts(values: NDArray[np.float64]) -> NumberedDates | None:
    """Read finite numbers as the time since some origin, if one convention fits them all."""
    low, high = values.min(), values.max()
    for count in _COUNTS:
        if count.low <= low and high < count.high:
            elapsed = (values / count.per_tick).round().astype(f"m8[{count.tick}]")
            return NumberedDates(np.datetime64(count.origin, "us") + elapsed, count.name)
    return None


def dates_from_digits(values: NDArray[np.float64]) -> NumberedDates | None:
    """Read finite numbers such as 2024, 20240131 or 2024013113, if all are real times."""
    digits = len(f"{values.max():.0f}")
    if digits not in range(4, 15, 2) or (values % 1).any() or values.min() < 0:
        return None
    stamps = values.astype("int64") * 10 ** (14 - digits) + {4: 101, 6: 1}.get(digits, 0) * 10**6
    year = stamps // 10**10
    month, day, hour, minute, second = (stamps // 10**power % 100 for power in range(8, -1, -2))
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months + (day - 1).astype("m8[D]")
    earliest = 1500 if digits <= 8 else 1850  # Unix seconds of our time start with 15 to 18.
    real = (earliest <= year) & (year < 2300) & (month >= 1) & (month <= 12)
    real &= (days.astype("M8[M]") == months) & (hour <= 24) & (minute < 60) & (second < 60)
    if not real.all():
        return None
    dates = days + (hour * 3600 + minute * 60 + second).astype("m8[s]")
    return NumberedDates(dates.astype("M8[us]"), "years" if digits == 4 else _STAMP[:digits])
