"""The scalers of whole series, and the windows that are cut from the scaled series."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.recipe import Recipe, scaler

_RECURRENT_STEPS = 28
_FURTHEST = 1e6  # In standard deviations. A wilder value could overflow the network's float32.


@attrs.frozen(eq=False, kw_only=True)
class ScalingRecipe(Recipe):
    """A recipe that also scales each series.

    Attributes:
        scalers: The mean and deviation of each series.
        anchor: How many of the latest values make the level, which a forecast departs from.
        levels: The lowest and highest scaled value in training.
    """

    scalers: dict[str, list[float]]
    anchor: int
    levels: list[float]


class ScaledTracks(Joined):
    """The scaled tracks. One that is new to the recipe is scaled by its first `known` slots."""

    recipe: ScalingRecipe

    def __init__(
        self, tracks: Sequence[Track], recipe: ScalingRecipe, horizon: int, known: Sequence[int]
    ) -> None:
        super().__init__(tracks, recipe, horizon)
        ends = zip(tracks, known, strict=True)
        scalers = [recipe.scalers.get(t.name) or scaler(t.observed[:end]) for t, end in ends]
        self._scalers = np.repeat(scalers, list(map(len, tracks)), axis=0).T
        mean, deviation = self._scalers
        self._past = sliding_window_view((self._filled - mean) / deviation, recipe.window)

    def _level(self, origins: tl.Array) -> tl.Array:
        window, anchor = self.recipe.window, self.recipe.anchor
        level: tl.Array = self._past[origins - window, -anchor:].mean(axis=1, keepdims=True)
        return level

    def inputs(self, origins: tl.Array) -> tuple[dict[str, tl.Array], tl.Array]:
        """Return the network's inputs and the ridge's.

        A long window is folded so that the LSTM takes few steps: each step reads several
        neighbouring values, and the covariates of the last of them.
        """
        level, fold = self._level(origins), math.ceil(self.recipe.window / _RECURRENT_STEPS)
        past = self._past[origins - self.recipe.window] - level
        lowest, highest = self.recipe.levels
        context = np.hstack([level.clip(lowest, highest), self.calendar[origins - 1]])
        folded = np.pad(past.clip(-_FURTHEST, _FURTHEST), ((0, 0), (-past.shape[1] % fold, 0)))
        folded = folded.reshape(len(past), -1, fold)
        ends = origins[:, None] - 1 - fold * np.arange(folded.shape[1])[::-1]
        history = np.concatenate([folded, self.covariates[ends]], axis=2, dtype="float32")
        linear = np.hstack([past, context, self.covariates[origins - 1], np.ones_like(level)])
        return {"history": history, "context": context.astype("float32")}, linear

    def restore(self, origins: tl.Array, departures: tl.Array) -> tl.Array:
        """Return departures, (..., origins, horizon), in the original units."""
        mean, deviation = self._scalers[:, origins - 1, None]
        restored: tl.Array = (departures + self._level(origins)) * deviation + mean
        return restored
