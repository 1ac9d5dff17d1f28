"""How far apart the steps of a series are, and the calendar cycles that follow from that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.calendars import Calendar, DateRule, dates_of, share_on

DAY = 86400.0
WEEK = 7 * DAY
_MONDAY = np.datetime64("1970-01-05")
CYCLES = {"day": DAY, "week": WEEK, "year": 365.2425 * DAY}
_SECONDS = {"second": 1.0, "weekday": DAY, "month": CYCLES["year"] / 12}
HARMONICS = np.arange(1, 4)
_LONGEST_SEASON = 366


def _floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))


@attrs.frozen
class Clock(Picklable):
    """The time between two values of a series: `size` of `unit`, such as 15 minutes.

    The unit `"row"` is for a series without times, in which each row is a step.

    Attributes:
        openings: The seconds from Monday's start at which there are steps, if the series keeps
            opening hours or days. The rest of the week is then no gap.
        gathering: How the rows within a step become one, if they come at times of their own.
        phase: The seconds from the start of 1970 to the first such step.
        calendars: Those that the series' dates follow. A step is then the next date, and unless
            it is in months, `size` is only its mean length.
        local: Whether steps are counted on the zone's clocks. By default, days and openings are.
        zones: The name of each series' time zone.
        local_pattern: Whether the steps are counted in UTC, but the daily pattern moves with the
            zone's clocks, as people's routines do.
        absent_is_zero: Whether a step without a row has the value 0, as in a list of sales.
    """

    unit: Literal["row", "number", "second", "weekday", "month"] = "row"
    size: float = 1.0
    openings: tuple[float, ...] = attrs.field(default=(), converter=_floats)
    gathering: Literal["last", "mean"] | None = None
    phase: float = 0.0
    calendars: tuple[Calendar, ...] = ()
    local: bool | None = None
    zones: dict[str, str] = attrs.Factory(dict)
    local_pattern: bool = False
    absent_is_zero: bool = False

    @classmethod
    def infer(cls, times: Sequence[tl.Array | None]) -> "Clock":
        """Find the usual step in the times of several series."""
        known = [np.unique(column[~np.isnan(column)]) for column in times if column is not None]
        if not known:
            return cls()
        every = np.concatenate(known)
        clock = cls("number" if every.dtype.kind == "f" else "second")._sized(known)
        if clock.unit == "second":
            if clock.size >= 28 * DAY and all(
                map(_keeps_its_place_in_the_month, filter(len, known))
            ):
                return cls("month")._sized(known)
            if DAY <= clock.size < WEEK and len(every) > 10 and np.is_busday(_days(every)).all():
                if clock.size == DAY:
                    return cls("weekday")
                paced = cls("weekday")._sized(known)
                steps = np.concatenate([paced.steps_between(column) for column in known])
                # Mondays, Wednesdays and Fridays keep no one pace: they are opening days.
                if paced.size > 1 and (steps % 1 == 0).mean() > 0.9:
                    return paced
        return clock

    def _sized(self, times: Sequence[tl.Array]) -> "Clock":
        spans = np.concatenate([self.steps_between(column) for column in times])
        sizes, counts = np.unique(spans[spans > 0], return_counts=True)
        if not sizes.size:
            return self
        # Times that jitter have no step that is common, but their median is near the true one.
        common = counts.max() >= counts.sum() / 4
        # Unlike jitter, days that are picked by chance often lie close together.
        close = not common and np.quantile(spans[spans > 0], 0.1) <= np.median(spans) / 3
        close |= sizes[0] == DAY and counts[0] >= counts.max() / 2
        if self.unit == "second" and close and not (sizes % DAY).any():
            return Clock("second", DAY)
        return Clock(self.unit, float(sizes[counts.argmax()] if common else np.median(spans)))

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any]) -> "Clock":
        """Undo `attrs.asdict`."""
        calendars = (
            tuple(DateRule(**rule) for rule in each) for each in saved.get("calendars", ())
        )
        return attrs.evolve(cls(**saved), calendars=tuple(calendars))

    def for_series(self, times: tl.Array) -> "Clock":
        """Return a clock with only the calendar that one series' times keep to best."""
        if not self.calendars or not (days := _days(times[~np.isnat(times)])).size:
            return self
        best = max(self.calendars, key=lambda calendar: share_on(calendar, days))
        usable = self.unit != "month" or share_on(best, days) >= 0.5
        return attrs.evolve(self, calendars=(best,) * usable)

    def check(self, times: tl.Array | None) -> None:
        """Refuse times of another kind than this clock's."""
        kinds = {"row": "no times", "number": "numbers for times"}
        given = "row" if times is None else "number" if times.dtype.kind == "f" else "second"
        if (needed := kinds.get(self.unit, "dates")) != (found := kinds.get(given, "dates")):
            raise tl.UsageError(f"The model was trained with {needed}, but the data has {found}.")

    def steps_between(self, times: tl.Array) -> tl.Array:
        """Return the distances between neighbouring times, in steps."""
        spans: tl.Array
        if self.openings:
            return np.diff(self._opening(times)).astype("float64")
        if self.calendars and self.unit != "month":
            return np.diff(self._nearest_date(times)).astype("float64")
        if self.unit == "month":
            spans = np.diff(times.astype("datetime64[M]")).astype("float64")
        elif self.unit == "weekday":
            spans = np.busday_count(_days(times[:-1]), _days(times[1:]))
        elif self.unit == "second":
            spans = np.diff(times) / np.timedelta64(1, "s")
        else:
            spans = np.diff(times)
        return spans / self.size

    def advance(self, times: tl.Array, steps: tl.Array) -> tl.Array:
        """Return the times that many steps later."""
        later: tl.Array
        if self.openings:
            weeks, places = np.divmod(self._opening(times) + steps, len(self.openings))
            later = _MONDAY + _duration(weeks * WEEK) + _duration(np.take(self.openings, places))
        elif self.calendars:
            dates = dates_of(self.calendars[0]).take(self._nearest_date(times) + steps, mode="clip")
            later = dates + (times - _days(times))
        elif self.unit == "month":
            months, days = times.astype("datetime64[M]"), _days(times)
            month = months + (steps * self.size).astype("int64")
            same_day, last = _days(month) + (days - _days(months)), _last_day(month)
            later = np.where(days == _last_day(months), last, np.minimum(same_day, last))
            later = later + (times - days)
        elif self.unit == "weekday":
            later = np.busday_offset(_days(times), steps * int(self.size), "backward")
            later = later + (times - _days(times))
        elif self.unit == "second":
            later = times + _duration(steps * self.size)
        else:
            later = times + steps * self.size
        return np.where(steps == 0, times, later)

    def is_open(self, times: tl.Array) -> tl.Array:
        """Return which times are within a step of the opening before them."""
        late = times - self.advance(self.advance(times, np.array(1)), np.array(-1))
        within: tl.Array = late < _duration(np.array(self.size))
        return within

    def _opening(self, times: tl.Array) -> tl.Array:
        """Number each time by the latest opening, which it may come a little before."""
        times = times + _duration(np.array(self.earliness))
        weeks = (times - _MONDAY) // np.timedelta64(7, "D")
        places = np.searchsorted(self.openings, seconds_into_week(times), "right") - 1
        numbers: tl.Array = weeks * len(self.openings) + places
        return numbers

    def _nearest_date(self, times: tl.Array) -> tl.Array:
        """Number each time by the calendar's nearest date, or by that in its month."""
        unit = "M8[M]" if self.unit == "month" else "M8[D]"
        dates = dates_of(self.calendars[0]).astype(unit).astype("int64")
        doubled: tl.Array = 2 * times.astype(unit).astype("int64")
        return np.searchsorted(dates[1:] + dates[:-1], doubled)

    def start_of_step(self, times: tl.Array) -> tl.Array:
        """Return the time of the step into which each time is gathered."""
        if self.unit == "month":
            return times.astype("datetime64[M]").astype(times.dtype)
        first = np.datetime64(0, "us") + _duration(np.array(self.phase))
        starts: tl.Array = times - (times - first) % _duration(np.array(self.size))
        return starts

    def season(self) -> int | None:
        """Return the steps in the natural cycle: a day for hours, a week for days, and so on."""
        if self.unit not in _SECONDS:
            return None
        if self.unit == "weekday":
            return 5
        if self.openings:
            _, daily = np.unique(np.floor_divide(self.openings, DAY), return_counts=True)
            same = daily.min() == daily.max() > 1
            counts = (int(daily[0] if same else daily.sum()), int(daily.max()))
            return next((count for count in counts if 1 < count <= _LONGEST_SEASON), None)
        cycles = (3600, 60) if DAY / self.seconds > _LONGEST_SEASON else CYCLES.values()
        spans = (round(cycle / self.seconds) for cycle in cycles)
        return next((count for count in spans if 1 < count <= _LONGEST_SEASON), None)

    def cycles(self, steps: int) -> list[str]:
        """Return the calendar cycles, such as the week, that a series of `steps` can teach.

        A cycle qualifies if it lasts at least two steps and the series spans it at least twice.
        """
        if self.unit not in _SECONDS:
            return []
        covered = steps * (WEEK / len(self.openings) if self.openings else self.seconds)
        return [name for name, span in CYCLES.items() if 2 * self.seconds <= span <= covered / 2]

    @property
    def counts_days(self) -> bool:
        """Whether a step is a day or more. A day on which the clocks go forward has 23 hours."""
        return self.unit in _SECONDS and self.seconds >= DAY - 3600

    @property
    def is_local(self) -> bool:
        """Whether the steps follow a zone's clocks, and not UTC."""
        return self.counts_days or bool(self.openings) if self.local is None else self.local

    @property
    def earliness(self) -> float:
        """The seconds by which a row may come before its opening."""
        return min(self.size / 20, 30)

    @property
    def seconds(self) -> float:
        """The mean length of a step of time."""
        return self.size * _SECONDS[self.unit]

    def __str__(self) -> str:
        count, unit = self.size, str(self.unit)
        if unit == "number":
            return f"{count:g}"
        if self.calendars and unit == "second":
            return f"1/{CYCLES['year'] / count:.3g} year"
        for name, span in (("day", DAY), ("hour", 3600), ("minute", 60)):
            if unit == "second" and not count % span:
                count, unit = count / span, name
        return f"{count:g} {unit}{'' if count == 1 else 's'}{' while open' * bool(self.openings)}"


