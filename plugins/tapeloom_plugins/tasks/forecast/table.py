"""From a table to series: which column is what."""

import collections
import datetime

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.names import rows_by_series
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.series import Series
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.time_columns import find_numbering, find_time, read_time
from tapeloom_plugins.tasks.forecast.zones import RecordedZone
from tapeloom_plugins.tasks.table_files import Table, wide
from tapeloom_plugins.tasks.table_files.categories import respelled

_MOST_TEXTS = 100


def assign_columns(table: Table, settings: Settings) -> Settings:
    """Return settings that name every column in use, choosing those that the user left open."""
    assert settings.target is not None
    target = table.find(settings.target)
    _check_target(table, target)
    series = None if settings.series is None else table.find(settings.series)
    if table.options.wide:  # Its other columns only label the rows.
        series = series or table.names[0]
        time = (wide.TIME,) if settings.time is None else settings.time
        settings = attrs.evolve(settings, time=time, covariates=settings.covariates or ())
    if settings.time is None:
        time = find_time(table, target, series)
    else:
        time = _find_all(table, settings.time)
    taken = [target, *time, *filter(None, [series])]
    future = tuple(dict.fromkeys(_find_all(table, settings.future)))
    if settings.covariates is None:
        others = [name for name in table.names if name not in (*taken, *future)]
        covariates = tuple(name for name in others if _is_covariate(table, name))
    else:
        covariates = _find_all(table, settings.covariates)
    covariates += tuple(name for name in future if name not in covariates)
    for name, count in collections.Counter([*taken, *covariates]).items():
        if count > 1:
            raise tl.UsageError(
                f"Column {name!r} is named twice among the target, time, series and covariates."
            )
    return attrs.evolve(
        settings,
        target=target,
        time=time,
        numbering=find_numbering(table, time),
        series=series,
        covariates=covariates,
        future=future,
        categorical=tuple(name for name in covariates if table.kind(name) == "text"),
    )


def read_series(
    table: Table, settings: Settings, recipe: Recipe | None, *, respell: bool = False
) -> list[Series]:
    """Return the table's series, in the order of their first rows.

    `recipe` is a model's. With `respell`, texts get the spellings of its categories.
    """
    if settings.target is None or settings.time is None or settings.covariates is None:
        raise tl.UsageError("This model was trained on arrays, so it knows no columns to read.")
    time, categorical = [_require(table, name) for name in settings.time], set(settings.categorical)
    known = recipe.latest if recipe else ()
    counts = recipe.clock.unit == "number" if recipe else None
    usual = recipe.categories if recipe and respell else {}
    every = Series(
        table.numbers(_require(table, settings.target)),
        read_time(table, time, settings.numbering, counts),
        {
            name: respelled(table, _require(table, name), list(usual.get(name, ())))
            if name in categorical
            else table.numbers(_require(table, name))
            for name in settings.covariates
        },
    )

    def zone(rows: list[int] | slice) -> datetime.tzinfo | None:
        if every.times is None:
            return None
        if (offsets := table.offsets.get(time[0])) is None:
            return table.zones.get(time[0])
        return RecordedZone(every.times[rows], offsets[rows])  # type: ignore[abstract]

    if settings.series is None:
        return [attrs.evolve(every, zone=zone(slice(None)))]
    members = rows_by_series(table, _require(table, settings.series), every.times, known)
    return [
        Series(
            every.values[rows],
            None if every.times is None else every.times[rows],
            {key: values[rows] for key, values in every.covariates.items()},
            name=name,
            rows=rows,
            zone=zone(rows),
        )
        for name, rows in members.items()
    ]


def _check_target(table: Table, name: str) -> None:
    """Refuse a column of dates or labels as a whole.

    Left to itself, the reader would blame the first cell that is not a number.
    """
    try:
        table.numbers(name)
    except tl.UsageError as error:
        advice = {
            "date": "dates, but a forecast needs numbers. Name another with --target.",
            "text": "words, but a forecast needs numbers. Name another with --target, or pass "
            "the words that mean no value to --missing.",
        }.get(table.kind(name))
        if advice is None:
            raise
        raise tl.UsageError(f"{table.origin}, column {name!r} holds {advice}") from error


def _require(table: Table, name: str) -> str:
    """Find a column of the training table. A position counts only where there is no header."""
    if (found := table.get(name)) is None:
        raise tl.UsageError(
            f"The model needs the column {name!r}, but {table.origin} has {table.names!r:.300}."
        )
    return found


def _find_all(table: Table, names: tuple[str, ...]) -> tuple[str, ...]:
    """Accept lists such as `year,month,day`, unless a column has that very name."""
    keys = [key for name in names for key in ([name] if table.get(name) else name.split(","))]
    return tuple(map(table.find, keys))


def _is_covariate(table: Table, name: str) -> bool:
    reason = {"empty": "it is empty", "date": "it holds dates"}.get(kind := table.kind(name))
    if kind == "text":
        if (count := len(set(table.texts(name)))) > min(_MOST_TEXTS, len(table) / 2):
            reason = "too few of its texts repeat"
        elif count == 1:
            reason = "it never changes"
    elif kind == "number":
        try:
            values = table.numbers(name)
        except tl.UsageError as error:
            reason = str(error).rstrip(".")
        else:
            # Sorted, so that a row number is known for one in a shuffled file too.
            steps = np.diff(np.sort(values))
            if not steps.any():
                reason = "it never changes"
            elif (steps == 1).mean() > 0.9:
                reason = "it numbers the rows"
    if reason:
        table.note(f"Column {name!r} is not used: {reason}.")
    return not reason
