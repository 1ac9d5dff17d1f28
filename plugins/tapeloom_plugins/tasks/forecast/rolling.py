"""Forecasting from the end of the data, and from each origin within it."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Notes, Track, list_rows
from tapeloom_plugins.tasks.forecast.clock import spell
from tapeloom_plugins.tasks.forecast.joining import Forecasts, Joined
from tapeloom_plugins.tasks.forecast.pairs import Holdout
from tapeloom_plugins.tasks.forecast.recipe import UNKNOWN_TEXT
from tapeloom_plugins.tasks.forecast.results import Backtest, Errors, Forecast
from tapeloom_plugins.tasks.forecast.versions import Trained
from tapeloom_plugins.tasks.forecast.zones import to_local, to_utc
from tapeloom_plugins.tasks.shared.notes import tell


def predict(ensemble: Trained, tracks: Sequence[Track], notes: list[str]) -> Forecast:
    """Forecast the steps after each track's last observed value."""
    problems = {
        track.name: text for track in tracks if (text := _too_short(track, ensemble.needed))
    }
    if len(problems) == len(tracks):
        raise tl.UsageError(problems[tracks[0].name])
    if problems:  # One new or broken series should not cost the others their forecasts.
        first, *others = problems
        more = f" Nor for series {others!r:.200}." if others else ""
        notes = [*notes, f"No forecast for series {first!r}.{more} {problems[first]}"]
        tracks = [track for track in tracks if track.name not in problems]
    ends = [track.end() for track in tracks]
    for track, end in zip(tracks, ends, strict=True):
        if end < len(track) and not ensemble.settings.future:
            row = track.rows[end - 1]
            notes.append(f"The last value of {_label(track)} is in data row {row}.")
    joined = Joined(tracks, ensemble.recipe, ensemble.settings)
    for track in tracks if ensemble.settings.future else ():
        _check_future(track, ensemble)
    origins, times = joined.starts + ends, np.stack([track.following for track in tracks])
    forecasts, every = ensemble.forecast(joined, origins), np.ones(times.shape, bool)
    return _result(ensemble, joined, origins, forecasts, times, every, notes)


def backtest(ensemble: Trained, tracks: Sequence[Track], notes: list[str], start: int) -> Backtest:
    """Forecast from each row at or after the time of row `start`, using earlier rows only."""
    recipe, horizon = ensemble.recipe, ensemble.settings.horizon
    joined = Joined(tracks, recipe, ensemble.settings)
    stops = joined.starts + [len(track) - horizon + 1 for track in tracks]
    slots = np.concatenate(list(map(np.arange, joined.starts + _first_slots(tracks, start), stops)))
    slots = slots[joined.rows[slots] >= 0]
    usable = joined.unbroken[slots - 1] >= ensemble.needed
    if not (origins := slots[usable]).size:
        raise tl.UsageError(
            f"No row from {start} on has {ensemble.needed} unbroken steps before it and {horizon} "
            f"from it on. The last row is {joined.rows.max()}. "
            "Choose another start, or give more rows."
        )
    if not usable.all():
        reason = f"fewer than {ensemble.needed} unbroken steps come before"
        notes.append(f"No forecast starts at {list_rows(joined.rows[slots[~usable]])}: {reason}.")
    if (seen := origins[joined.laid(list(map(recipe.has_seen, tracks)))[origins]]).size:
        notes.append(
            f"The model was trained or validated on the times of {list_rows(joined.rows[seen])}, "
            "so these errors are too hopeful. Train on earlier rows, or start later."
        )
    actual = joined.observed[joined.ahead(origins)]
    if not (known := ~np.isnan(actual)).any():
        raise tl.UsageError(f"There are no values from row {start} on to compare forecasts with.")
    if not known.all():
        notes.append(f"{(~known).sum():,} forecast steps have no actual value: left out.")
    forecasts = ensemble.forecast(joined, origins)
    times = joined.laid([track.times for track in tracks])[joined.ahead(origins)]
    result = _result(ensemble, joined, origins, forecasts, times, known, notes)
    return Backtest(
        **attrs.asdict(result, recurse=False),
        origin=joined.rows[origins].repeat(known.sum(axis=1)),
        actual=actual[known],
        errors=joined.errors(forecasts, origins, joined.firsts(origins)),
    )


