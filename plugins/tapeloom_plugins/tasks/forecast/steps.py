"""Finding the clock that a set of series follows."""

from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast import calendars, zones
from tapeloom_plugins.tasks.forecast.clock import CYCLES, DAY, WEEK, Clock, seconds_into_week
from tapeloom_plugins.tasks.forecast.series import Series, on_local_calendar

_ROUND_STEPS = np.concatenate(
    [
        np.outer([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1], [1, 2, 5]).ravel(),
        np.outer([1, 60], [1, 2, 5, 10, 15, 30]).ravel(),
        np.multiply(3600, [1, 2, 3, 4, 6, 12, 24]),
    ]
)
_FEWEST_SPANS = 20  # Fewer than this show no pattern.
_MOST_CALENDARS, _VOTING_SERIES = 12, 100
_RARE = 0.15  # A time that has rows less often than this share of the usual ones is closed.


def find_clock(many: Sequence[Series], absent: Literal["gap", "zero"] | None = None) -> Clock:
    """Return the series' usual step, and what else their times show."""
    clock = Clock.infer([series.times for series in many])
    if clock.unit == "row":
        return clock
    many = [series for series in many if _distinct(series).size] or many
    if clock.unit != "number":
        clock = _with_zones(_for_dates(clock, many, absent), many)
    zero = absent == "zero" if absent else not clock.gathering and _omit_zeros(clock, many)
    return attrs.evolve(clock, absent_is_zero=zero)


def _for_dates(clock: Clock, many: Sequence[Series], absent: str | None) -> Clock:
    local = [on_local_calendar(series) for series in many]
    if clock.counts_days and any(series.zone for series in many):
        clock, many = Clock.infer([series.times for series in local]), local
    if (clock := _with_calendars(clock, many)).unit == "month" or clock.calendars:
        return clock
    spans = np.concatenate([np.diff(_distinct(series)) for series in many]) / np.timedelta64(1, "s")
    if len(spans) < _FEWEST_SPANS:
        return clock
    if clock.unit == "weekday":
        return _for_two_paces(spans, many) or clock
    if abs(_round_step(clock.size) / clock.size - 1) < 0.01:  # The rest is jitter.
        clock = attrs.evolve(clock, size=_round_step(clock.size))
    every = np.concatenate([_distinct(series) for series in local])
    if clock.size >= 600:
        every = (every + np.timedelta64(30, "s")).astype("M8[m]")
    every = np.unique(every)
    step = (
        min(clock.size, DAY) if clock.size < WEEK else clock.size
    )  # As for Mondays and Thursdays.
    if openings := _openings(every, step):
        return attrs.evolve(clock, size=step, openings=openings)
    if absent == "zero" or (absent is None and _omit_zeros(clock, many)):
        return clock
    return _for_two_paces(spans, many) or _for_a_log(spans, clock, many) or clock


def _with_calendars(clock: Clock, many: Sequence[Series]) -> Clock:
    """Add the calendars that explain the series' dates better than a fixed distance does."""
    if not clock.counts_days:
        return clock
    found, tries = list[calendars.Calendar](), 0
    for times in sorted(map(_distinct, many), key=len, reverse=True):
        days, steps = np.unique(times.astype("M8[D]")), clock.steps_between(times)
        if len(days) < 4 or not calendars.FIRST_DAY < days[0] < days[-1] < calendars.LAST_DAY:
            continue
        if not 5 <= np.diff(days).astype("int64").mean() < 800:
            continue
        explained = [calendars.share_on(calendar, days) for calendar in found]
        explained.append(0 if clock.unit == "month" else float((steps % 1 == 0).mean()))
        if max(explained) < 1 and tries < _MOST_CALENDARS:
            calendar, tries = calendars.learn_calendar(days), tries + 1
            if calendar and calendars.share_on(calendar, days) > max(explained):
                found.append(calendar)
    if not found:
        return clock
    count = calendars.dates_a_year(found[0])
    if clock.unit != "month" or abs(count * clock.size - 12) > 0.5:
        clock = Clock("second", CYCLES["year"] / count)
    alike = [each for each in found if abs(calendars.dates_a_year(each) / count - 1) < 0.02]
    return attrs.evolve(clock, calendars=tuple(alike))


