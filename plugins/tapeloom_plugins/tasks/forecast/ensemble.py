"""The network and the ridge together, and their saved form."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.forecast.cleaning import Notes
from tapeloom_plugins.tasks.forecast.joining import Forecasts, Joined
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
# A few validation values flatter the weights and the blend that they chose, and say little of skew.
# So quantiles lean to a wider, symmetric interval, which counts as much as this many values.
_PRIOR_VALUES, _PRIOR_WIDTH = 25, 1.5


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

    def forecast(self, joined: Joined, origins: tl.Array) -> Forecasts:
        """Return forecasts, (origins, horizon), by name, and the stacked `quantiles`."""
        names = set(self.negative)
        was_signed = [track.name in names for track in joined.tracks]
        signed_after = np.where(was_signed, 0, joined.first_negatives)

        def batch(windows: Windows) -> Forecasts:
            signed = windows.origins > signed_after[joined.owners(windows.origins)]
            return self.bounded(windows, self._outputs(windows), signed)

        forecasts = joined.over(origins, batch)
        forecasts["quantiles"].sort(axis=0)
        return forecasts

    def _outputs(self, windows: Windows) -> list[tl.Array]:
        outputs = self.network.predict(windows.network_inputs())
        return list(outputs.values()) if isinstance(outputs, dict) else [outputs]

    def bounded(self, windows: Windows, outputs: Sequence[tl.Array], signed: tl.Array) -> Forecasts:
        """Return the forecasts, given the network's outputs. A whole-task file traces this.

        Only those of the `signed` origins, (origins, 1), may be negative.
        """
        forecasts = self._unbounded(windows, outputs)
        if self.brackets:
            levels, model = np.reshape(self.settings.quantiles, (-1, 1, 1)), forecasts["model"]
            low, high = (
                np.where(levels > 0.5, model, -np.inf),
                np.where(levels < 0.5, model, np.inf),
            )
            forecasts["quantiles"] = forecasts["quantiles"].clip(low, high)
        floor = np.where(signed, -np.inf, 0)
        return {name: np.maximum(each, floor) for name, each in forecasts.items()}

    def _unbounded(self, windows: Windows, outputs: Sequence[tl.Array]) -> Forecasts:
        heads = np.stack(outputs).mean(axis=2, dtype="float64")
        parts = {"network": heads[0], "ridge": windows.ridge_inputs() @ self.ridge}
        parts["model"] = _blend(parts, self.network_share)
        forecasts, short = windows.baselines(), windows.history < self.shortest
        for name, part in parts.items():
            learned = windows.level + windows.spread * part
            forecasts[name] = np.where(short, forecasts["seasonal"], learned)
        offsets = heads[1:] - heads[0] + np.reshape(self.shifts or 0.0, (-1, 1, 1))
        forecasts["quantiles"] = forecasts["model"] + windows.spread * offsets
        return {
            name: each if name == "last_value" else windows.on_real_steps(each)
            for name, each in forecasts.items()
        }

    def notes(self, joined: Joined, origins: tl.Array) -> list[str]:
        """Name the series whose forecast from one of these origins is a fallback, and outliers."""
        flat, outliers = [], Notes()
        for windows in joined.windows(origins):
            flat.append(windows.spread[:, 0] == 0)
            rows = joined.rows[windows.behind()]
            far = find_outliers(windows.recorded) & self.recipe.drops_outliers
            for chosen, remedy in (
                (passing(far), "the forecast passes over it"),
                (
                    far & ~passing(far),
                    "nothing follows it, so the forecast takes it for a new level",
                ),
            ):
                outliers.add(
                    "A value is far from all others in", rows[chosen & (rows >= 0)], remedy
                )
        short = joined.history(origins) < self.shortest
        fallbacks = {
            "Too few values in a row for the model, so the fallback repeats the last season, "
            "or else the last value": short,
            "The latest values never change, so the fallback repeats them": np.hstack(flat)
            & ~short,
        }
        notes = []
        for reason, chosen in fallbacks.items():
            owners = np.unique(joined.owners(origins[chosen]))
            if names := [joined.tracks[owner].name for owner in owners]:
                which = f": {len(names):,} series, {names!r:.200}" if any(names) else ""
                notes.append(f"{reason}{which}.")
        return notes + outliers.sentences()

    def calibrated(self, joined: Joined, origins: tl.Array, weights: tl.Array) -> "Ensemble":
        """Return a copy that is tuned on these validation origins, whose errors have `weights`.

        The blend of the network and the ridge is chosen by its error. Each quantile is then
        shifted until the intended share of the actual values lies below it, and widened if those
        values are few.
        """
        actual, plain = joined.observed[joined.ahead(origins)], attrs.evolve(self, shifts=[])
        parts = joined.over(
            origins, lambda w: plain._unbounded(w, plain._outputs(w)) | {"spread": w.spread}
        )
        errors = [
            np.nansum(np.abs(_blend(parts, share) - actual) * weights[:, None]) for share in _SHARES
        ]
        margin, spread = _MARGIN / np.sqrt(len(joined.tracks)), parts["spread"]
        share = float(_SHARES[np.argmin(errors * (1 + 2 * margin * np.abs(_SHARES - 0.5)))])
        usable = ~np.isnan(actual) & (spread > 0)
        unit, shifts = np.where(spread, spread, 1), []
        misses = ((actual - _blend(parts, share)) / unit)[usable]
        offsets = ((parts["quantiles"] - parts["model"]) / unit)[:, usable]
        count = len(np.unique(joined.ahead(origins)[usable]))
        doubt = self.recipe.cautious * _PRIOR_VALUES / (_PRIOR_VALUES + count)
        for offset, level in zip(offsets, self.settings.quantiles, strict=True):
            if misses.size:
                wide = _PRIOR_WIDTH * np.quantile([misses, -misses], level) - offset.mean()
                shifts.append(
                    float(doubt * wide + (1 - doubt) * np.quantile(misses - offset, level))
                )
        return attrs.evolve(self, network_share=share, shifts=shifts)

    def describe(self) -> dict[str, object]:
        """Return all but the network, for `metadata["forecast"]`."""
        without_network = attrs.filters.exclude(attrs.fields(Ensemble).network)
        saved = {"version": VERSION, **attrs.asdict(self, filter=without_network)}
        return saved | {"evaluation": saved["evaluation"] and saved["evaluation"] | {"notes": []}}


def _blend(parts: Forecasts, share: float) -> tl.Array:
    """A part that has no share is left out, and so are its weights from a whole-task file."""
    alone = {0.0: parts["ridge"], 1.0: parts["network"]}
    return alone.get(share, share * parts["network"] + (1 - share) * parts["ridge"])
