"""The blend of the LSTM and the ridge."""

import math

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.recipe import scaler
from tapeloom_plugins.tasks.forecast.results import Evaluation
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.version_1.windows import ScalingRecipe
from tapeloom_plugins.tasks.forecast.windows import Windows

_RECURRENT_STEPS = 28
_FURTHEST = 1e6  # In standard deviations. A wilder value could overflow the network's float32.


@attrs.frozen(eq=False)
class Ensemble(Picklable):
    """Has the attributes and methods of today's ensemble that prediction needs."""

    network: tl.Model
    settings: Settings
    recipe: ScalingRecipe
    ridge: tl.Array
    network_share: float = 0.5
    shifts: list[float] = attrs.Factory(list)
    evaluation: Evaluation | None = None

    @property
    def needed(self) -> int:
        return self.recipe.window

    def notes(self, joined: Joined, origins: tl.Array) -> list[str]:
        new = [track.name for track in joined.tracks if track.name not in self.recipe.scalers]
        note = f"Not seen in training, so scaled by their own past: series {new!r:.200}."
        return [note] if new else []

    def forecast(self, joined: Joined, origins: tl.Array) -> dict[str, tl.Array]:
        pasts = zip(joined.tracks, map(slice, joined.starts, joined.firsts(origins)), strict=True)
        known = self.recipe.scalers
        scalers = np.array([known.get(t.name) or scaler(joined.observed[at]) for t, at in pasts])
        return joined.over(
            origins, lambda w: self._blend(w, *scalers.T[:, joined.owners(w.origins)])
        )

    def _blend(self, windows: Windows, mean: tl.Array, deviation: tl.Array) -> dict[str, tl.Array]:
        """Forecast from windows that are scaled as their whole series are.

        A long window is folded so that the LSTM takes few steps: each step reads several
        neighbouring values, and the covariates of the last of them.
        """
        recipe, slots, last = self.recipe, windows.slots, windows.origins[:, 0] - 1
        past, fold = (
            (windows.recorded - mean) / deviation,
            math.ceil(recipe.window / _RECURRENT_STEPS),
        )
        past -= (level := past[:, -recipe.anchor :].mean(axis=1, keepdims=True))
        context = np.hstack([level.clip(*recipe.levels), slots.calendar[last]])
        folded = np.pad(past.clip(-_FURTHEST, _FURTHEST), ((0, 0), (-recipe.window % fold, 0)))
        folded = folded.reshape(len(past), -1, fold)
        ends = last[:, None] - fold * np.arange(folded.shape[1])[::-1]
        history = np.concatenate([folded, slots.covariates[ends]], axis=2, dtype="float32")
        outputs = self.network.predict({"history": history, "context": context.astype("float32")})
        network, *heads = outputs.values() if isinstance(outputs, dict) else [outputs]
        ridge = np.hstack([past, context, slots.covariates[last], np.ones_like(level)]) @ self.ridge
        model = self.network_share * network + (1 - self.network_share) * ridge
        quantiles = np.reshape(heads, (len(heads), *model.shape)) + (model - network)
        quantiles = np.sort(quantiles + np.reshape(self.shifts or 0.0, (-1, 1, 1)), axis=0)
        parts = {"model": model, "network": network, "ridge": ridge, "quantiles": quantiles}
        restored = {name: (part + level) * deviation + mean for name, part in parts.items()}
        return restored | windows.baselines()
