"""Dates and times as people write them."""

import datetime
import re
import unicodedata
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
    """Return the named parts of a date, or None if the cell is not spelled like one."""
    cell = unicodedata.normalize("NFKC", cell).lower()
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(cell):
            return match.groupdict()
    return None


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
    if (zone := parts["zone"]) and zone[0] in "+-":
        minute -= int(zone[0] + "1") * (60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0))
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
    milliseconds: int


_COUNTS = (
    _Count("spreadsheet serial dates", 1e4, 8e4, "1899-12-30", 86_400_000),
    _Count("Unix seconds", 1e8, 5e9, "1970-01-01", 1000),
    _Count("Unix milliseconds", 1e11, 5e12, "1970-01-01", 1),
)
_DIGITS = {4: "years", 6: "YYYYMM", 8: "YYYYMMDD"}


def dates_from_numbers(values: NDArray[np.float64]) -> tuple[NDArray[np.datetime64], str] | None:
    """Return the dates that finite numbers stand for and the convention, if one fits them all."""
    low, high = values.min(), values.max()
    for count in _COUNTS:
        if count.low <= low and high < count.high:
            elapsed = values * count.milliseconds
            if count.milliseconds > 1000:  # A fraction of a day is good to about a second.
                elapsed = elapsed.round(-3)
            return np.datetime64(count.origin, "us") + elapsed.round().astype("m8[ms]"), count.name
    digits = len(f"{high:.0f}")
    if digits not in _DIGITS or (values % 1).any():
        return None
    if not 1500 <= low / 10 ** (digits - 4) <= high / 10 ** (digits - 4) < 2300:
        return None
    padded = (f"{value:.0f}" + "0101"[digits - 4 :] for value in values)
    try:
        dates = np.array([f"{text[:4]}-{text[4:6]}-{text[6:]}" for text in padded], "M8[us]")
    except ValueError:
        return None
    return dates, _DIGITS[digits]