def _with_zones(clock: Clock, many: Sequence[Series]) -> Clock:
    """Add the series' zones, and whether the steps or the daily pattern follow their clocks."""
    names, kept, moved = dict[str, str](), 0, 0
    for series in many:
        if series.zone is not None and (times := _distinct(series)).size:
            names[series.name] = zones.name_of(series.zone, times, {*names.values()})
            kept += zones.times_of_day(zones.to_local(times, series.zone))
            moved += zones.times_of_day(times)
    if not names:
        return clock
    # Such as every six hours from midnight, whatever the clocks do.
    local = kept <= moved if clock.is_local else clock.size > 3600 and kept <= 0.75 * moved
    changing = any(name[0] not in "+-" and name != "UTC" for name in names.values())
    pattern = changing and not clock.is_local and clock.size <= 3600 and _follow_clocks(many)
    return attrs.evolve(clock, local=local, zones=names, local_pattern=pattern)


def _follow_clocks(many: Sequence[Series]) -> bool:
    """Say whether the daily pattern moves when the clocks change, unlike that of the sun.

    Each value is compared with those a day and a week earlier, by UTC and by the clocks.
    Unless UTC is clearly closer, the clocks win: most series are made by people.
    """
    misses = np.zeros(2)
    for series in [series for series in many if series.zone][:_VOTING_SERIES]:
        times, values = _in_order(series)
        offsets = zones.to_local(times, series.zone) - times
        for days in (1, 7):
            earlier = times - np.timedelta64(days, "D")
            moves = offsets - offsets[np.searchsorted(times, earlier)]
            across = (earlier >= times[:1]) & moves.astype(bool)
            alike = np.searchsorted(times, [earlier[across], (earlier + moves)[across]])
            changes = values[across] - values[alike]
            trend = changes.sum(axis=1, keepdims=True) / max(1, across.sum())
            misses += np.abs(changes - trend).sum(axis=1)
    return bool(misses[0] >= 0.95 * misses[1])


def _omit_zeros(clock: Clock, many: Sequence[Series]) -> bool:
    """Say whether the rows list only the steps in which something happened, as sales do.

    Many steps are then skipped, and the values come near 0 but are never 0. They are counts, or
    unlike readings of a level they say little about the next one.
    """
    if clock.unit == "second" and clock.size < 3600:
        return False
    if any((series.values == 0).any() for series in many):
        return False
    votes = []
    for series in many[:_VOTING_SERIES]:
        times, values = _in_order(on_local_calendar(series) if clock.is_local else series)
        steps = clock.for_series(times).steps_between(times)
        if len(steps) >= _FEWEST_SPANS and (steps > 1.5).mean() >= 0.1:
            on_step = (np.abs(steps - np.rint(steps)) < 0.05).mean() > 0.95
            amounts = (values < 0).mean() < 0.05 and np.abs(values).min() <= np.median(values) / 3
            counts = values.min() == 1 and not (values % 1).any()
            # Independent values differ from their neighbours by twice their variance.
            independent = 1 < np.square(np.diff(values)).mean() / (values.var() or np.inf) < 3
            # A gauge may miss a tenth of its readings too, so amounts need more skips than counts.
            sales = independent and (counts or (amounts and (steps > 1.5).mean() >= 0.25))
            votes.append(on_step and (sales or (counts and clock.counts_days)))
    return 2 * sum(votes) > len(votes)


def _in_order(series: Series) -> tuple[tl.Array, tl.Array]:
    """Return the distinct times that have a value, and their values."""
    assert series.times is not None
    known = np.isfinite(series.times) & np.isfinite(series.values)
    times, firsts = np.unique(series.times[known], return_index=True)
    return times, series.values[known][firsts]


def _distinct(series: Series) -> tl.Array:
    assert series.times is not None
    return np.unique(series.times[np.isfinite(series.times)])


def _round_step(seconds: float) -> float:
    return float(_ROUND_STEPS[np.abs(np.log(_ROUND_STEPS / seconds)).argmin()])