def calendar(times: tl.Array, cycles: Iterable[str]) -> tl.Array:
    """Return sines and cosines of the first harmonics of each cycle, (times, 6 * cycles)."""
    parts = [np.empty((len(times), 0), "float32")]
    for cycle in cycles:
        seconds = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        angles = 2 * np.pi * (seconds / CYCLES[cycle] % 1)[:, None] * HARMONICS
        parts += [wave(angles).astype("float32") for wave in (np.sin, np.cos)]
    return np.hstack(parts)


def seconds_into_week(times: tl.Array) -> tl.Array:
    """Return the seconds since the latest start of a Monday."""
    seconds: tl.Array = (times - _MONDAY) % np.timedelta64(7, "D") / np.timedelta64(1, "s")
    return seconds


def spell(times: tl.Array) -> list[str]:
    """Return times as text, with no more digits than they need."""
    if times.dtype.kind != "M":
        return [f"{time:.15g}" for time in times]
    units: tuple[Literal["D", "s", "us"], ...] = ("D", "s", "us")
    unit = next(unit for unit in units if (times.astype(f"datetime64[{unit}]") == times).all())
    return [text.replace("T", " ") for text in np.datetime_as_string(times, unit).tolist()]


def _duration(seconds: tl.Array) -> tl.Array:
    duration: tl.Array = np.rint(seconds * 1e6).astype("timedelta64[us]")
    return duration


def _days(times: tl.Array) -> tl.Array:
    return times.astype("datetime64[D]")


def _last_day(months: tl.Array) -> tl.Array:
    return _days(months + np.timedelta64(1, "M")) - np.timedelta64(1, "D")


def _keeps_its_place_in_the_month(times: tl.Array) -> bool:
    """Whether all the times are about as far from the start, or from the end, of their month.

    A few days' difference is allowed, for dates such as a month's last working day.
    """
    months, days = times.astype("datetime64[M]"), _days(times)
    return any(np.ptp((days - end).astype(int)) <= 4 for end in (_days(months), _last_day(months)))