def _result(
    ensemble: Trained,
    joined: Joined,
    origins: tl.Array,
    forecasts: Forecasts,
    times: tl.Array,
    kept: tl.Array,
    notes: list[str],
) -> Forecast:
    """Return the entries that are `kept`. That and the tracks' `times` are (origins, horizon)."""
    recipe, tracks, (which, steps) = ensemble.recipe, joined.tracks, np.nonzero(kept)
    owners, unfamiliar = joined.owners(origins)[which], Notes()
    for track in tracks if recipe.categories else ():
        new = (recipe.columns(track).T == UNKNOWN_TEXT)[len(recipe.numbers) :] & (track.rows >= 0)
        for name, slots in zip(recipe.categories, new, strict=True):
            problem = f"Column {name!r} has a rare or new text in"
            unfamiliar.add(problem, track.rows[slots], "the training mean stands in")
    tell(notes := notes + ensemble.notes(joined, origins) + unfamiliar.sentences())
    parts = np.split(times[kept], np.searchsorted(owners, range(1, len(tracks))))
    utc, local = list(map(to_utc, parts, [track.zone for track in tracks])), None
    if times.dtype.kind == "M" and any(homes := [track.home for track in tracks]):
        local = np.concatenate(list(map(to_local, utc, homes)))
    bounds = zip(ensemble.settings.quantiles, forecasts["quantiles"], strict=True)
    return Forecast(
        np.array([track.name for track in tracks], object)[owners],
        steps + 1,
        None if recipe.clock.unit == "row" else np.concatenate(utc),
        forecasts["model"][kept],
        {level: bound[kept] for level, bound in bounds},
        notes,
        local_time=local,
        on_local_calendar=local is not None
        and any([recipe.clock.local, *(t.zone for t in tracks)]),
    )


def validate(ensemble: Trained, tracks: Sequence[Track]) -> Errors:
    """Return the errors from each track's split on, wherever the ensemble can forecast."""
    joined = Joined(tracks, ensemble.recipe, ensemble.settings)
    split = Holdout.at(joined, [track.split(ensemble.settings) for track in tracks])
    usable = joined.history(split.validation) >= ensemble.needed
    return attrs.evolve(split, validation=split.validation[usable]).errors(ensemble.forecast)


def _check_future(track: Track, ensemble: Trained) -> None:
    """Refuse a track that lacks a column known in advance at one of the steps to forecast."""
    columns, end, times = ensemble.settings.future, track.end(), track.following
    zone = " UTC" if track.home is not None and track.zone is None else ""
    for name in columns:
        given = track.covariates[name][end : end + len(times)]
        missing = np.ones(len(times), bool)
        missing[: len(given)] = given == "" if given.dtype.kind == "O" else np.isnan(given)
        if missing.any():
            needed = [time + zone for time in spell(times)]
            raise tl.UsageError(
                f"The forecast of {_label(track)} needs {', '.join(map(repr, columns))} for the "
                f"{len(times)} steps from {needed[0]} to {needed[-1]}, but {name!r} is missing for "
                f"{missing.sum()} of them, first at {needed[missing.argmax()]}. Add those rows "
                "after the last value, with the target left empty."
            )


def _label(track: Track) -> str:
    return f"series {track.name!r}" if track.name else "the series"


def _too_short(track: Track, window: int) -> str | None:
    """Say why no window ends at the track's last value, if none does."""
    end = track.end()
    unbroken = end - 1 - np.flatnonzero(np.isnan(track.filled[:end])).max(initial=-1)
    if unbroken >= window:
        return None
    if not end:
        return f"There is no value in {_label(track)}."
    problem = f"A forecast needs the latest {window} steps, but {_label(track)} has {unbroken}"
    if unbroken == end:
        return f"{problem}. Give more rows, or train with a shorter window."
    return (
        f"{problem} since the gap before data row {track.rows[end - unbroken]}. "
        "Fill the gap, or raise max_gap (--max-gap)."
    )


def _first_slots(tracks: Sequence[Track], start: int) -> list[int]:
    """Return the slot at which each track's backtest starts.

    That is the slot of data row `start`. A track without that row starts at the row's time.
    """
    # The row itself may have been left out, as a repeat. Then the next one stands for it.
    rows = np.concatenate([track.rows for track in tracks])
    row = min(rows[rows >= start].tolist(), default=start)
    own = [track.times[track.rows == row] for track in tracks]
    if not (shared := np.concatenate(own)).size:
        return [len(track) for track in tracks]
    return [
        int(np.searchsorted(track.times, (time if time.size else shared)[0]))
        for track, time in zip(tracks, own, strict=True)
    ]
