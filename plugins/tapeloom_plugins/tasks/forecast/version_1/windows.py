"""The scalers of whole series, and the windows that are cut from the scaled series."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.recipe import Recipe, scaler
from tapeloom_plugins.tasks.forecast.settings import Settings

_RECURRENT_STEPS = 28
_FURTHEST = 1e6  # In standard deviations. A wilder value could overflow the network's float32.


@attrs.frozen(eq=False, kw_only=True)
class ScalingRecipe(Recipe):
    """A recipe that also scales each series.

    Attributes:
        scalers: The mean and deviation of each series.
        anchor: How many of the latest values make the level, which a forecast departs from.
        levels: The lowest and highest scaled value.
    """

    scalers: dict[str, list[float]]
    anchor: int
    levels: list[float]

    def scaling(self, tracks: Sequence[Track], settings: Settings) -> "ScalingRecipe":
        """Return a recipe that also covers these tracks. A known series keeps its scaler."""
        scalers, levels = dict(self.scalers), list(self.levels)
        for track in tracks:
            values = track.observed[: track.split(settings)]
            if (values := values[~np.isnan(values)]).size:
                mean, deviation = scalers.setdefault(track.name, scaler(values))
                levels += [float(end - mean) / deviation for end in (values.min(), values.max())]
        recipe = attrs.evolve(self, scalers=scalers, levels=[min(levels), max(levels)])
        return recipe.extended(tracks)


class Windows(Joined):
    """The scaled tracks, from which model inputs are cut.

    Attributes:
        values: The filled and scaled values, (slots,).
        past: A view whose row `origin - window` is the window before that origin.
    """

    recipe: ScalingRecipe

    def __init__(
        self, tracks: Sequence[Track], recipe: ScalingRecipe, horizon: int, known: Sequence[int]
    ) -> None:
        """Scale the tracks. One that is new to the recipe is scaled by its first `known` slots."""
        super().__init__(tracks, recipe, horizon)
        self._scalers = np.array(
            [
                recipe.scalers.get(track.name) or scaler(track.observed[:end])
                for track, end in zip(tracks, known, strict=True)
            ]
        )
        self.values = np.concatenate(
            [
                (t.filled - mean) / size
                for t, (mean, size) in zip(tracks, self._scalers, strict=True)
            ]
        )
        self.past = sliding_window_view(self.values, recipe.window)

    def _level(self, origins: tl.Array) -> tl.Array:
        window, anchor = self.recipe.window, self.recipe.anchor
        level: tl.Array = self.past[origins - window, -anchor:].mean(axis=1, keepdims=True)
        return level

    def _gather(self, origins: tl.Array) -> tuple[tl.Array, tl.Array]:
        """Return each window minus its level, and its context: the level and the calendar."""
        level = self._level(origins)
        # Models extrapolate badly, so a level beyond those of training is shown as the nearest.
        lowest, highest = self.recipe.levels
        context = np.hstack([level.clip(lowest, highest), self.calendar[origins - 1]])
        return self.past[origins - self.recipe.window] - level, context

    def network_inputs(self, origins: tl.Array) -> dict[str, tl.Array]:
        """Return the network's `history` and `context` for these origins.

        A long window is folded so that the LSTM takes few steps: each step reads several
        neighbouring values, and the covariates of the last of them.
        """
        past, context = self._gather(origins)
        past = past.clip(-_FURTHEST, _FURTHEST)
        fold = math.ceil(self.recipe.window / _RECURRENT_STEPS)
        folded = np.pad(past, ((0, 0), (-past.shape[1] % fold, 0))).reshape(len(past), -1, fold)
        ends = origins[:, None] - 1 - fold * np.arange(folded.shape[1])[::-1]
        history = np.concatenate([folded, self.covariates[ends]], axis=2, dtype="float32")
        return {"history": history, "context": context.astype("float32")}

    def ridge_inputs(self, origins: tl.Array) -> tl.Array:
        """Return the window, the context, the latest covariates and a 1, side by side."""
        ones = np.ones((len(origins), 1))
        return np.hstack([*self._gather(origins), self.covariates[origins - 1], ones])

    def targets(self, origins: tl.Array) -> tl.Array:
        """Return the scaled departures from the level, (origins, horizon)."""
        departures: tl.Array = self.values[self.ahead(origins)] - self._level(origins)
        return departures

    def baselines(self, origins: tl.Array) -> dict[str, tl.Array]:
        """Return the departures if the last value or the last season were to repeat."""
        level, last = self._level(origins), self.values[origins - 1, None]
        season, first = self.recipe.season, self.starts[self.owners(origins), None]
        slots = origins[:, None] - season + np.arange(self.horizon) % season
        seasonal = np.where(slots >= first, self.values[np.maximum(slots, 0)], np.nan)
        return {
            "last_value": np.repeat(last - level, self.horizon, axis=1),
            "seasonal": np.where(np.isnan(seasonal), last, seasonal) - level,
        }

    def restore(self, origins: tl.Array, departures: tl.Array) -> tl.Array:
        """Return departures, (..., origins, horizon), in the original units."""
        mean, deviation = self._scalers[self.owners(origins)].T[:, :, None]
        restored: tl.Array = (departures + self._level(origins)) * deviation + mean
        return restored

    def digest(self) -> str:
        """Return a hash of everything that a batch is made from."""
        digest = hashlib.sha256(self._scalers.tobytes())
        for array in (self.observed, self.covariates, self.calendar):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]


@attrs.frozen(eq=False)
class Pairs(tl.Source):
    """Batches of windows and what followed them. Filled values are inputs but never targets."""

    windows: Windows
    origins: tl.Array
    outputs: Sequence[str]
    batch_size: int

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        windows, order, size = self.windows, random.permutation(self.origins), self.batch_size
        for first in range(start * size, len(order), size):
            origins = order[first : first + size]
            targets = windows.targets(origins).clip(-_FURTHEST, _FURTHEST)
            yield tl.Batch(
                windows.network_inputs(origins),
                dict.fromkeys(self.outputs, targets.astype("float32")),
                mask=~np.isnan(windows.observed[windows.ahead(origins)]),
            )

    def identity(self) -> dict[str, Any]:
        recipe = self.windows.recipe
        return {
            "contents": self.windows.digest(),
            "pairs": len(self.origins),
            "window": recipe.window,
            "anchor": recipe.anchor,
        }
