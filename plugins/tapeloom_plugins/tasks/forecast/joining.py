"""Many tracks as one array, so that a batch is gathered from all of them at once."""

from collections.abc import Iterator, Sequence

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import Errors

_CHUNK = 512


class Joined:
    """Tracks laid end to end. Slots and origins here are indices into the joined arrays.

    Attributes:
        starts: Each track's first slot.
        observed: The values as they were given, (slots,).
        covariates: The encoded covariates, (slots, features).
        calendar: The calendar features, (slots, features).
    """

    def __init__(self, tracks: Sequence[Track], recipe: Recipe, horizon: int) -> None:
        self.tracks, self.recipe, self.horizon = tracks, recipe, horizon
        self.starts = np.cumsum([0, *map(len, tracks)])[:-1]
        self.observed = np.concatenate([track.observed for track in tracks])
        self.covariates = np.concatenate([recipe.encode(track) for track in tracks])
        self.calendar = np.concatenate([recipe.calendar(track) for track in tracks])
        self._stops = np.append(self.starts[1:], len(self.observed))
        self._filled = np.concatenate([track.filled for track in tracks])
        slots = np.arange(len(self._filled))
        breaks = np.where(np.isnan(self._filled), slots + 1, 0)
        breaks[self.starts] = np.maximum(breaks[self.starts], self.starts)
        self._unbroken = slots + 1 - np.maximum.accumulate(breaks)

    def join(self, origins: Sequence[tl.Array]) -> tl.Array:
        """Return indices into the joined array, given each track's origins as its own slots."""
        return np.concatenate(
            [own + start for own, start in zip(origins, self.starts, strict=True)]
        )

    def owners(self, origins: tl.Array) -> tl.Array:
        """Return the index of each origin's track. An origin may be one past its track's end."""
        return np.searchsorted(self.starts, origins - 1, "right") - 1

    def ahead(self, origins: tl.Array) -> tl.Array:
        """Return the slots that are forecast, (origins, horizon). A track's last one may repeat."""
        last = self._stops[self.owners(origins), None] - 1
        slots: tl.Array = np.minimum(origins[:, None] + np.arange(self.horizon), last)
        return slots

    def actual(self, origins: tl.Array, stops: tl.Array | None = None) -> tl.Array:
        """Return what was observed, (origins, horizon), with NaN from each track's stop on."""
        room = (self._stops if stops is None else stops)[self.owners(origins)] - origins
        inside = np.arange(self.horizon) < room[:, None]
        return np.where(inside, self.observed[self.ahead(origins)], np.nan)

    def baselines(self, origins: tl.Array) -> dict[str, tl.Array]:
        """Return the forecasts that repeat the last value, and the last season if it has no gap."""
        season, last = self.recipe.season, self._filled[origins - 1, None]
        slots = origins[:, None] - season + np.arange(self.horizon) % season
        complete = self._unbroken[origins - 1, None] >= season
        return {
            "last_value": np.repeat(last, self.horizon, axis=1),
            "seasonal": np.where(complete, self._filled[slots.clip(0)], last),
        }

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

    def errors(self, forecasts: dict[str, tl.Array], origins: tl.Array, stops: tl.Array) -> Errors:
        """Measure forecasts from these origins. MASE is scaled by the slots before `stops`."""
        actual = self.actual(origins)
        errors = Errors.measure(forecasts, actual)
        if len(self.tracks) == 1:
            return errors
        names = [track.name for track in self.tracks]
        divisors = dict(zip(names, self.naive_errors(stops), strict=True))
        return errors.with_mase(forecasts, actual, self.owners(origins), divisors)


def chunks(origins: tl.Array) -> Iterator[tl.Array]:
    """Yield origins in groups whose windows are small enough to gather."""
    return (origins[start : start + _CHUNK] for start in range(0, len(origins), _CHUNK))


def sample(origins: tl.Array, count: int) -> tl.Array:
    """Return a random but repeatable choice of at most `count` origins.

    Evenly spaced ones could all fall on the same hour of the day, and so bias a figure.
    """
    if len(origins) <= count:
        return origins
    return np.sort(np.random.default_rng(0).choice(origins, count, replace=False))
