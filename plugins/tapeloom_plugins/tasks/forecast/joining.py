"""Many tracks as one array, so that a batch is gathered from all of them at once."""

from collections.abc import Iterator, Sequence

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import DAY, Clock
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import LABELS, Errors

_CHUNK, _WORST = 512, 5
# The year is 52 weeks, so that the days of the week agree.
_LONGER_SEASONS = {"last_day": 1, "last_week": 7, "last_year": 364}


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
        offsets = np.concatenate([track.utc_offsets for track in tracks]) / np.timedelta64(1, "s")
        self._offsets = (offsets // recipe.clock.size).astype("int64") if recipe.realigns else None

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

    def _moves(self, origins: tl.Array, slots: tl.Array) -> tl.Array | int:
        """Return by how many steps the clocks moved forward from before the origin to `slots`."""
        if self._offsets is None:
            return 0
        padding = self.horizon * self.owners(origins)[:, None]  # Each track's offsets run on.
        moves: tl.Array = (
            self._offsets[slots + padding] - self._offsets[origins[:, None] - 1 + padding]
        )
        return moves

    def aligned(self, origins: tl.Array, slots: tl.Array) -> tl.Array:
        """Return what would be in `slots`, (origins, any), if the clocks had never changed.

        The models read and forecast such even days. No slot crosses its origin or a gap.
        """
        if self._offsets is None:
            return slots
        moved, starts = slots - self._moves(origins, slots), origins[:, None]
        first = np.minimum(starts - self._unbroken[starts - 1], slots)
        last = np.minimum(starts + self.horizon, self._stops[self.owners(origins), None]) - 1
        return np.where(slots < starts, moved.clip(first, starts - 1), moved.clip(starts, last))

    def on_real_steps(self, origins: tl.Array, forecasts: tl.Array) -> tl.Array:
        """Undo `aligned` for forecasts, (..., origins, horizon).

        When the clocks go forward, the last steps lie beyond them, and follow the last season.
        """
        if self._offsets is None:
            return forecasts
        steps = np.arange(self.horizon)
        steps = steps + self._moves(origins, origins[:, None] + steps)
        within, season = steps.clip(0, self.horizon - 1), self.recipe.season
        beyond = self._repeated(origins, steps, season) - self._repeated(origins, within, season)
        moved: tl.Array = forecasts[..., np.arange(len(origins))[:, None], within] + beyond
        return moved

    def _repeated(self, origins: tl.Array, steps: tl.Array, season: int) -> tl.Array:
        """Return the last season's values for these steps, or the last value if it has a gap."""
        slots = self.aligned(origins, (origins[:, None] - season + steps % season).clip(0))
        complete = self._unbroken[origins - 1, None] >= season
        return np.where(complete, self._filled[slots], self._filled[origins - 1, None])

    def actual(self, origins: tl.Array) -> tl.Array:
        """Return what was observed, (origins, horizon), with NaN beyond each track's end."""
        room = self._stops[self.owners(origins)] - origins
        inside = np.arange(self.horizon) < room[:, None]
        return np.where(inside, self.observed[self.ahead(origins)], np.nan)

    def baselines(self, origins: tl.Array) -> dict[str, tl.Array]:
        """Return the forecasts that repeat the last value, and the last season if it has no gap."""
        steps = np.arange(self.horizon)
        return {
            "last_value": self._repeated(origins, steps, 1),
            "seasonal": self._repeated(origins, steps, self.recipe.season),
        }

    def _longer_seasons(self, origins: tl.Array, otherwise: tl.Array) -> dict[str, tl.Array]:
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
            back = np.concatenate([_earlier(track, days, clock, start) for start, track in pairs])
            slots = self.ahead(origins)
            while (unseen := slots >= origins[:, None]).any():
                slots = np.where(unseen, back[slots], slots)
            usable = (slots >= 0) & ~np.isnan(self._filled[slots])
            if 2 * usable.sum() > usable.size:
                forecasts[name] = np.where(usable, self._filled[slots], otherwise)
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

    def errors(self, forecasts: dict[str, tl.Array], origins: tl.Array, stops: tl.Array) -> Errors:
        """Measure forecasts from these origins. MASE is scaled by the slots before `stops`."""
        actual, owners = self.actual(origins), self.owners(origins)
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
