"""Resuming a run, and retraining."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Picklable, Strategy
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.joining import chunks, sample
from tapeloom_plugins.tasks.forecast.loss import Quantile
from tapeloom_plugins.tasks.forecast.reporting import report_of
from tapeloom_plugins.tasks.forecast.results import Errors, Evaluation, Outcome
from tapeloom_plugins.tasks.forecast.ridge import fit_ridge
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.version_1.ensemble import Ensemble, build_network
from tapeloom_plugins.tasks.forecast.version_1.windows import Pairs, ScalingRecipe, Windows

_BATCH_SIZE = 64
_VALIDATE_EVERY = 50
_PATIENCE = 10
_WATCHED_PAIRS = 2048
_MEASURED_PAIRS = 20_000
_RIDGE_PAIRS = 100_000


def resume(
    begun: Ensemble,
    tracks: Sequence[Track],
    settings: Settings,
    notes: list[str],
    placement: dict[str, Any],
    **options: Any,
) -> Outcome[Ensemble]:
    """Carry on the run that `begun` was loaded from. The trainer refuses any that differs."""
    recipe = begun.recipe
    if settings.future or {*tracks[0].covariates} != {*recipe.numbers, *recipe.categories}:
        raise tl.UsageError("A run cannot change its covariates. Use another run folder.")
    window, season = settings.window or recipe.window, settings.season or recipe.season
    recipe = attrs.evolve(recipe, window=window, season=season).scaling(tracks, settings)
    split = Split.of(tracks, recipe, settings, notes)
    network = build_network(split.windows.network_inputs(split.training[:1]), settings, **placement)
    return _train(network, settings, split, rate=3e-3, steps=2000, **options)


def retrain(
    old: Ensemble, tracks: Sequence[Track], notes: list[str], **options: Any
) -> tuple[Errors, Outcome[Ensemble]]:
    """Train a copy of `old` further. Return the old errors too, on the same validation rows."""
    errors = Split.of(tracks, old.recipe, old.settings, notes).errors(old)
    split = Split.of(tracks, old.recipe.scaling(tracks, old.settings), old.settings, notes)
    return errors, _train(
        old.network.clone(), old.settings, split, rate=1e-3, steps=1000, **options
    )


@attrs.frozen(eq=False)
class Split(Picklable):
    """The origins to train on and those to validate on, with the windows that they index.

    A training origin's whole horizon lies before its track's split, and a validation origin's lies
    after it, so no value is a target on both sides.
    """

    windows: Windows
    cuts: tl.Array
    training: tl.Array
    validation: tl.Array
    notes: list[str]

    @classmethod
    def of(
        cls, tracks: Sequence[Track], recipe: ScalingRecipe, settings: Settings, notes: list[str]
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
        return cls(
            windows, windows.starts + cuts, windows.join(training), windows.join(validation), notes
        )

    @property
    def measured(self) -> tl.Array:
        """The validation origins on which errors are reported: a sample, if there are many."""
        return sample(self.validation, _MEASURED_PAIRS)

    def errors(self, ensemble: Ensemble) -> Errors:
        """Return the validation errors."""
        forecasts = ensemble.forecast(self.windows, self.measured)
        return self.windows.errors(forecasts, self.measured, self.cuts)


@attrs.define(eq=False)
class _Conclusion(tl.Callback):
    """Evaluates the best weights when `fit` ends, in time for the run's last checkpoint."""

    ensemble: Ensemble
    split: Split

    def on_end(self, trainer: tl.Trainer) -> None:
        split, windows, origins = self.split, self.split.windows, self.split.measured
        best = attrs.evolve(self.ensemble, network=trainer.best_model())
        best = best.calibrated(windows, origins)
        pairs = len(split.training), len(split.validation)
        evaluation = Evaluation.of(
            split.errors(best), best.recipe, best.network_share, *pairs, split.notes
        )
        self.ensemble = best = attrs.evolve(best, evaluation=evaluation)
        report = report_of(
            evaluation,
            best.settings,
            windows,
            split.validation,
            lambda at: best.forecast(windows, at),
        )
        for model in (trainer.model, best.network):
            model.metadata |= {"forecast": best.describe(), "report": report}
        # A model saved without its trainer would lose the learning curve.
        history = [dict(record) for record in trainer.progress.history]
        best.network.metadata["report"] = report | {"history": history}


def _train(
    network: tl.Model,
    settings: Settings,
    split: Split,
    *,
    rate: float,
    steps: int,
    callbacks: Sequence[tl.Callback],
    strategy: Strategy | str | None = None,
    **options: Any,
) -> Outcome[Ensemble]:
    """Fit a ridge, and train `network` in place. `options` are those of `Trainer.fit`."""
    windows, outputs = split.windows, list(network.graph.outputs)
    with network.backend.running():  # For its limit on threads.
        groups = chunks(sample(split.training, _RIDGE_PAIRS))
        batches = ((windows.ridge_inputs(group), windows.targets(group)) for group in groups)
        ridge = fit_ridge(batches, windows.recipe.window)
    ensemble = Ensemble(network, settings, windows.recipe, ridge)
    # With this in place from the start, any checkpoint of the run can forecast.
    network.metadata["forecast"] = ensemble.describe()
    losses = [tl.losses.Huber(), *map(Quantile, settings.quantiles)]
    trainer = tl.Trainer(
        network,
        dict(zip(outputs, losses, strict=True)),
        tl.optimizers.Adam(lr=rate),
        schedule=tl.schedules.Cosine(steps, final=0.05),
        clip_norm=1.0,
        strategy=strategy,
    )
    if options.get("max_steps") is None and options.get("max_epochs") is None:
        options["max_steps"] = steps
    conclusion = _Conclusion(ensemble, split)
    history = trainer.fit(
        Pairs(windows, split.training, outputs, _BATCH_SIZE),
        validation=Pairs(windows, sample(split.validation, _WATCHED_PAIRS), outputs, 256),
        validate_every=_VALIDATE_EVERY,
        callbacks=[tl.callbacks.EarlyStopping(_PATIENCE), *callbacks, conclusion],
        **options,
    )
    return Outcome(conclusion.ensemble, history)
