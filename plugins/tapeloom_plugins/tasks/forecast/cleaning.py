"""Cleaning a recorded series: sorting it, giving each step a slot, and noting every repair."""

import datetime
from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.clock import DAY, Clock, seconds_into_week
from tapeloom_plugins.tasks.forecast.gathering import gathered
from tapeloom_plugins.tasks.forecast.series import Series, in_utc, on_local_calendar
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.zones import RecordedZone, matching, to_local, zone_named
from tapeloom_plugins.tasks.shared.sizes import check_fits

_LISTED = 8
_LONGEST_HOLD = 1000  # A longer silence in a log is shortened, so that it cannot fill memory.
LONGEST_CLOSURE = np.timedelta64(7, "D")
# Clocks go back early on Sundays, so times without a zone repeat then. In seconds into the week.
REPEATING = (6 * DAY, 6 * DAY + 4 * 3600)
UNLIKE = 5.0  # In mean changes from step to step. Two values further apart are not one revised.
_GATHERED = {"last": "the last value within it, or else before it", "mean": "the mean of its rows"}


@attrs.frozen(eq=False)
class Track:
    """A series in time order, with a slot for each step. Every array is (slots,).

    Attributes:
        name: The series' name.
        rows: The row that each slot came from, or -1 where a time was missing.
        times: The slots' times. Without any, the rows.
        observed: The values, with NaN where there is none.
        filled: Likewise, with short gaps filled.
        covariates: With short gaps filled, and NaN or "" in the others.
        following: The times of the horizon after the last value.
        zone: The time zone whose clocks show `times`, unless they are in UTC or have no zone.
        home: The series' zone in either case, in which forecasts are shown.
        utc_offsets: Where the daily pattern follows a zone's clocks, how far those are ahead of
            `times`, for each slot and for a horizon beyond. Otherwise 0.
    """

    name: str
    rows: tl.Array
    times: tl.Array
    observed: tl.Array
    filled: tl.Array
    covariates: dict[str, tl.Array]
    following: tl.Array
    zone: datetime.tzinfo | None
    home: datetime.tzinfo | None
    utc_offsets: tl.Array

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def moments(self) -> tl.Array:
        """The times as plain numbers."""
        return self.times.astype("float64")

    @property
    def local_times(self) -> tl.Array:
        """The times on the clocks that the daily pattern follows."""
        times: tl.Array = self.times + self.utc_offsets[: len(self)]
        return times

    def split(self, settings: Settings) -> int:
        """Return the first slot that is kept for validation. Half or more are for training."""
        end = self.end()
        return max((end + 1) // 2, end - max(settings.horizon, round(settings.validation * end)))

    def end(self) -> int:
        """Return the slot after the last observed value."""
        return int(np.flatnonzero(~np.isnan(self.observed)).max(initial=-1)) + 1


@attrs.define
class Notes:
    """Repairs to the data: the rows of each kind, gathered over all series."""

    _rows: dict[tuple[str, str], list[tl.Array]] = attrs.Factory(dict)

    def add(self, problem: str, rows: tl.Array, remedy: str) -> None:
        if len(rows):
            self._rows.setdefault((problem, remedy), []).append(rows)

    def sentences(self) -> list[str]:
        return [
            f"{problem} {list_rows(np.concatenate(rows))}: {remedy}."
            for (problem, remedy), rows in self._rows.items()
        ]


def list_rows(rows: tl.Array) -> str:
    """Return row numbers as a phrase, such as `data rows 3, 7-9`."""
    rows = np.unique(rows)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1)[:_LISTED] + 1)
    listed = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs[:_LISTED])
    more = f" and {len(runs[-1]):,} more" if len(runs) > _LISTED else ""
    return f"data row{'s' if len(rows) > 1 else ''} {listed}{more}"


def clean(
    many: Sequence[Series], clock: Clock, settings: Settings
) -> tuple[list[Track], list[str]]:
    """Return the series as tracks, and notes. No slot depends on a later time."""
    notes = Notes()
    # Rows count from 0 in each of several arrays, but run through the whole of a table.
    named = len(many) > 1 and settings.series is None
    if clock.gathering:  # Such rows come when there is news, so a value lasts until the next.
        settings = attrs.evolve(settings, max_gap=max(settings.max_gap, _LONGEST_HOLD))
    tracks, refusals = [], []
    for series in many:
        of = f" of series {series.name!r}" if named else ""
        try:
            tracks.append(_track(series, clock, settings, notes, of))
        except _OtherStepError as error:  # One such series should not cost the others theirs.
            refusals.append(f"Series {series.name!r} is left out. {error}")
            if len(refusals) == len(many):
                raise tl.UsageError(str(error)) from None
    sentences = refusals[:_LISTED] + notes.sentences()
    if clock.gathering:
        taken = _GATHERED[clock.gathering]
        sentences.insert(0, f"The rows keep no single step, so each step of {clock} has {taken}.")
    return tracks, sentences


