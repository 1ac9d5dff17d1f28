"""Dates that follow the calendar and not a fixed distance, such as business months or 4-4-5.

A calendar is a few rules, each of which gives one date in every period. It is learned by a greedy
set cover: rules are taken from a family while they explain more dates than they invent.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Literal

import attrs
import numpy as np

import tapeloom as tl

FIRST_DAY, LAST_DAY = np.datetime64("1600-01-01"), np.datetime64("2400-01-01")
EVERY_DAY, WEEKDAYS = "1111111", "1111100"
_ONE_WEEKDAY = ["0" * day + "1" + "0" * (6 - day) for day in range(7)]
_MONTH_END = 30
_LATEST = 240  # Dates to learn from.


@attrs.frozen
class DateRule:
    """One date in every few months or weeks: `np.busday_offset(anchor, offset, roll, weekmask)`.

    Attributes:
        unit: Months or weeks.
        every: How many of them make a period.
        phase: Which of a period's units holds the anchor, counted from 1970.
        day: The anchor's days from that unit's start, but never beyond its end.
    """

    unit: Literal["M", "W"]
    every: int
    phase: int
    day: int
    weekmask: str = EVERY_DAY
    roll: Literal["forward", "backward"] = "forward"
    offset: int = 0

    def dates(self, first: np.datetime64, last: np.datetime64) -> tl.Array:
        """Return the rule's dates from `first` to `last`."""
        unit = f"M8[{self.unit}]"
        low, high = np.array([first, last]).astype(unit).astype("int64")
        units = (np.arange(low // self.every - 1, high // self.every + 2)) * self.every + self.phase
        starts, ends = (each.astype(unit).astype("M8[D]") for each in (units, units + 1))
        anchors = np.minimum(starts + np.timedelta64(self.day, "D"), ends - np.timedelta64(1, "D"))
        dates: tl.Array = np.busday_offset(anchors, self.offset, self.roll, self.weekmask)
        return dates[(first <= dates) & (dates <= last)]


Calendar = tuple[DateRule, ...]


@functools.lru_cache(32)
def dates_of(calendar: Calendar) -> tl.Array:
    """Return all of a calendar's dates, in order."""
    return np.unique(np.concatenate([rule.dates(FIRST_DAY, LAST_DAY) for rule in calendar]))


def dates_a_year(calendar: Calendar) -> float:
    """Return how many dates an average year has."""
    return round(len(dates_of(calendar)) / 800, 1)


def share_on(calendar: Calendar, days: tl.Array) -> float:
    """Return the share of the days that are dates of the calendar."""
    dates = dates_of(calendar)
    return float((dates.take(np.searchsorted(dates, days), mode="clip") == days).mean())


def learn_calendar(days: tl.Array) -> Calendar:
    """Return the simplest calendar that best explains these distinct, sorted days, or none."""
    days = days[-_LATEST:]
    best: tuple[float, Calendar] = (0, ())
    for family in _families(days):
        best = max(best, _cover(days, family), key=lambda found: found[0])
        if best[0] + len(best[1]) == len(days):
            break
    return best[1]


def _cover(days: tl.Array, family: list[DateRule]) -> tuple[float, Calendar]:
    """Return a score and its rules. A date counts 1, a rule -1, and a date without a row -½."""
    given = set(days.astype("int64").tolist())
    dates = {rule: set(rule.dates(days[0], days[-1]).astype("int64").tolist()) for rule in family}
    left, score, chosen = set(given), 0.0, list[DateRule]()
    while gains := {
        rule: gain
        for rule, own in dates.items()
        # A date that is already explained is held against a rule, which would only add near misses.
        if (gain := len(own & left) - len(own - left) / 2 - 1) > 0
    }:
        chosen.append(rule := max(gains, key=gains.__getitem__))
        # A row a few days from a date that has none was moved there, and needs no rule of its own.
        moved = {day + shift for day in dates[rule] - given for shift in range(-3, 4)}
        left, score = left - dates[rule] - moved, score + gains[rule]
    # Holidays may move a quarter of the dates, but there must be a step for nearly every row.
    steps = set[int]().union(*(dates[rule] for rule in chosen))
    fits = len(steps & given) >= 0.75 * len(days) and len(steps) >= 0.95 * len(days)
    return (score, tuple(chosen)) if fits else (0, ())


def _families(days: tl.Array) -> Iterator[list[DateRule]]:
    """Yield the sets of rules to choose from, with the commoner conventions first."""
    span = float(np.median(np.diff(days).astype("int64")))
    yield _monthly(months := max(1, round(span / 30.44)))
    for weeks in (max(1, round(span / 7)), 13):
        seen = np.unique(days.astype("int64") % (7 * weeks)).tolist()
        yield [DateRule("W", weeks, *divmod(place, 7)) for place in seen]
    # The days since New Year, or the weeks since the end of a year of 52 or 53 weeks.
    weekmask = max(_ONE_WEEKDAY, key=lambda mask: np.is_busday(days, mask).sum())
    fiscal = itertools.product((-7, -4, -6, -3, 0, -1, -2, -5), range(12))
    anchors = [DateRule("M", 12, month, day, weekmask) for day, month in fiscal]
    for anchor in [DateRule("M", 12, 0, 0), *anchors * bool(np.is_busday(days, weekmask).all())]:
        starts = anchor.dates(days[0] - np.timedelta64(371, "D"), days[-1])
        latest = starts[np.searchsorted(starts, days, "right") - 1]
        offsets = np.unique(np.busday_count(latest, days, anchor.weekmask)).tolist()
        yield [attrs.evolve(anchor, offset=offset) for offset in offsets]
    if months < 12:  # Each month its own rule, as for terms, seasons or New Year's Day.
        yield _monthly(12)
    # Such as the first Tuesday after the first Monday.
    places = itertools.product(range(months), range(-7, 25))
    yield [DateRule("M", months, phase, day, weekmask) for phase, day in places]


def _monthly(every: int) -> list[DateRule]:
    """Return the days of a month: plain or moved off weekends, business days and nth weekdays."""
    days, first = (_MONTH_END, *range(_MONTH_END)), DateRule("M", every, 0, 0)
    last = attrs.evolve(first, day=_MONTH_END, roll="backward")
    rules = [attrs.evolve(first, day=day) for day in days]
    for end, direction in ((first, 1), (last, -1)):
        rules += [attrs.evolve(end, weekmask=WEEKDAYS, day=day) for day in days[::-direction]]
        rules += [attrs.evolve(end, weekmask=WEEKDAYS, offset=direction * n) for n in range(1, 10)]
        rules += [attrs.evolve(end, offset=direction * n) for n in range(1, 4)]
    for mask in _ONE_WEEKDAY:
        rules += [attrs.evolve(first, weekmask=mask, day=day) for day in (0, 7, 14, 21)]
        rules.append(attrs.evolve(last, weekmask=mask))
    return [attrs.evolve(rule, phase=phase) for rule in rules for phase in range(every)]
