"""Dividing the data into training and validation, and fitting the network and the ridge."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Picklable, Strategy
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import spell
from tapeloom_plugins.tasks.forecast.ensemble import Ensemble
from tapeloom_plugins.tasks.forecast.loss import Quantile
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import Evaluation
from tapeloom_plugins.tasks.forecast.ridge import fit_ridge
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.windows import Pairs, Windows, sample

_BATCH_SIZE = 64
_VALIDATE_EVERY = 50
_PATIENCE = 10
_WATCHED_PAIRS = 2048
_MEASURED_PAIRS = 20_000
_PLOTTED_STEPS = 360


@attrs.frozen
class Pace(Picklable):
    """The first learning rate, and the steps over which it falls."""

    rate: float
    steps: int


FRESH, CONTINUED = Pace(3e-3, 2000), Pace(1e-3, 1000)


@attrs.frozen(eq=False)
class Split(Picklable):
    """The origins to train on and those to validate on, with the windows that they index.

    A training origin's whole horizon lies before its track's split, and a validation origin's lies
    after it, so no value is a target on both sides.
    """

    windows: Windows
    training: tl.Array
    validation: tl.Array
    notes: list[str]

    @classmethod
    def of(
        cls, tracks: Sequence[Track], recipe: Recipe, settings: Settings, notes: list[str]
    ) -> "Split":
        """Divide the tracks. If they are too short, the error says how many rows are needed."""
        horizon, cuts = settings.horizon, [track.split(settings) for track in tracks]
        training, validation = [], []
        for track, cut in zip(tracks, cuts, strict=True):
            origins = track.origins(recipe.window, horizon)
            training.append(origins[origins + horizon <= cut])
            validation.append(origins[(origins >= cut) & (origins + horizon <= track.end())])
        if not any(map(len, training)) or not any(map(len, validation)):
            part = "validate" if any(map(len, training)) else "train"
            raise tl.UsageError(
                f"There is nothing to {part} on: a window of {recipe.window} and a horizon of "
                f"{horizon} need {recipe.window + horizon} steps in a row before the last "
                f"{settings.validation:.0%}, and {horizon} within it. The fullest series has "
                f"{max(np.isfinite(track.observed).sum() for track in tracks)} values, at steps "
                f"of {recipe.clock}. Give more rows, shorten the horizon or window, or fill "
                "longer gaps with max_gap (--max-gap)."
            )
        if unused := [t.name for t, own in zip(tracks, training, strict=True) if not own.size]:
            notes = [*notes, f"Too short or broken to train on: series {unused!r:.200}."]
        windows = Windows(tracks, recipe, horizon, cuts)
        return cls(windows, windows.join(training), windows.join(validation), notes)

    @property
    def measured(self) -> tl.Array:
        """The validation origins on which errors are reported: a sample, if there are many."""
        return sample(self.validation, _MEASURED_PAIRS)


@attrs.define(eq=False)
class _Conclusion(tl.Callback):
    """Evaluates the best weights when `fit` ends, in time for the run's last checkpoint."""

    ensemble: Ensemble
    split: Split

    def on_end(self, trainer: tl.Trainer) -> None:
        split, windows, origins = self.split, self.split.windows, self.split.measured
        best = attrs.evolve(self.ensemble, network=trainer.best_model())
        best = best.calibrated(windows, origins)
        errors = best.errors(windows, origins)
        evaluation = Evaluation(
            errors.mae,
            errors.rmse,
            best.recipe.window,
            best.recipe.season,
            best.network_share,
            len(split.training),
            len(split.validation),
            split.notes,
        )
        self.ensemble = best = attrs.evolve(best, evaluation=evaluation)
        report = {
            "forecast": _plotted(best, split),
            "scores": {"cells": evaluation.cells(), "verdict": evaluation.verdict},
            "notes": split.notes,
        }
        for model in (trainer.model, best.network):
            model.metadata |= {"forecast": best.describe(), "report": report}
        # A model saved without its trainer would lose the learning curve.
        history = [dict(record) for record in trainer.progress.history]
        best.network.metadata["report"] = report | {"history": history}


def train(
    network: tl.Model,
    settings: Settings,
    split: Split,
    pace: Pace,
    *,
    callbacks: Sequence[tl.Callback],
    strategy: Strategy | str | None = None,
    **options: Any,
) -> tuple[Ensemble, tl.History]:
    """Fit a ridge, and train `network` in place. `options` are those of `Trainer.fit`."""
    windows, outputs = split.windows, list(network.graph.outputs)
    with network.backend.running():  # For its limit on threads.
        ensemble = Ensemble(network, settings, windows.recipe, fit_ridge(windows, split.training))
    # With this in place from the start, any checkpoint of the run can forecast.
    network.metadata["forecast"] = ensemble.describe()
    losses = [tl.losses.Huber(), *map(Quantile, settings.quantiles)]
    trainer = tl.Trainer(
        network,
        dict(zip(outputs, losses, strict=True)),
        tl.optimizers.Adam(lr=pace.rate),
        schedule=tl.schedules.Cosine(pace.steps, final=0.05),
        clip_norm=1.0,
        strategy=strategy,
    )
    if options.get("max_steps") is None and options.get("max_epochs") is None:
        options["max_steps"] = pace.steps
    conclusion = _Conclusion(ensemble, split)
    history = trainer.fit(
        Pairs(windows, split.training, outputs, _BATCH_SIZE),
        validation=Pairs(windows, sample(split.validation, _WATCHED_PAIRS), outputs, 256),
        validate_every=_VALIDATE_EVERY,
        callbacks=[tl.callbacks.EarlyStopping(_PATIENCE), *callbacks, conclusion],
        **options,
    )
    return conclusion.ensemble, history


def _plotted(ensemble: Ensemble, split: Split) -> dict[str, Any]:
    """Return the latest validation forecasts of one series, with their horizons end to end."""
    windows, horizon = split.windows, ensemble.settings.horizon
    owners = windows.owners(split.validation)
    track, origins = windows.tracks[owners[0]], split.validation[owners == owners[0]]
    behind = origins[-1] - origins
    origins = origins[(behind % horizon == 0) & (behind <= max(0, _PLOTTED_STEPS - horizon))]
    forecasts, slots = ensemble.forecast(windows, origins), windows.ahead(origins).ravel()
    levels = zip(ensemble.settings.quantiles, forecasts["quantiles"], strict=True)
    return {
        "target": ensemble.settings.target or "value",
        "series": track.name,
        "horizon": horizon,
        "times": spell(track.times[slots - windows.starts[owners[0]]]),
        "actual": windows.observed[slots],
        "predicted": forecasts["model"].ravel(),
        "quantiles": {f"{level:g}": bound.ravel() for level, bound in levels},
    }
