"""The blend of the LSTM and the ridge."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.joining import Joined, chunks
from tapeloom_plugins.tasks.forecast.results import Evaluation
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.version_1.windows import ScaledTracks, ScalingRecipe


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

    def windows(self, tracks: Sequence[Track], known: Sequence[int]) -> ScaledTracks:
        return ScaledTracks(tracks, self.recipe, self.settings.horizon, known)

    def notes(self, windows: Joined, origins: tl.Array) -> list[str]:
        new = [track.name for track in windows.tracks if track.name not in self.recipe.scalers]
        note = f"Not seen in training, so scaled by their own past: series {new!r:.200}."
        return [note] if new else []

    def forecast(self, windows: Joined, origins: tl.Array) -> dict[str, tl.Array]:
        assert isinstance(windows, ScaledTracks)
        pieces = [self._chunk(windows, chunk) for chunk in chunks(origins)]
        joined = {name: np.concatenate([p[name] for p in pieces], axis=-2) for name in pieces[0]}
        return joined | windows.baselines(origins)

    def _chunk(self, windows: ScaledTracks, origins: tl.Array) -> dict[str, tl.Array]:
        inputs, ridge_inputs = windows.inputs(origins)
        outputs, ridge = self.network.predict(inputs), ridge_inputs @ self.ridge
        network, *heads = outputs.values() if isinstance(outputs, dict) else [outputs]
        model = self.network_share * network + (1 - self.network_share) * ridge
        quantiles = np.reshape(heads, (len(heads), *model.shape)) + (model - network)
        quantiles = np.sort(quantiles + np.reshape(self.shifts or 0.0, (-1, 1, 1)), axis=0)
        parts = {"model": model, "network": network, "ridge": ridge, "quantiles": quantiles}
        return {name: windows.restore(origins, part) for name, part in parts.items()}
