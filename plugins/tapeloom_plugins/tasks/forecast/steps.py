"""Finding the clock that a set of series follows."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.clock import DAY, WEEK, Clock, seconds_into_week
from tapeloom_plugins.tasks.forecast.series import Series, on_local_calendar

_ROUND_STEPS = np.concatenate(
    [
        np.outer([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1], [1, 2, 5]).ravel(),
        np.outer([1, 60], [1, 2, 5, 10, 15, 30]).ravel(),
        np.multiply(3600, [1, 2, 3, 4, 6, 12, 24]),
    ]
)
_FEWEST_SPANS = 20  # Fewer than this show no habit.
_RARE = 0.15  # A time that has rows less often than this share of the usual ones is closed.


def find_clock(many: Sequence[Series]) -> Clock:
    """Return the series' usual step. Days, months and opening hours follow the local calendar."""
    clock = Clock.infer([series.times for series in many])
    if clock.unit in ("row", "number"):
        return clock
    local = [on_local_calendar(series) for series in many]
    if clock.counts_days and any(series.zone for series in many):
        clock, many = Clock.infer([series.times for series in local]), local
    if clock.unit == "month":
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
    if openings := _openings(every, clock.size):
        return attrs.evolve(clock, openings=openings)
    return _for_two_paces(spans, many) or _for_a_log(spans, clock, many) or clock


def _distinct(series: Series) -> tl.Array:
    assert series.times is not None
    return np.unique(series.times[~np.isnat(series.times)])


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
    itself. Rows that are whole days apart are never a log: a day left out may mean no sales.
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