class _OtherStepError(Exception):
    """A series keeps a longer step than the clock's."""


def _zones(series: Series, clock: Clock) -> tuple[datetime.tzinfo | None, datetime.tzinfo | None]:
    """Return the zone in which to show a series, and the one that its daily pattern follows.

    Mere offsets are taken for a zone of training that they agree with, whose changes are known.
    Times in UTC are taken for the series' zone of training in another guise.
    """
    zone, times = series.zone, series.times
    if not clock.zones or times is None or not (times := np.unique(times[~np.isnat(times)])).size:
        return zone, None
    own = clock.zones.get(series.name) or next(iter(clock.zones.values()))
    if isinstance(zone, RecordedZone | datetime.timezone):
        names = matching([own], zone, times) or matching(
            sorted({*clock.zones.values()}), zone, times
        )
        zone = zone_named(names[0]) if names else zone
    is_utc = (
        zone is None
        or str(zone) == "UTC"
        or (isinstance(zone, RecordedZone) and not zone.offsets(times).any())
    )
    return zone, zone_named(own) if is_utc else zone


def _track(series: Series, clock: Clock, settings: Settings, notes: Notes, of: str) -> Track:
    clock.check(series.times)
    home, pattern_zone = _zones(series, clock)
    series = series if home is series.zone else attrs.evolve(series, zone=home)
    series = (on_local_calendar if clock.is_local else in_utc)(series)
    if series.times is None:
        order = slots = np.arange(len(series.values))
        times = series.rows.astype("float64")
    else:
        label = (f"Column {'/'.join(settings.time)!r}" if settings.time else "The time") + of
        if clock.gathering:
            notes.add(f"{label} is empty in", series.rows[np.isnat(series.times)], "left out")
            series = gathered(series, clock, label)
        assert series.times is not None
        clock = clock.for_series(series.times)
        order, slots = _place(series, clock, settings, notes, label)
        check_fits(f"Filling gaps of up to {settings.max_gap} steps", 64 * int(slots[-1]))
        every = np.arange(slots[-1] + 1)
        latest = np.searchsorted(slots, every, "right") - 1
        times = clock.advance(series.times[order][latest], every - slots[latest])

    def spread(column: tl.Array, none: float | str) -> tl.Array:
        slotted = np.full(len(times), none, column.dtype)
        slotted[slots] = column[order]
        return slotted

    rows = spread(series.rows.astype("int64"), -1)

    # The rows after the last value give what is known in advance, and nothing there is made up.
    end = int(slots[~np.isnan(series.values[order])].max(initial=-1)) + 1
    past = np.arange(len(times)) < (end if settings.future else len(times))

    def fill(label: str, column: tl.Array, otherwise: str) -> tuple[tl.Array, tl.Array]:
        text = column.dtype.kind == "O"
        if not text and (huge := np.abs(column) > 1e100).any():
            raise tl.UsageError(
                f"{label} is infinite or huge in {list_rows(series.rows[huge])}. "
                "Correct it, or leave it empty."
            )
        observed = spread(column, "" if text else np.nan)
        empty = observed == "" if text else np.isnan(observed)
        every = np.arange(len(empty))
        latest = np.maximum.accumulate(np.where(empty, -1, every))
        near = (latest >= 0) & (every - latest <= settings.max_gap) & past
        problem, recorded = f"{label} is empty in", empty & (rows >= 0) & past
        notes.add(problem, rows[recorded & near], "the last value is carried forward")
        notes.add(problem, rows[recorded & ~near], otherwise)
        return observed, observed[np.where(near, latest, every)]

    label = f"Column {settings.target!r}" if settings.target else "The value"
    observed, filled = fill(label + of, series.values, "no window crosses them")
    if clock.gathering == "last":  # Between two rows of a log, the value is known, not guessed.
        every = np.arange(len(rows))
        held = observed[np.maximum.accumulate(np.where(rows < 0, 0, every))]
        observed = np.where(every <= every[~np.isnan(observed)].max(initial=0), held, np.nan)
    covariates = {
        name: fill(f"Column {name!r}{of}", column, "the training mean stands in")[1]
        for name, column in series.covariates.items()
    }
    if clock.absent_is_zero:
        absent = np.flatnonzero(rows[:end] < 0)
        observed[absent] = filled[absent] = 0
        # Each zero goes by the next row, so that a backtest starts there too.
        rows[absent] = rows[slots[np.searchsorted(slots, absent)]]
    steps = np.arange(1, settings.horizon + 1)
    following = (
        times[end - 1] + steps
        if series.times is None
        else clock.advance(times[end - 1, None], steps)
    )
    offsets = np.zeros(len(times) + settings.horizon, np.diff(times).dtype)
    if clock.local_pattern and pattern_zone:
        extended = np.append(times, clock.advance(times[-1:], steps))
        offsets = to_local(extended, pattern_zone) - extended
    return Track(
        series.name,
        rows,
        times,
        observed,
        filled,
        covariates,
        following,
        series.zone,
        home,
        offsets,
    )


