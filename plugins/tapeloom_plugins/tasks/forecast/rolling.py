"""Forecasting from the end of the data, and from each origin within it."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Notes, Track, clean, list_rows
from tapeloom_plugins.tasks.forecast.clock import spell
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.results import Backtest, Errors, Forecast
from tapeloom_plugins.tasks.forecast.series import Series
from tapeloom_plugins.tasks.forecast.versions import Trained
from tapeloom_plugins.tasks.forecast.zones import to_local, to_utc
from tapeloom_plugins.tasks.shared.notes import tell

_Result = TypeVar("_Result", bound=Forecast)


def predict(ensemble: Trained, many: Sequence[Series], notes: list[str]) -> Forecast:
    """Forecast the steps after each track's last observed value."""
    recipe, horizon = ensemble.recipe, ensemble.settings.horizon
    tracks, repairs = clean(many, recipe.clock, ensemble.settings)
    notes = notes + repairs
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
    times = [to_utc(track.following, track.zone) for track in tracks]
    windows = ensemble.windows(tracks, ends)
    for track in tracks if ensemble.settings.future else ():
        _check_future(track, ensemble)
    origins = windows.starts + ends
    forecasts = ensemble.forecast(windows, origins)
    bounds = zip(ensemble.settings.quantiles, forecasts["quantiles"], strict=True)
    result = Forecast(
        np.repeat(_names(tracks), horizon),
        np.tile(np.arange(1, horizon + 1), len(tracks)),
        None if recipe.clock.unit == "row" else np.concatenate(times),
        forecasts["model"].ravel(),
        {level: bound.ravel() for level, bound in bounds},
        notes,
    )
    return _completed(result, ensemble, windows, origins, np.arange(len(tracks)).repeat(horizon))


def backtest(ensemble: Trained, many: Sequence[Series], notes: list[str], start: int) -> Backtest:
    """Forecast from each row at or after the time of row `start`, using earlier rows only."""
    recipe, horizon = ensemble.recipe, ensemble.settings.horizon
    tracks, repairs = clean(many, recipe.clock, ensemble.settings)
    notes = notes + repairs
    chosen, skipped, seen = [], [], []
    for track, first in zip(tracks, _first_slots(tracks, start), strict=True):
        slots = np.arange(first, len(track) - horizon + 1)
        slots = slots[track.rows[slots] >= 0]
        usable = np.isin(slots, track.origins(ensemble.needed, 0))
        chosen.append(slots[usable])
        skipped.append(track.rows[slots[~usable]])
        seen.append(track.rows[slots[usable & recipe.has_seen(track)[slots]]])
    if not any(map(len, chosen)):
        raise tl.UsageError(
            f"No row from {start} on has {ensemble.needed} unbroken steps before it and {horizon} "
            f"from it on. The last row is {max(track.rows.max() for track in tracks)}. "
            "Choose another start, or give more rows."
        )
    if (rows := np.concatenate(skipped)).size:
        reason = f"fewer than {ensemble.needed} unbroken steps come before"
        notes = [*notes, f"No forecast starts at {list_rows(rows)}: {reason}."]
    if (rows := np.concatenate(seen)).size:
        notes = [
            *notes,
            f"The model was trained or validated on the times of {list_rows(rows)}, so these "
            "errors are too hopeful. Train on earlier rows, or start later.",
        ]
    firsts = [own[0] if own.size else 0 for own in chosen]
    windows = ensemble.windows(tracks, firsts)
    origins = windows.join(chosen)
    slots = windows.ahead(origins)
    actual = windows.observed[slots]
    if not (known := ~np.isnan(actual)).any():
        raise tl.UsageError(f"There are no values from row {start} on to compare forecasts with.")
    if not known.all():
        notes = [*notes, f"{(~known).sum():,} forecast steps have no actual value: left out."]
    forecasts, (which, step) = ensemble.forecast(windows, origins), np.nonzero(known)
    bounds = zip(ensemble.settings.quantiles, forecasts["quantiles"], strict=True)
    times = np.concatenate([to_utc(track.times, track.zone) for track in tracks])
    result = Backtest(
        _names(tracks)[windows.owners(origins)][which],
        step + 1,
        None if recipe.clock.unit == "row" else times[slots[known]],
        forecasts["model"][known],
        {level: bound[known] for level, bound in bounds},
        notes,
        np.concatenate([track.rows for track in tracks])[origins][which],
        actual[known],
        windows.errors(forecasts, origins, windows.starts + firsts),
    )
    return _completed(result, ensemble, windows, origins, windows.owners(origins)[which])


def _completed(
    result: _Result, ensemble: Trained, windows: Joined, origins: tl.Array, owners: tl.Array
) -> _Result:
    """Add the model's notes and the local times. `owners` are the entries' tracks, in order."""
    tracks, unfamiliar = windows.tracks, Notes()
    for (name, shares), track in itertools.product(ensemble.recipe.categories.items(), tracks):
        new = [
            isinstance(text, str) and text not in shares and text != ""
            for text in track.covariates[name]
        ]
        problem = f"Column {name!r} has a rare or new text in"
        unfamiliar.add(problem, track.rows[(track.rows >= 0) & new], "the training mean stands in")
    notes = result.notes + ensemble.notes(windows, origins) + unfamiliar.sentences()
    tell(notes)
    local = None
    if result.time is not None and result.time.dtype.kind == "M" and any(t.home for t in tracks):
        parts = zip(
            tracks,
            np.split(result.time, np.searchsorted(owners, range(1, len(tracks)))),
            strict=True,
        )
        local = np.concatenate([to_local(times, track.home) for track, times in parts])
    on_calendar = local is not None and any(
        [ensemble.recipe.clock.local, *(t.zone for t in tracks)]
    )
    return attrs.evolve(result, notes=notes, local_time=local, on_local_calendar=on_calendar)


def validate(ensemble: Trained, tracks: Sequence[Track]) -> Errors:
    """Return the errors on the slots from each track's split on."""
    splits = [track.split(ensemble.settings) for track in tracks]
    windows = ensemble.windows(tracks, splits)
    origins = windows.join([t.origins(ensemble.needed, windows.horizon) for t in tracks])
    cuts = windows.starts + splits
    if not (origins := origins[origins >= cuts[windows.owners(origins)]]).size:
        return Errors({"model": np.nan}, {"model": np.nan})
    return windows.errors(ensemble.forecast(windows, origins), origins, cuts)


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


def _names(tracks: Sequence[Track]) -> tl.Array:
    return np.array([track.name for track in tracks], object)
