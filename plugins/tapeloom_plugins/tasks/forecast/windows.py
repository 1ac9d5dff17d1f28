"""What the models read. Each window is scaled by itself, so it holds nothing of its own future."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.outliers import spikes, without_outliers
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.settings import Settings

_COVARIATE_INPUTS, _COVARIATE_ROWS = 64, 24
_RIDGE_KNOWN_INPUTS = 256
SHARE_MARKS = np.array([0.25, 0.5, 0.75])
ROUNDING = 1e-12  # A spread below this share of the level is only the error of taking a mean.
FURTHEST = 20.0  # In spreads. A lone spike in a flat window would swamp the other inputs.


def fading(recipe: Recipe, settings: Settings) -> tl.Array:
    """Return the factor with which each value of a window enters the network.

    One series has too few pairs to weigh every old value, so those enter smaller.
    """
    lags = np.arange(recipe.window, 0, -1, dtype="float32")
    return lags ** (-0.5 if recipe.unit and not settings.future else 0)


def spans(window: int) -> list[int]:
    """Return the lengths of the window's ends whose means are inputs."""
    return [max(1, window // parts) for parts in (1, 2, 4, 8)]


def covariate_rows(features: int) -> int:
    """Return how many of the latest rows of covariates are inputs: fewer, if they are wide."""
    return min(max(_COVARIATE_INPUTS // max(1, features), 1), _COVARIATE_ROWS)


def ridge_stride(horizon: int, features: int) -> int:
    """Return the distance between the steps whose known values the ridge reads."""
    return 1 + horizon * features // _RIDGE_KNOWN_INPUTS


def known_lags(season: int) -> list[int]:
    """Return how far before a step lie the other known values that bear on it."""
    return sorted({1, 1 + season // 8, 1 + season // 4})


def places_alike(window: int, season: int, horizon: int) -> Iterator[tl.Array]:
    """Yield the places in the window that are whole cycles before each step, (horizon, cycles).

    The first cycle is the season, and the second is seven of them.
    """
    for cycle in (min(season, window), min(7 * season, window)):
        back = cycle * np.arange(1, min(window // cycle, 7) + 1)
        yield window + (np.arange(horizon) % cycle)[:, None] - back


class Scaled(NamedTuple):
    """Windows in their own units.

    Attributes:
        past: (value - level) / spread, (origins, window), with 0 where there is no value.
        level: The mean of the last season, (origins, 1).
        spread: The mean distance from the level, (origins, 1). It is 0 for a flat window.
    """

    past: tl.Array
    level: tl.Array
    spread: tl.Array

    def departures(self, values: tl.Array) -> tl.Array:
        """Return values, (origins, steps), in each window's units."""
        departures: tl.Array = (values - self.level) / np.where(self.spread, self.spread, 1)
        return departures


class Windows(Joined):
    """Cuts model inputs from the tracks. Only a batch of windows is ever gathered.

    A window reaches back to its track's start or to an unfilled gap, and is padded beyond that.
    """

    def __init__(self, tracks: Sequence[Track], recipe: Recipe, settings: Settings) -> None:
        super().__init__(tracks, recipe, settings.horizon)
        self._past = sliding_window_view(np.pad(self._filled, (recipe.window, 0)), recipe.window)
        self._negative = np.concatenate(
            [np.logical_or.accumulate(track.observed < 0) for track in tracks]
        )
        self._fading = fading(recipe, settings)
        self._known = self.covariates[:, np.isin(recipe.encoded_names(), settings.future)]
        self._targets = self.observed
        if recipe.drops_outliers and not settings.future:  # What is known may explain a spike.
            wild = np.concatenate([spikes(track, recipe.window) for track in tracks])
            self._targets = np.where(wild, np.nan, self.observed)

    def history(self, origins: tl.Array) -> tl.Array:
        """Return how many slots of each origin's window hold a value."""
        history: tl.Array = np.minimum(self._unbroken[origins - 1], self.recipe.window)
        return history

    def was_negative(self, origins: tl.Array) -> tl.Array:
        """Return whether each origin's track had a negative value before it."""
        negative: tl.Array = self._negative[origins - 1]
        return negative

    def values(self, origins: tl.Array) -> tl.Array:
        """Return the windows as they were recorded, (origins, window), with NaN for no value."""
        lags = np.arange(self.recipe.window, 0, -1)
        past = self._past[origins]
        if self.recipe.realigns:
            past = self._filled[self._within_window(origins, origins[:, None] - lags)]
        return np.where(lags <= self.history(origins)[:, None], past, np.nan)

    def targets(self, origins: tl.Array, stops: tl.Array) -> tl.Array:
        """Return what to learn, (origins, horizon), with NaN from each track's stop on."""
        slots, stops = self.aligned(origins, self.ahead(origins)), stops[self.owners(origins), None]
        inside = np.maximum(slots, origins[:, None] + np.arange(self.horizon)) < stops
        return np.where(inside, self._targets[slots], np.nan)

    def scaled(self, origins: tl.Array) -> Scaled:
        """Return the windows before these origins."""
        window, season = self.recipe.window, self.recipe.season
        history = self.history(origins)[:, None]
        real = np.arange(window) >= window - history
        past = self.values(origins)
        past = np.where(real, without_outliers(past) if self.recipe.drops_outliers else past, 0)
        level = past[:, -season:].sum(axis=1, keepdims=True) / history.clip(1, season)
        past -= level
        past *= real
        spread = np.abs(past).sum(axis=1, keepdims=True) / history.clip(1)
        spread[spread <= ROUNDING * np.abs(level)] = 0
        if window == 1:  # One value has no spread.
            spread[:] = self.recipe.unit
        past /= np.where(spread, spread, np.inf)
        return Scaled(past.clip(-FURTHEST, FURTHEST).astype("float32"), level, spread)

    def network_inputs(self, origins: tl.Array, scaled: Scaled) -> dict[str, tl.Array]:
        """Return `window`, (origins, features), and `steps` if any column is known in advance."""
        inputs = {"window": np.hstack([scaled.past * self._fading, self._context(origins, scaled)])}
        return inputs | ({"steps": self._steps(origins, scaled)} if self._known.shape[1] else {})

    def ridge_inputs(self, origins: tl.Array, scaled: Scaled) -> tl.Array:
        """Return the window, its context, the values known in advance and a 1, side by side."""
        stride = ridge_stride(self.horizon, self._known.shape[1])
        known = self._known[self.aligned(origins, self.ahead(origins))[:, ::stride]].reshape(
            len(origins), -1
        )
        ones = np.ones((len(origins), 1))
        causes = [known, self.calendar[origins - 1], self._latest_covariates(origins)]
        resized = self._gain(scaled) * np.hstack(causes)
        return np.hstack([scaled.past, self._context(origins, scaled), known, resized, ones])

    def _gain(self, scaled: Scaled) -> tl.Array:
        """Return a size that does not follow the window's spread, in units of that spread.

        A covariate times this has an effect of a fixed size, or else in proportion to the level.
        """
        size = self.recipe.unit or np.abs(scaled.level) / 4
        gain: tl.Array = size / np.where(scaled.spread, scaled.spread, np.inf)
        return gain.clip(1 / FURTHEST, FURTHEST)

    def _latest_covariates(self, origins: tl.Array) -> tl.Array:
        """Return the last few rows of covariates side by side."""
        rows = covariate_rows(self.covariates.shape[1])
        slots = self._within_window(origins, origins[:, None] - 1 - np.arange(rows))
        return self.covariates[slots].reshape(len(origins), -1)

    def _context(self, origins: tl.Array, scaled: Scaled) -> tl.Array:
        """Return the window's means, how full it is, its sizes, the date and the covariates."""
        share = self.history(origins)[:, None] / self.recipe.window
        # This tells a small wobble on a high level from counts near zero, in any unit.
        size = scaled.spread + np.abs(scaled.level)
        relative = np.log(scaled.spread / np.where(size, size, 1) + 1e-3) / 2 + 1
        sizes = [relative, np.log(self._gain(scaled))] if self.recipe.unit else [relative]
        lasts = [scaled.past[:, -span:] for span in spans(self.recipe.window)]
        means = np.stack([last.mean(axis=1) for last in lasts], axis=1)
        parts = [means, 1 - share, share < SHARE_MARKS, *sizes, self.calendar[origins - 1]]
        return np.hstack([*parts, self._latest_covariates(origins)], dtype="float32")

    def _steps(self, origins: tl.Array, scaled: Scaled) -> tl.Array:
        """Return what bears on each step of the horizon, (origins, horizon, features).

        That is its date and known values, and the steps like it in the window with their known
        values: from these the network can tell how much a holiday or a hot day changes.
        """
        window, season, steps = self.recipe.window, self.recipe.season, np.arange(self.horizon)
        slots = self.ahead(origins)
        parts = [self.calendar[self.aligned(origins, slots)]]
        for lag in (0, *known_lags(season)):
            parts.append(self._known[self._within_window(origins, slots - lag)])
        for places in places_alike(window, season, self.horizon):
            alike = scaled.past[:, places]
            latest = self._within_window(origins, origins[:, None] - window + places[:, 0])
            summaries = [alike[..., 0], alike.mean(axis=2), alike.max(axis=2), alike.min(axis=2)]
            parts += [np.stack(summaries, axis=2), self._known[latest]]
        recent = self._within_window(origins, origins[:, None] - 1 - np.arange(season))
        zero = scaled.departures(np.zeros(1)).clip(-FURTHEST, FURTHEST) / 4
        last = scaled.past[:, -season:]
        extremes = np.stack([last.min(axis=1), last.max(axis=1)], axis=1)
        shared = np.hstack([self._known[recent].mean(axis=1), extremes, zero])
        parts.append(np.repeat(shared[:, None], self.horizon, axis=1))
        parts.append(np.broadcast_to((steps / self.horizon)[:, None], (*slots.shape, 1)))
        return np.concatenate(parts, axis=2, dtype="float32")

    def _within_window(self, origins: tl.Array, slots: tl.Array) -> tl.Array:
        """Replace slots from before each window's first value with that value's slot."""
        first = origins - self.history(origins).clip(1)
        return self.aligned(origins, np.maximum(slots, first[:, None]))

    def digest(self) -> str:
        """Return a hash of everything that a batch is made from."""
        digest = hashlib.sha256(self.starts.tobytes())
        for array in (self.observed, self._filled, self.covariates, self.calendar):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]
