"""The file's inputs, and how their rows become the slots around the origin."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.whole_task import TaskFile, Value, concatenate, stack, where
from tapeloom_plugins.tasks.forecast.calendars import dates_of
from tapeloom_plugins.tasks.forecast.cleaning import LONGEST_CLOSURE, REPEATING, UNLIKE
from tapeloom_plugins.tasks.forecast.clock import DAY, WEEK, Clock
from tapeloom_plugins.tasks.forecast.recipe import UNKNOWN_TEXT, Recipe
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.zones import changes_of, zone_named
from tapeloom_plugins.tasks.shared.onnx_dates import month_number
from tapeloom_plugins.tasks.table_files import onnx_columns
from tapeloom_plugins.tasks.table_files.categories import respelled

_FIRST_MONDAY = 4 * DAY


class Track(NamedTuple):
    """A track's slots around its origin: `recipe.reach` of them before it, and a horizon.

    Attributes:
        values: With short gaps filled, and NaN in the others and before the track's start.
        columns: The covariates likewise, as `Recipe.columns` gives them.
        times: The time of the latest row at or before each slot, if the rows have times. It is
            local where the daily pattern is.
        shifts: By how many steps the local clocks are ahead, if the recipe realigns.
        negatives: How many values of the whole track are below 0.
    """

    values: Value
    columns: list[Value]
    times: Value | None
    shifts: Value | None
    negatives: Value


def read_track(
    file: TaskFile, recipe: Recipe, settings: Settings, dtype: str, name_input: Callable[[], Value]
) -> Track:
    """Add the inputs, and return the slots around the origin.

    `dtype` is the target's, and `name_input` gives the series' name.
    """
    target, dialect = settings.target or "history", settings.dialect
    values, times = onnx_columns.number_input(file, target, dialect, dtype), None
    columns = {
        name: onnx_columns.number_input(file, name, dialect, onnx_columns.float_for(*scaler))
        for name, scaler in recipe.numbers.items()
    }
    columns |= {name: _codes(file, name, recipe, settings) for name in recipe.categories}
    if recipe.clock.unit != "row":
        name = settings.time[0] if settings.time and len(settings.time) == 1 else "time"
        times = file.input(name, "float64", _meaning_of_times(recipe.clock))
    for other in [*columns.values(), *filter(None, [times])]:
        unequal = ~other.length().equals(values.length())
        values = values.unless(unequal, "Every input needs the same number of rows.")
    if times is None:
        slots = (values.is_nan() | True).cumsum()[:-1]
    else:
        order, slots = _place(times, values, recipe.clock, settings)
        values, times = values[order], times[order]
        columns = {name: column[order] for name, column in columns.items()}
    present = ~values.is_nan()
    slots = slots.unless(present.count().equals(0), "There is no value in the series.")
    # From here on the origin is slot 0.
    slots = slots - slots[present].max() - 1
    wanted = np.arange(-recipe.reach, settings.horizon)
    rows = _rows_up_to(slots, wanted[0], len(wanted))

    def filled(column: Value) -> Value:
        given = ~column.is_nan()
        latest = given.cumsum()[rows]
        age = wanted - concatenate([[-np.inf], slots[given]])[latest]
        near = age <= np.where(wanted < 0, float(settings.max_gap), 0)
        return where(near, concatenate([[np.nan], column[given]])[latest], np.nan)

    covariates = {name: filled(column) for name, column in columns.items()}
    for name in settings.future:
        covariates[name] = covariates[name].unless(
            covariates[name][-settings.horizon :].is_nan(),
            f"The forecast needs {name!r} for the {settings.horizon} steps after the last value. "
            f"Add those rows, with NaN in {target!r}.",
        )
    history, shifts, clock = filled(values), None, recipe.clock
    if clock.absent_is_zero:
        history = where(concatenate([[np.inf], slots])[rows] < wanted, 0, history)
    if times is not None:
        latest, times = times[present].max(), concatenate([[np.nan], times])[rows]
        if clock.local_pattern:
            offsets = _utc_offsets(latest + (wanted + 1) * clock.size, clock, name_input)
            times, shifts = times + offsets, offsets // clock.size if recipe.realigns else None
    return Track(history, list(covariates.values()), times, shifts, (values < 0).count())


def _utc_offsets(times: Value, clock: Clock, name_input: Callable[[], Value]) -> Value:
    """Return the seconds by which the clocks of the series' zone in training are ahead."""
    zones, offsets = list(dict.fromkeys(clock.zones.values())), []
    for zone in zones:
        changes, table = changes_of(zone_named(zone))
        passed = _count_up_to(times, changes.astype("M8[s]").astype("float64"))
        offsets.append(times.constant(table / np.timedelta64(1, "s"))[passed])
    if len(zones) == 1:
        return offsets[0]
    places = {series: zones.index(zone) for series, zone in clock.zones.items()}
    return stack(offsets)[name_input().look_up(places, 0).max()]


def _count_up_to(values: Value, bounds: tl.Array) -> Value:
    """Return how many of the sorted bounds are at or below each value, by binary search."""
    table, count = values.constant(np.append(bounds, np.inf)), values * 0
    for bit in reversed(range(len(bounds).bit_length())):
        count = count + 2**bit * (
            table[(count + 2**bit - 1).minimum(len(bounds))] <= values
        ).astype("float64")
    return count


