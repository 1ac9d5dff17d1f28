"""The network and the ridge together, and their saved form."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.cleaning import Notes, Track
from tapeloom_plugins.tasks.forecast.joining import Joined, chunks
from tapeloom_plugins.tasks.forecast.outliers import find_outliers, passing
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import Evaluation
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.windows import Windows

VERSION = 3
_SHARES = np.array([0.5, 0.75, 0.25, 1.0, 0.0])
# An even blend is the safer bet, so one part alone must have an error that is lower by this share.
# It shrinks with the root of the number of series, as the noise in validation does.
_MARGIN = 0.01


@attrs.frozen(eq=False)
class Ensemble(Picklable):
    """Everything that a forecast needs.

    Attributes:
        network: The nonlinear part.
        settings: The user's choices.
        recipe: How data is encoded.
        ridge: The linear part's weights, (features, horizon).
        shortest: The fewest values from which the models learned to forecast. A window with fewer
            repeats its last season, or its last value.
        negative: The series that had a negative value in training.
        network_share: The network's weight in the forecast.
        shifts: What validation added to each quantile, in units of a window's spread.
        evaluation: The errors when training last ended.
        brackets: Whether the quantiles are kept on their own sides of the prediction.
    """

    network: tl.Model
    settings: Settings
    recipe: Recipe
    ridge: tl.Array
    shortest: int
    negative: list[str]
    network_share: float = 0.5
    shifts: list[float] = attrs.Factory(list)
    evaluation: Evaluation | None = None
    brackets: bool = False

    @property
    def needed(self) -> int:
        """How many unbroken steps must come before an origin."""
        return 1

    def windows(self, tracks: Sequence[Track], known: Sequence[int]) -> Windows:
        """Return the tracks' windows. Each is scaled by itself, whatever else is `known`."""
        return Windows(tracks, self.recipe, self.settings)

    def forecast(self, windows: Joined, origins: tl.Array) -> dict[str, tl.Array]:
        """Return forecasts, (origins, horizon), by name, and the stacked `quantiles`."""
        assert isinstance(windows, Windows)
        forecasts = self._unbounded(windows, origins)
        for level, bound in zip(self.settings.quantiles, forecasts["quantiles"], strict=True):
            if self.brackets and level != 0.5:
                (np.minimum if level < 0.5 else np.maximum)(bound, forecasts["model"], out=bound)
        forecasts["quantiles"].sort(axis=0)
        names = set(self.negative)
        signed = np.array([track.name in names for track in windows.tracks])
        signed = signed[windows.owners(origins)] | windows.was_negative(origins)
        floor = np.where(signed, -np.inf, 0)[:, None]
        return {name: np.maximum(each, floor, out=each) for name, each in forecasts.items()}

    def _unbounded(self, windows: Windows, origins: tl.Array) -> dict[str, tl.Array]:
        shape, levels = (len(origins), self.settings.horizon), self.settings.quantiles
        forecasts = windows.baselines(origins)
        forecasts |= {name: np.empty(shape) for name in ("model", "network", "ridge")}
        forecasts["quantiles"] = np.empty((len(levels), *shape))
        shifts = np.reshape(self.shifts or [0.0] * len(levels), (-1, 1, 1))
        for rows in chunks(np.arange(len(origins))):
            chunk = origins[rows]
            scaled, short = windows.scaled(chunk), windows.history(chunk)[:, None] < self.shortest
            outputs = self.network.predict(windows.network_inputs(chunk, scaled))
            outputs = list(outputs.values()) if isinstance(outputs, dict) else [outputs]
            heads = np.mean(outputs, axis=2, dtype="float64")
            parts = {"network": heads[0], "ridge": windows.ridge_inputs(chunk, scaled) @ self.ridge}
            parts["model"] = self._blend(parts, self.network_share)
            for name, part in parts.items():
                learned = scaled.level + scaled.spread * part
                forecasts[name][rows] = np.where(short, forecasts["seasonal"][rows], learned)
            offsets = scaled.spread * (heads[1:] - heads[0] + shifts)
            forecasts["quantiles"][:, rows] = forecasts["model"][rows] + offsets
        return {
            name: each if name == "last_value" else windows.on_real_steps(origins, each)
            for name, each in forecasts.items()
        }

    @staticmethod
    def _blend(parts: dict[str, tl.Array], share: float) -> tl.Array:
        return share * parts["network"] + (1 - share) * parts["ridge"]

    def notes(self, windows: Joined, origins: tl.Array) -> list[str]:
        """Name the series whose forecast from one of these origins is a fallback, and outliers."""
        assert isinstance(windows, Windows)
        short = windows.history(origins) < self.shortest
        flat = (
            np.concatenate([windows.scaled(chunk).spread[:, 0] for chunk in chunks(origins)]) == 0
        )
        fallbacks = {
            "Too few values in a row for the model, so the fallback repeats the last season, "
            "or else the last value": short,
            "The latest values never change, so the fallback repeats them": flat & ~short,
        }
        notes = []
        for reason, chosen in fallbacks.items():
            owners = np.unique(windows.owners(origins[chosen]))
            if names := [windows.tracks[owner].name for owner in owners]:
                which = f": {len(names):,} series, {names!r:.200}" if any(names) else ""
                notes.append(f"{reason}{which}.")
        return notes + (_outlier_notes(windows, origins) if self.recipe.drops_outliers else [])

    def calibrated(self, windows: Windows, origins: tl.Array, weights: tl.Array) -> "Ensemble":
        """Return a copy that is tuned on these validation origins, whose errors have `weights`.

        The blend of the network and the ridge is chosen by its error. Each quantile is then
        shifted until the intended share of the actual values lies below it.
        """
        actual, plain = windows.actual(origins), attrs.evolve(self, shifts=[])
        parts = plain._unbounded(windows, origins)
        errors = [
            np.nansum(np.abs(self._blend(parts, share) - actual) * weights[:, None])
            for share in _SHARES
        ]
        margin = _MARGIN / np.sqrt(len(windows.tracks))
        share = float(_SHARES[np.argmin(errors * (1 + 2 * margin * np.abs(_SHARES - 0.5)))])
        spread = np.concatenate([windows.scaled(chunk).spread for chunk in chunks(origins)])
        usable = ~np.isnan(actual) & (spread > 0)
        bounds = parts["quantiles"] - parts["model"] + self._blend(parts, share)
        misses = ((actual - bounds) / np.where(spread, spread, 1))[:, usable]
        levels = zip(misses, self.settings.quantiles, strict=True)
        shifts = [float(np.quantile(miss, level)) for miss, level in levels if miss.size]
        return attrs.evolve(self, network_share=share, shifts=shifts)

    def describe(self) -> dict[str, object]:
        """Return all but the network, for `metadata["forecast"]`."""
        without_network = attrs.filters.exclude(attrs.fields(Ensemble).network)
        saved = {"version": VERSION, **attrs.asdict(self, filter=without_network)}
        return saved | {"evaluation": saved["evaluation"] and saved["evaluation"] | {"notes": []}}


def _outlier_notes(windows: Windows, origins: tl.Array) -> list[str]:
    rows, notes = np.concatenate([track.rows for track in windows.tracks]), Notes()
    for chunk in chunks(origins):
        far = find_outliers(windows.values(chunk))
        for chosen, remedy in (
            (passing(far), "the forecast passes over it"),
            (far & ~passing(far), "nothing follows it, so the forecast takes it for a new level"),
        ):
            which, places = np.nonzero(chosen)
            slots = windows.aligned(chunk[which], (chunk[which] - far.shape[1] + places)[:, None])
            notes.add("A value is far from all others in", rows[slots][rows[slots] >= 0], remedy)
    return notes.sentences()
