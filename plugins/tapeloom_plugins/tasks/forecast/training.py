"""Training: fit on the rows before the splits, let validation choose, then refit on all rows."""

from collections.abc import Sequence
from time import monotonic
from typing import Unpack

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.ensemble import Ensemble
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.loss import Quantile
from tapeloom_plugins.tasks.forecast.network import build_network
from tapeloom_plugins.tasks.forecast.pairs import Holdout, Pairs
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.reporting import report_of
from tapeloom_plugins.tasks.forecast.results import Errors, Evaluation
from tapeloom_plugins.tasks.forecast.ridge import fit_ridge
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.shared.notes import tell
from tapeloom_plugins.tasks.shared.options import FitOptions, Placement
from tapeloom_plugins.training.callbacks.cancellation import Cancellation
from tapeloom_plugins.training.monitoring import copied

_RATE, _CONTINUED_RATE = 2e-3, 1e-3
_FEWEST_STEPS, _MOST_STEPS, _PAIRS_PER_STEP = 400, 2000, 20
_STEPS_WITH_FUTURE = 800  # Each step of a horizon is then an example, and costs as one.
_VALIDATE_EVERY, _PATIENCE, _WATCHED_PAIRS = 50, 12, 2048
# Weight decay times the number of pairs: the fewer there are, the sooner they are learned by heart.
_DECAY, _MOST_DECAY = 20_000, 3.0
_REFIT_SHARE = 0.6
# If a refitted ridge has less than this share of the validation error, those rows held a change.
_CHANGED = 0.6
_SHORTEST_SHARE = 0.02
_ENOUGH_TO_CALIBRATE = 30


def fit(
    tracks: Sequence[Track],
    recipe: Recipe,
    settings: Settings,
    notes: list[str],
    placement: Placement,
    strategy: Strategy | str | None = None,
    **options: Unpack[FitOptions],
) -> Ensemble:
    """Train a new forecaster."""
    joined = Joined(tracks, recipe, settings)
    split = Holdout.at(joined, [track.split(settings) for track in tracks])
    example = next(joined.windows(split.last_origins[:1])).network_inputs()
    network = build_network(example, settings, placement)
    untrained = Ensemble(network, settings, recipe, np.empty(0), 0, [], brackets=True)
    return _train(untrained, split, notes, _RATE, strategy, options)