def _codes(file: TaskFile, name: str, recipe: Recipe, settings: Settings) -> Value:
    """Add an input of texts, and return their places among the categories, or NaN for none."""
    codes = recipe.codes(name)
    if settings.dialect is not None:
        spellings, table = onnx_columns.spellings_table(name, codes, settings.dialect)
        read = zip(spellings, respelled(table, name, list(recipe.categories[name])), strict=True)
        codes = {given: codes[text or ""] for given, text in read if (text or "") in codes}
    return onnx_columns.text_input(file, name).look_up(codes, UNKNOWN_TEXT)


def _meaning_of_times(clock: Clock) -> str:
    if clock.unit == "number":
        return f"The rows' times, in steps of {clock}."
    zone = "on the local clock" if clock.is_local else "in UTC"
    return f"Seconds since 1970 {zone}, in steps of {clock}."


def _rows_up_to(slots: Value, first: int, count: int) -> Value:
    """Return how many rows lie at or before each of `count` slots, from `first` on."""
    bins = (slots - first).clip(0, count).astype("int64")
    empty = slots.constant(np.zeros(count + 1))
    return empty.apply("ScatterElements", bins, slots * 0 + 1, reduction="add").cumsum()[1:-1]


def _place(times: Value, values: Value, clock: Clock, settings: Settings) -> tuple[Value, Value]:
    """Return which rows to use, in time order, and their slots."""
    known = abs(times) < np.inf
    times = times.unless(known.count().equals(0), "The time is empty in every row.")
    order = where(known, times, np.inf).sorted()[1]
    order = order[known[order]]
    if clock.openings:
        inside = times[order] - _opening(clock, times[order])[1] < clock.size
        order = order[inside].unless(
            2 * inside.count() < inside.length(),
            "Most times are outside the model's opening hours or days. Check the time zone.",
        )
    times, values = times[order], values[order]
    spans = _steps_between(clock, times)
    distinct, steps = _differences(times) > 0, spans.apply("Round")
    repeats = steps.equals(0)
    steps = steps.unless(
        3 * (repeats & distinct).count() > steps.length(),
        f"The time has shorter steps than the model's, which are {clock}.",
    )
    if not clock.absent_is_zero:
        ordered = concatenate([steps[~repeats], [np.inf]]).sorted()[0]
        median, count = ordered[(~repeats).count() // 2], (~repeats).count()
        alike = (abs(ordered / median - 1) < 0.15).count() > 0.75 * count
        steps = steps.unless(
            alike & (count >= 3) & (median > 1),
            f"The time has longer steps than the model's, which are {clock}.",
        )
    if clock.openings and not clock.counts_days and not clock.absent_is_zero:
        days, longest = _differences(times // DAY), LONGEST_CLOSURE / np.timedelta64(1, "D")
        steps = where((steps > settings.max_gap + 1) & (days > 0) & (days <= longest), 1, steps)
    last, changes = concatenate([~repeats, [True]]), abs(_differences(values))
    conflicts = ~distinct & (changes > 0)
    if clock.unit == "second" and clock.size <= 3600:
        seconds = (times[1:] - _FIRST_MONDAY) % WEEK
        conflicts = conflicts & ((seconds < REPEATING[0]) | (seconds >= REPEATING[1]))
    kept = abs(_differences(values[last]))
    unlike = changes > UNLIKE * where(kept.is_nan(), 0, kept).sum() / last.count()
    steps = steps.unless(
        (conflicts.count() > (times.length() / 100).maximum(3))
        | ((conflicts & unlike).count() > 1),
        "The time repeats with other values. Give one series at a time.",
    )
    return order[last], steps.cumsum()[last]


def _differences(values: Value) -> Value:
    return values[1:] - values[:-1]


def _steps_between(clock: Clock, times: Value) -> Value:
    if clock.openings:
        return _differences(_opening(clock, times)[0])
    if clock.calendars and clock.unit != "month":
        days, numbers, hits = times // DAY, [], []
        for calendar in clock.calendars:
            dates = dates_of(calendar).astype("float64")
            numbers.append(_count_up_to(days, (dates[1:] + dates[:-1]) / 2 + 0.25))
            hits.append(days.equals(days.constant(dates, "int32")[numbers[-1]]).count())
        return _differences(stack(numbers)[stack(hits).argmax()])
    if clock.unit == "month":
        times = month_number(times // DAY)
    elif clock.unit == "weekday":
        days = (times - _FIRST_MONDAY) // DAY
        times = days // 7 * 5 + (days % 7).minimum(5)
    return _differences(times) / clock.size


def _opening(clock: Clock, times: Value) -> tuple[Value, Value]:
    """Return the number and the time of the latest opening, as `Clock` finds it."""
    since = times + clock.earliness - _FIRST_MONDAY
    passed = _count_up_to(since % WEEK, np.array(clock.openings))
    starts = times.constant([clock.openings[-1] - WEEK, *clock.openings])
    weeks = since // WEEK
    return weeks * len(clock.openings) + passed, _FIRST_MONDAY + weeks * WEEK + starts[passed]
