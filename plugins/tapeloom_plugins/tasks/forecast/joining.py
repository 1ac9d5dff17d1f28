"""Many tracks as one array, so that a batch is gathered from all of them at once."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import DAY, Clock, calendar
from tapeloom_plugins.tasks.forecast.outliers import spikes
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import LABELS, Errors
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.windows import Slots, Windows

_CHUNK, _WORST = 512, 5
# The year is 52 weeks, so that the days of the week agree.
_LONGER_SEASONS = {"last_day": 1, "last_week": 7, "last_year": 364}

Forecasts = dict[str, tl.Array]


class Joined:
    """Tracks laid end to end. Slots and origins here are indices into the joined arrays.

    A horizon of empty slots follows each track, so that no window or horizon reaches another.

    Attributes:
        starts: Each track's first slot.
        observed: The values as they were given, (slots,).
        rows: The row that each slot came from, or -1.
        unbroken: How many values in a row end at each slot.
        first_negatives: Each track's first slot below 0, or else the one after its last.
    """

    def __init__(self, tracks: Sequence[Track], recipe: Recipe, settings: Settings) -> None:
        self.tracks, self.recipe, self.horizon = tracks, recipe, settings.horizon
        lengths = np.array([len(track) for track in tracks])
        self.starts = recipe.reach + np.cumsum([0, *lengths[:-1] + self.horizon])
        runs = np.append(recipe.reach, [(length, self.horizon) for length in lengths])
        self._own = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        self.observed = self.laid([track.observed for track in tracks], np.nan)
        self.rows = self.laid([track.rows for track in tracks], -1)
        filled = self.laid([track.filled for track in tracks], np.nan)
        every = np.arange(len(filled))
        self.unbroken = every - np.maximum.accumulate(every * np.isnan(filled))
        self.first_negatives = self.starts + [np.append(t.observed < 0, 1).argmax() for t in tracks]
        shifts = None
        if recipe.realigns:
            offsets = np.concatenate([t.utc_offsets for t in tracks]) / np.timedelta64(1, "s")
            shifts = np.pad(offsets // recipe.clock.size, (recipe.reach, 0)).astype("int64")
        covariates = self.laid([recipe.encode(recipe.columns(track)) for track in tracks])
        dates = self.laid([calendar(track.local_times, recipe.cycles) for track in tracks])
        self.slots = Slots(recipe, settings, filled, covariates, dates, shifts)

    def laid(self, arrays: Sequence[tl.Array], empty: float | None = None) -> tl.Array:
        """Join an array for each track. The slots between hold `empty`, or the last element."""
        laid: tl.Array = np.concatenate(arrays)[(self._own.cumsum() - 1).clip(0)]
        return laid if empty is None else np.where(self._own, laid, empty)

    def owners(self, origins: tl.Array) -> tl.Array:
        """Return the index of each origin's track."""
        return np.searchsorted(self.starts, origins, "right") - 1

    def firsts(self, origins: tl.Array) -> tl.Array:
        """Return each track's first among these sorted origins, or else its start."""
        firsts: tl.Array = self.starts.copy()
        owners, places = np.unique(self.owners(origins), return_index=True)
        firsts[owners] = origins[places]
        return firsts

    def history(self, origins: tl.Array) -> tl.Array:
        """Return how many slots of each origin's window hold a value."""
        history: tl.Array = np.minimum(self.unbroken[origins - 1], self.recipe.window)
        return history

    def ahead(self, origins: tl.Array) -> tl.Array:
        """Return the slots that are forecast, (origins, horizon)."""
        return origins[:, None] + np.arange(self.horizon)

    def windows(self, origins: tl.Array, size: int = _CHUNK) -> Iterator[Windows]:
        """Yield the windows before these origins, in batches that are small enough to gather."""
        for start in range(0, len(origins), size):
            batch = origins[start : start + size]
            yield Windows(self.slots, batch, self.unbroken[batch - 1])

    def over(self, origins: tl.Array, forecast: Callable[[Windows], Forecasts]) -> Forecasts:
        """Join the arrays, (..., origins, any), that `forecast` gives for each batch."""
        pieces = list(map(forecast, self.windows(origins)))
        names = list(pieces[0])
        return {name: np.concatenate([p.pop(name) for p in pieces], axis=-2) for name in names}

    def targets(self, windows: Windows, stops: tl.Array) -> tl.Array:
        """Return what to learn, (origins, horizon), with NaN from each track's stop on."""
        slots, stops = windows.ahead(), stops[self.owners(windows.origins)]
        inside = np.maximum(slots, windows.origins + np.arange(self.horizon)) < stops
        return np.where(inside, self._learnable[slots], np.nan)

    @functools.cached_property
    def _learnable(self) -> tl.Array:
        """The observed values without spikes, unless what is known in advance may explain them."""
        if self.slots.settings.future or not self.recipe.drops_outliers:
            return self.observed
        wild = self.laid([spikes(track, self.recipe.window) for track in self.tracks])
        return np.where(wild, np.nan, self.observed)

    def digest(self) -> str:
        """Return a hash of everything that a batch is made from. A resumed run compares it."""
        digest = hashlib.sha256(np.cumsum([0, *map(len, self.tracks)])[:-1].tobytes())
        for array in (self.observed, self.slots.filled, self.slots.covariates, self.slots.calendar):
            digest.update(array[self._own].tobytes())
        return digest.hexdigest()[:16]

    def _longer_seasons(self, origins: tl.Array, otherwise: tl.Array) -> Forecasts:
        """Return the forecasts that repeat the last day, week or year, where that is no season.

        They go by the time, so gaps and closed days move nothing. `otherwise` fills what they lack.
        """
        clock, forecasts = self.recipe.clock, {}
        if clock.unit not in ("second", "weekday") or clock.calendars:
            return {}
        daily = len(clock.openings) / 7 or DAY / clock.seconds
        for name, days in _LONGER_SEASONS.items():
            if days * daily < 1.5 * self.recipe.season or (days > 7 and not clock.counts_days):
                continue
            pairs = zip(self.starts, self.tracks, strict=True)
            back = self.laid([_earlier(track, days, clock, start) for start, track in pairs])
            slots = self.ahead(origins)
            while (unseen := slots >= origins[:, None]).any():
                slots = np.where(unseen, back[slots], slots)
            usable = (slots >= 0) & ~np.isnan(self.slots.filled[slots])
            if 2 * usable.sum() > usable.size:
                forecasts[name] = np.where(usable, self.slots.filled[slots], otherwise)
        return forecasts

    def naive_errors(self, stops: tl.Array) -> tl.Array:
        """Return MASE's divisor for each track: its mean change over a season, before its stop.

        It is 0 for a track that never changes. One shorter than a season uses single steps.
        """
        errors = np.zeros(len(self.tracks))
        for place, (start, stop) in enumerate(zip(self.starts, stops, strict=True)):
            values = self.observed[start:stop]
            lag = self.recipe.season if len(values) > self.recipe.season else 1
            changes = np.abs(values[lag:] - values[:-lag])
            errors[place] = np.nansum(changes) / max(1, np.isfinite(changes).sum())
        return errors

    def errors(self, forecasts: Forecasts, origins: tl.Array, stops: tl.Array) -> Errors:
        """Measure forecasts from these origins. MASE is scaled by the slots before `stops`."""
        actual, owners = self.observed[self.ahead(origins)], self.owners(origins)
        forecasts = forecasts | self._longer_seasons(origins, forecasts["seasonal"])
        counts = np.bincount(owners, (~np.isnan(actual)).sum(axis=1), len(self.tracks))
        totals, count = counts * self.naive_errors(stops), counts.sum() or np.nan
        scored = np.flatnonzero(totals * (len(self.tracks) > 1))
        errors = Errors({}, {})
        for name in (name for name in LABELS if name in forecasts):
            misses = np.where(np.isnan(actual), 0, np.abs(forecasts[name] - actual))
            errors.mae[name] = float(misses.sum() / count)
            errors.rmse[name] = float(np.sqrt(np.square(misses).sum() / count))
            if scored.size:
                each = np.bincount(owners, misses.sum(axis=1))[scored] / totals[scored]
                errors.mase[name] = float(each.mean())
                for place in np.argsort(-each, kind="stable")[: _WORST * (name == "model")]:
                    errors.worst[self.tracks[scored[place]].name] = float(each[place])
        return errors


def _earlier(track: Track, days: int, clock: Clock, start: int) -> tl.Array:
    """Return the joined slot whose local time is that many days before each slot's, or -1."""
    seconds = (track.local_times - track.times[0]) / np.timedelta64(1, "s")
    wanted = seconds - days * DAY
    found = np.searchsorted(np.maximum.accumulate(seconds), wanted - clock.seconds / 2)
    return np.where(np.abs(seconds[found] - wanted) <= clock.seconds / 2, start + found, -1)