def retrain(
    old: Ensemble, tracks: Sequence[Track], notes: list[str], **options: Unpack[FitOptions]
) -> tuple[Errors, Ensemble]:
    """Train a copy of `old` further. Return the old errors too, on the same validation rows.

    The old model was refitted on all its rows, so only rows that are new to it can judge the two.
    At least half of those are trained on, or the copy would have nothing to gain.
    """
    splits = [track.split(old.settings) for track in tracks]
    seen = [old.recipe.has_seen(track)[: track.end()] for track in tracks]
    if all(own.all() for own in seen):
        notes = [*notes, "The old model was trained on all these rows: the errors are too hopeful."]
    else:
        halves = [(len(own) + int(own.sum())) // 2 for own in seen]
        splits = list(map(max, splits, halves))
    joined = Joined(tracks, attrs.evolve(old.recipe.extended(tracks), cautious=True), old.settings)
    split = Holdout.at(joined, splits)
    needed = min(old.shortest, old.recipe.window) + 1
    if old.ridge.any() and (max(splits) < needed or not split.validation.size):
        raise tl.UsageError(
            f"There is nothing to train on: retraining needs {needed} steps before the last "
            f"{old.settings.validation:.0%}, and a value after them. Give the old rows together "
            "with the new ones."
        )
    copy = attrs.evolve(old, network=old.network.clone(), recipe=joined.recipe)
    return split.errors(old.forecast), _train(copy, split, notes, _CONTINUED_RATE, None, options)


def _train(
    start: Ensemble,
    split: Holdout,
    notes: list[str],
    rate: float,
    strategy: Strategy | str | None,
    options: FitOptions,
) -> Ensemble:
    network, outputs = start.network, list(start.network.graph.outputs)
    pairs = split.training(outputs)
    ensemble = _with_ridge(attrs.evolve(start, evaluation=None), pairs)
    # With this in place from the start, any checkpoint of the run can forecast.
    network.metadata["forecast"] = ensemble.describe()
    steps = min(_FEWEST_STEPS + len(pairs.origins) // _PAIRS_PER_STEP, _MOST_STEPS)
    if start.settings.future:
        steps = _STEPS_WITH_FUTURE
    if options.get("max_steps") is None and options.get("max_epochs") is None:
        options["max_steps"] = steps
    conclusion = _Conclusion(ensemble, split, len(pairs.origins), notes, start.evaluation is None)
    options["callbacks"] = [
        tl.callbacks.EarlyStopping(_PATIENCE),
        *options["callbacks"],
        conclusion,
    ]
    validation = split.validating(outputs, _WATCHED_PAIRS)
    trainer = _trainer(ensemble, pairs, rate, steps, strategy)
    trainer.fit(pairs, validation=validation, validate_every=_VALIDATE_EVERY, **options)
    return conclusion.ensemble


def _trainer(
    ensemble: Ensemble, pairs: Pairs, rate: float, steps: int, strategy: Strategy | str | None
) -> tl.Trainer:
    losses = [tl.losses.MAE(), *map(Quantile, ensemble.settings.quantiles)]
    # The layers that all steps share are small and see many examples, so they need no holding back.
    groups = {"*_steps*": {"weight_decay": 0.1, "lr": 2 * rate}}
    return tl.Trainer(
        ensemble.network,
        dict(zip(ensemble.network.graph.outputs, losses, strict=True)),
        tl.optimizers.AdamW(lr=rate, weight_decay=min(_DECAY / len(pairs.origins), _MOST_DECAY)),
        plan=tl.Plan(groups=groups if ensemble.settings.future else {}),
        schedule=tl.schedules.Cosine(steps, final=0.02),
        clip_norm=1.0,
        strategy=strategy,
    )


def _with_ridge(ensemble: Ensemble, pairs: Pairs) -> Ensemble:
    """Return a copy with a ridge that is fitted on the pairs, and with what else they show."""
    joined = pairs.joined
    with ensemble.network.backend.running():  # For its limit on threads.
        ridge = fit_ridge(pairs.for_ridge(), joined.recipe.window, joined.recipe.cautious)
    shortest = int(np.quantile(joined.history(pairs.origins), _SHORTEST_SHARE))
    if not ridge.any():  # No pair had anything to teach.
        shortest = joined.recipe.window + 1
    signed = joined.first_negatives < pairs.stops
    names = {track.name for track, was in zip(joined.tracks, signed, strict=True) if was}
    negative = sorted(names.union(ensemble.negative))
    return attrs.evolve(ensemble, ridge=ridge, shortest=shortest, negative=negative)


def _best_step(run: tl.Trainer) -> int:
    records = run.progress.history
    best = min(records, key=lambda record: record["validation_loss"], default=None)
    return int(best["step"]) if best else run.progress.steps


@attrs.define(eq=False)
class _Conclusion(tl.Callback):
    """Evaluates the best weights when `fit` ends and refits them, in time for the last checkpoint.

    The refit trains a copy, so the run can still be carried on exactly, with a higher limit.
    """

    ensemble: Ensemble
    split: Holdout
    training_pairs: int
    notes: list[str]
    is_fresh: bool

    def on_start(self, trainer: tl.Trainer) -> None:
        # A resumed run must not keep the refit of its earlier end.
        trainer.model.metadata["forecast"] = self.ensemble.describe()
        trainer.kept.pop("final", None)

    def on_end(self, trainer: tl.Trainer) -> None:
        split, joined = self.split, self.split.joined
        best = attrs.evolve(self.ensemble, network=trainer.best_model())
        with best.network.backend.running():
            best = self._calibrated(best)
            errors = split.errors(best.forecast)
        evaluation = Evaluation(
            **attrs.asdict(errors),
            window=best.recipe.window,
            season=best.recipe.season,
            network_share=best.network_share,
            training_pairs=self.training_pairs,
            validation_pairs=len(split.validation),
            notes=self.notes,
        )
        report = report_of(evaluation, best, joined, split.validation)
        final = self._refitted(best, errors, trainer)
        notes = self.notes + final.notes(joined, split.last_origins)
        if not trainer.strategy.rank:
            tell(notes)
        self.ensemble = final = attrs.evolve(
            final, evaluation=attrs.evolve(evaluation, notes=notes)
        )
        trainer.kept["final"] = copied(final.network.parameters)
        trainer.model.metadata |= {"forecast": final.describe(), "report": report}
        # A model saved without its trainer would lose the learning curve.
        history = [dict(record) for record in trainer.progress.history]
        final.network.metadata |= {
            "forecast": final.describe(),
            "report": report | {"history": history},
        }

    def _calibrated(self, best: Ensemble) -> Ensemble:
        joined, origins = self.split.joined, self.split.measured
        if len(origins) < (1 if self.is_fresh else _ENOUGH_TO_CALIBRATE):
            return best
        divisors = joined.naive_errors(self.split.cuts)
        weights = 1 / np.where(divisors, divisors, np.inf if divisors.any() else 1)
        return best.calibrated(joined, origins, weights[joined.owners(origins)])

    def _refitted(self, best: Ensemble, errors: Errors, run: tl.Trainer) -> Ensemble:
        """Train `best` on all rows, in place, given its validation errors.

        That takes a share of the steps that validation found useful, since more would overfit. But
        if the series changed in the validation rows, they could not judge what is still to be
        learned. The refit is then longer, and the blend is chosen again after it.
        The run's time limit and cancellation hold for the network's refit too.
        """
        assert run.fitting is not None
        pairs = self.split.training(list(best.network.graph.outputs), refit=True)
        final = _with_ridge(best, pairs)
        seconds = run.fitting.limits.seconds
        steps, rate = round(_REFIT_SHARE * _best_step(run)), _CONTINUED_RATE
        with final.network.backend.running():
            refit = self.split.errors(final.forecast)
        bar = _CHANGED * errors.deciding["model"]
        if refit.deciding["ridge"] < bar:
            steps, rate = max(steps, min(run.progress.steps, _FEWEST_STEPS)), _RATE
        if steps:
            trainer = _trainer(final, pairs, rate, steps, run.strategy)
            trainer.fit(
                pairs,
                max_steps=steps,
                max_seconds=seconds and max(0, run.fitting.started + seconds - monotonic()),
                callbacks=[
                    each for each in run.fitting.callbacks if isinstance(each, Cancellation)
                ],
            )
            if trainer.progress.steps < steps:
                self.notes = [
                    *self.notes,
                    "Training was stopped before the network had learned from the newest rows.",
                ]
        # A ridge with few pairs for each weight fits any rows, so its error proves nothing.
        if refit.deciding["ridge"] < bar * (1 - 2 * len(final.ridge) / len(pairs.origins)):
            final = attrs.evolve(final, network_share=self._calibrated(final).network_share)
            self.notes = [
                *self.notes,
                "The data changed within the validation rows, so the blend was chosen again after "
                f"the refit: it is {final.network_share:.0%} the network.",
            ]
        return final
