"""Week numbers: 202251, 2022-W51, or a year and a week in two columns."""

import re

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import Table

# Week 1 starts on the first such weekday, from this many days after 1 January on.
SYSTEMS = {
    "ISO weeks": ("Mon", -3),
    "MMWR weeks": ("Sun", -3),
    "weeks from the first Monday": ("Mon", 0),
    "weeks from the first Sunday": ("Sun", 0),
    "weeks from the Sunday up to 1 January": ("Sun", -6),
    "weeks from 1 January": ("Mon Tue Wed Thu Fri Sat Sun", 0),
}
NAME = re.compile(r"(?i)week|woche|semaine|semana|settimana|^(wk|[ck]w|woy)[ _]?(n[or]|num)?$")
_YEAR, _WEEK = r"(?P<year>[12]\d{3})", r"(?:(?:week|wk|[ck]?w)[-_. ]?)?(?P<week>\d\d?)"
_BETWEEN = r"(?:[-/_, ]{0,3}| of |\.(?=\d\d))"  # 2024.1 may be week 10 without its last 0.
_SPELLINGS = [
    re.compile(spelling, re.IGNORECASE)
    for spelling in (rf"{_YEAR}{_BETWEEN}{_WEEK}(?:(?<=w\d\d)-1)?", _WEEK + _BETWEEN + _YEAR)
]


def years_and_weeks(table: Table, name: str) -> tl.Array | None:
    """Return (2, rows), with NaN for none, if every cell of a column can be a year and a week."""
    column = table.columns[name]
    if isinstance(column, np.ndarray) and (column.dtype.kind == "M" or (column < 1e5).any()):
        return None  # Without spelling out every cell.
    found = {None: (np.nan, np.nan)}
    for text in dict.fromkeys(texts := table.texts(name)):
        if text is not None:
            bare = text.removesuffix(".0")
            match = next(filter(None, (each.fullmatch(bare) for each in _SPELLINGS)), None)
            if not match or int(match["week"]) > 53 or (bare.isdigit() and len(bare) != 6):
                return None
            found[text] = (int(match["year"]), int(match["week"]))
    return np.array([found[text] for text in texts]).T if len(found) > 1 else None


def counted_years(years: tl.Array, weeks: tl.Array) -> tl.Array:
    """Return the year that each week is counted in, where the rows may give their date's year.

    Beside ISO weeks, 30 December 2019 is then week 1 of 2019, and 3 January 2021 is week 53 of
    2021. Such a week is far from the rows around it, and would be next to them a year away.
    """
    is_new = np.diff(100 * years + weeks, prepend=np.nan) != 0
    year, week = years[is_new], weeks[is_new]
    if (np.abs(np.diff(week)) == 1).sum() <= len(week) / 2:  # Rows in no order tell nothing.
        return years
    place, shift = 52.0 * year + week, 1 * (week == 1) - (week >= 52)
    padded = np.pad(place, 2, constant_values=np.nan)
    around = np.stack([padded[at : at + len(place)] for at in (0, 1, 3, 4)])
    fits, would_fit = ((np.abs(around - at) <= 3).any(0) for at in (place, place + 52 * shift))
    return np.asarray((year + shift * (would_fit & ~fits))[is_new.cumsum() - 1])


def first_days(years: tl.Array, weeks: tl.Array, system: str) -> tl.Array:
    """Return the day on which each week starts."""
    weekmask, day = SYSTEMS[system]
    anchors = (years - 1970).astype("M8[Y]") + np.timedelta64(day, "D")
    days = np.busday_offset(anchors, 0, "forward", weekmask) + (7 * (weeks - 1)).astype("m8[D]")
    return np.asarray(days, "M8[us]")


def find_system(years: tl.Array, weeks: tl.Array, name: str) -> str:
    """Return the numbering under which the fewest weeks are skipped or shared.

    The years that have a week 53 tell the systems apart. Where none does, the column's name may.
    """
    years = counted_years(years, weeks)
    years, weeks = np.unique(np.stack([years, weeks])[:, ~np.isnan(years + weeks)], axis=1)

    def faults(system: str) -> tuple[int, bool]:
        spans = np.diff(first_days(years, weeks, system)) / np.timedelta64(7, "D")
        hinted = system == "MMWR weeks" and re.search("epi|mmwr", name, re.IGNORECASE)
        return int(np.abs(np.rint(spans) - 1).sum()), not hinted

    return min(SYSTEMS, key=faults)