def _openings(times: tl.Array, step: float) -> tuple[float, ...]:
    """Return the seconds into the week at which there are rows, if these make a calendar.

    They do if they leave out an hour a day or more, and the times hold most of the rest.
    """
    days = np.arange(times[0].astype("M8[D]"), times[-1].astype("M8[D]") + np.timedelta64(1, "D"))
    weeks = np.bincount((seconds_into_week(days) // DAY).astype(int), minlength=7)
    if step >= WEEK or len(days) < (3 if step < DAY else 21):
        return ()
    weekday, second = np.divmod(seconds_into_week(times), DAY)
    seconds, places = np.unique(second, return_inverse=True)
    if len(seconds) > 2 * max(1, DAY / step):
        return ()
    counts = np.zeros((7, len(seconds)))
    np.add.at(counts, (weekday.astype(int), places), 1)
    shares = counts / weeks.clip(1)[:, None]
    if weeks.min() >= 3:  # Enough to learn each day's own hours.
        is_open = shares > _RARE
    else:
        open_days = shares.any(axis=1) | (weeks < 2)  # One day without rows may be an outage.
        closes = len(seconds) * step <= 0.9 * DAY
        if not shares[5:].any() and (closes or weeks[5:].all()):
            open_days[5:] = False
        is_open = np.outer(open_days, shares.any(axis=0))
    if counts[is_open].sum() < 0.97 * len(times):  # Too many rows would be lost.
        is_open = counts > 0
    closed = 1 - is_open.sum() * step / WEEK
    kept = counts[is_open].sum() / (is_open * weeks[:, None]).sum()
    # Rows that are missing by chance leave some times of the week empty too, but fewer.
    if closed < 0.04 or kept < max(0.75, 1 - 2 * closed):
        return ()
    return tuple((DAY * np.arange(7)[:, None] + seconds)[is_open].tolist())


def _for_two_paces(spans: tl.Array, many: Sequence[Series]) -> Clock | None:
    """Return a clock for rows that keep a long step for a while, and a shorter one otherwise.

    If the long step covers a quarter of the time, the denser rows are averaged to it. Otherwise
    the shorter step is used, and each of the sparser rows lasts until the next.
    """
    monthly = (spans >= 28 * DAY - 3600) & (spans <= 31 * DAY + 3600)
    spans = np.where(monthly, 30 * DAY, spans)
    steady = spans[1:-1][(spans[1:-1] == spans[2:]) & (spans[1:-1] == spans[:-2])]
    sizes, counts = np.unique(steady, return_counts=True)
    # Rows that are missing at random make a few equal spans in a row too, but more lone ones.
    ordered = np.sort(spans)
    totals = np.searchsorted(ordered, sizes, "right") - np.searchsorted(ordered, sizes)
    if not (sizes := sizes[(counts >= _FEWEST_SPANS) & (counts > totals / 3)]).size:
        return None
    longest = float(sizes[-1])
    dense = spans[spans < 0.6 * longest]
    if len(dense) < max(_FEWEST_SPANS, 0.02 * len(spans)):
        return None
    if 3 * longest * (spans == longest).sum() < dense.sum():
        return Clock("second", _round_step(min(dense.mean(), DAY)), gathering="last")
    if longest == 30 * DAY:
        return Clock("month", gathering="mean")
    times = [_distinct(on_local_calendar(one) if longest >= DAY else one) for one in many]
    starts = np.concatenate([t[:-1][np.diff(t) / np.timedelta64(1, "s") == longest] for t in times])
    phase = (starts[:1] - np.datetime64(0, "s")) / np.timedelta64(1, "s") % longest
    return Clock("second", longest, gathering="mean", phase=float(phase.sum()))


def _for_a_log(spans: tl.Array, clock: Clock, many: Sequence[Series]) -> Clock | None:
    """Return a round step for a log, which has a row whenever its value changes.

    Its times keep to no step, or skip too many for gaps, or often skip one while no value follows
    itself. Rows that are whole days apart are never a log: a day left out is a gap or a 0.
    """
    if clock.size >= DAY / 2 and (spans % 3600 == 0).mean() > 0.5:
        return None
    steps = spans / clock.size
    on_step = (np.abs(steps - np.rint(steps)) < 0.2) & (steps > 0.5)
    if clock.size >= DAY / 2:  # A reading that is taken by hand may be hours late.
        on_step |= np.abs(steps - 1) < 0.4
    regular = on_step.mean() > 0.75
    skipping = (steps > 1.5).mean()
    if regular and not (skipping > 0.4 and (steps > 4.5).mean() > 0.05):
        values = np.concatenate([series.values for series in many])
        recur = len(np.unique(values)) < len(values) / 4
        if skipping < 0.1 or not recur or (np.diff(values) == 0).mean() > 0.005:
            return None
    # The mean, unlike the median, keeps the steps about as many as the rows when these come in
    # bursts. The longest spans are outages.
    usual = spans.clip(max=np.quantile(spans, 0.99)).mean()
    return Clock("second", _round_step(usual), gathering="last")