def _place(
    series: Series, clock: Clock, settings: Settings, notes: Notes, label: str
) -> tuple[tl.Array, tl.Array]:
    """Return which rows to use, in time order, and their slots."""
    times, rows = series.times, series.rows
    assert times is not None
    order = np.flatnonzero(known := np.isfinite(times))
    if not order.size:
        raise tl.UsageError(f"{label} is empty in every row.")
    notes.add(f"{label} is empty in", rows[~known], "left out")
    back = np.flatnonzero(times[order][1:] < times[order][:-1]) + 1
    notes.add(f"{label} goes back in", rows[order[back]], "the rows are sorted by time")
    order = order[np.argsort(times[order], kind="stable")]
    if clock.openings:
        inside = clock.is_open(times[order])
        if inside.mean() < 0.5:
            raise tl.UsageError(
                f"{label} is outside the model's opening hours or days in "
                f"{list_rows(rows[order[~inside]])}. Check the time zone, or train on these rows."
            )
        notes.add(f"{label} is outside the opening times in", rows[order[~inside]], "left out")
        order = order[inside]

    spans = clock.steps_between(times[order])
    steps, later = np.rint(spans), rows[order[1:]]
    distinct = np.diff(times[order]).astype(bool)
    if not clock.gathering:
        _check_step(spans, distinct, clock, label)
    uneven = np.abs(spans - steps) > 0.05
    notes.add(f"{label} is off the step of {clock} in", later[uneven], "moved to the nearest step")
    if clock.openings and not clock.counts_days and not clock.absent_is_zero:
        days = np.diff(times[order].astype("datetime64[D]"))
        closed = (steps > settings.max_gap + 1) & days.astype(bool) & (days <= LONGEST_CLOSURE)
        notes.add(f"{label} skips hours or days before", later[closed], "taken as closed")
        steps[closed] = 1
    skip, short = f"{label} skips steps before", steps <= settings.max_gap + 1
    # No pair crosses a long gap, so its true length does not matter. Shortening it keeps one
    # mistyped year from filling memory with empty slots.
    longest = min(settings.max_gap + settings.horizon + 1, 2**53)
    if clock.absent_is_zero:
        notes.add(skip, later[steps > 1], "read as 0. If they are unknown, pass --absent gap")
    if clock.absent_is_zero or clock.gathering:
        longest, short = _LONGEST_HOLD, steps >= 0
    if clock.gathering != "last" and not clock.absent_is_zero:
        advice = ". If they mean 0, pass --absent zero" * bool((steps > 1).sum() > len(steps) / 10)
        notes.add(skip, later[(steps > 1) & short], f"the last value is carried forward{advice}")
    notes.add(skip, later[~short], f"no window crosses a gap of over {settings.max_gap} steps")
    slots = np.concatenate([[0], np.cumsum(np.minimum(steps, longest))]).astype("int64")
    last = np.append(steps > 0, True)
    notes.add(f"{label} repeats in", later[steps == 0], "the last row of each time is used")
    changes = np.abs(np.diff(series.values[order]))
    conflicts = ~distinct & (changes > 0)
    if clock.unit == "second" and clock.size <= 3600:
        conflicts &= np.digitize(seconds_into_week(times[order[1:]]), REPEATING) != 1
    usual = np.nansum(np.abs(np.diff(series.values[order[last]]))) / last.sum()
    # A few rows may have been corrected, and a few more revised a little.
    if (
        conflicts.sum() > max(3, len(order) / 100)
        or (changes[conflicts] > UNLIKE * usual).sum() > 1
    ):
        raise tl.UsageError(
            f"{label} repeats with other values in {list_rows(later[conflicts])}. If there are "
            "several series, name their column with --series. If the time has more columns, use "
            "--time. Otherwise keep one row for each time."
        )
    return order[last], slots[last]


def _check_step(spans: tl.Array, distinct: tl.Array, clock: Clock, label: str) -> None:
    """Refuse rows that keep a step of their own, given their distances in the clock's steps."""
    steps = np.rint(spans)
    if (distinct & (steps == 0)).sum() > len(steps) / 3:
        raise tl.UsageError(f"{label} has shorter steps than the model's, which are {clock}.")
    steps = np.sort(steps[steps > 0])
    if len(steps) < 3 or clock.absent_is_zero or (median := steps[len(steps) // 2]) == 1:
        return
    if (np.abs(steps / median - 1) < 0.15).mean() > 0.75:
        raise _OtherStepError(
            f"{label} has longer steps than the model's, which are {clock}: its rows are "
            f"{median:g} of those apart. Train a model on rows with that step."
        )
