"""The network and the ridge together, and their saved form."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Picklable
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.joining import chunks
from tapeloom_plugins.tasks.forecast.results import Errors, Evaluation
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.version_1.windows import ScalingRecipe, Windows

VERSION = 1
# The forecast is usually the average of the network and the ridge, which is the safer bet. One of
# them is used alone only if its validation error is below this fraction of that average's error.
_CLEARLY_BETTER = 0.9


def build_network(example: dict[str, tl.Array], settings: Settings, **options: Any) -> tl.Model:
    """Return the network: an LSTM, a hidden layer, and a head for each output.

    The hidden layer reads the LSTM's last state together with the context.
    """
    history, context = (tl.Input(k, ("batch", *array.shape[1:])) for k, array in example.items())
    state = tl.layers.LSTM(settings.units, return_sequences=False)(history, name="rnn")
    joined = tl.layers.Concatenate()(state, context, name="join")
    hidden = tl.layers.Dense(2 * settings.units, activation="relu")(joined, name="hidden")
    outputs = {"prediction": tl.layers.Dense(settings.horizon)(hidden, name="head")}
    for place in range(len(settings.quantiles)):
        name = f"quantile_{place}"
        outputs[name] = tl.layers.Dense(settings.horizon)(hidden, name=f"{name}_head")
    return tl.Model([history, context], outputs, **options)


@attrs.frozen(eq=False)
class Ensemble(Picklable):
    """Everything that a forecast needs.

    Attributes:
        network: The recurrent part.
        settings: The user's choices.
        recipe: How data is scaled.
        ridge: The linear part's weights, (features, horizon).
        network_share: The network's weight in the forecast.
        shifts: What validation added to each quantile, in scaled units.
        evaluation: The errors when training last ended.
    """

    network: tl.Model
    settings: Settings
    recipe: ScalingRecipe
    ridge: tl.Array
    network_share: float = 0.5
    shifts: list[float] = attrs.Factory(list)
    evaluation: Evaluation | None = None

    @property
    def needed(self) -> int:
        """How many unbroken steps must come before an origin."""
        return self.recipe.window

    def windows(self, tracks: Sequence[Track], known: Sequence[int]) -> Windows:
        """Return the tracks' windows. A new series is scaled by its first `known` slots."""
        return Windows(tracks, self.recipe, self.settings.horizon, known)

    def notes(self, windows: Windows, origins: tl.Array) -> list[str]:
        """Name the series that training did not see."""
        new = [track.name for track in windows.tracks if track.name not in self.recipe.scalers]
        note = f"Not seen in training, so scaled by their own past: series {new!r:.200}."
        return [note] if new else []

    def departures(self, windows: Windows, origins: tl.Array) -> dict[str, tl.Array]:
        """Return scaled forecasts, (origins, horizon), by name, and the stacked `quantiles`."""
        outputs = self.network.predict(windows.network_inputs(origins))
        network, *heads = outputs.values() if isinstance(outputs, dict) else [outputs]
        ridge = windows.ridge_inputs(origins) @ self.ridge
        model = self.network_share * network + (1 - self.network_share) * ridge
        quantiles = np.reshape(heads, (len(heads), *model.shape)) + (model - network)
        if self.shifts:
            quantiles += np.reshape(self.shifts, (-1, 1, 1))
        parts = {"model": model, "network": network, "ridge": ridge}
        return parts | windows.baselines(origins) | {"quantiles": np.sort(quantiles, axis=0)}

    def forecast(
        self, windows: Windows, origins: tl.Array, *, scaled: bool = False
    ) -> dict[str, tl.Array]:
        """Return `departures` for any number of origins, in the original units unless `scaled`."""
        pieces: dict[str, list[tl.Array]] = {}
        for chunk in chunks(origins):
            for name, piece in self.departures(windows, chunk).items():
                pieces.setdefault(name, []).append(
                    piece if scaled else windows.restore(chunk, piece)
                )
        return {name: np.concatenate(pieces.pop(name), axis=-2) for name in list(pieces)}

    def calibrated(self, windows: Windows, origins: tl.Array) -> "Ensemble":
        """Return a copy that is tuned on these validation origins.

        It uses the network, the ridge or their average, by their errors. Each quantile is then
        shifted until the intended share of the actual values lies below it.
        """
        even = attrs.evolve(self, network_share=0.5, shifts=[])
        mae = Errors.measure(even.forecast(windows, origins), windows.actual(origins)).mae
        errors = {0.5: _CLEARLY_BETTER * mae["model"], 0.0: mae["ridge"], 1.0: mae["network"]}
        chosen = attrs.evolve(even, network_share=min(errors, key=errors.__getitem__))
        if not self.settings.quantiles:
            return chosen
        known = ~np.isnan(windows.observed[windows.ahead(origins)])
        misses = (
            windows.targets(origins) - chosen.forecast(windows, origins, scaled=True)["quantiles"]
        )
        levels = zip(misses, self.settings.quantiles, strict=True)
        return attrs.evolve(chosen, shifts=[float(np.quantile(m[known], q)) for m, q in levels])

    def describe(self) -> dict[str, Any]:
        """Return all but the network, for `metadata["forecast"]`."""
        fields = attrs.fields(Ensemble)
        return {"version": VERSION} | attrs.asdict(
            self, filter=attrs.filters.exclude(fields.network)
        )

    @classmethod
    def from_model(cls, model: tl.Model) -> "Ensemble":
        """Undo `describe`."""
        saved = model.metadata["forecast"]
        return cls(
            model,
            Settings(**saved["settings"]),
            ScalingRecipe.from_plain(saved["recipe"]),
            np.asarray(saved["ridge"]),
            saved["network_share"],
            saved["shifts"],
            saved["evaluation"] and Evaluation(**saved["evaluation"]),
        )
