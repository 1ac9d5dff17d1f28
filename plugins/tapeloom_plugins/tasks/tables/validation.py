"""Choosing a run's best weights on held-out rows, and ending it when they stop improving."""

from collections.abc import Callable, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.shared.averaging import average_weights, averaged_weights
from tapeloom_plugins.tasks.tables.calibration import best_factor, brier_score, log_loss
from tapeloom_plugins.tasks.tables.network import with_outputs_scaled
from tapeloom_plugins.tasks.tables.recipe import has_own_trainer
from tapeloom_plugins.tasks.tables.training import Batches
from tapeloom_plugins.training.monitoring import ScoreKeeper, copied

_SMALLEST_GAIN = 1e-5  # Without it, a loss that creeps towards 0 would never end a run.
# The least gains that renew the patience, as shares of the score.
_SMALLEST_BRIER_GAIN, _SMALLEST_SQUARED_ERROR_GAIN = 0.01, 0.002
# n held-out rows cannot tell apart two scores that differ by a share of _TIE / √n. The later
# weights then tend to be the better ones.
_TIE = 0.2


@attrs.define
class Validation(ScoreKeeper):
    """Average the weights, score them after each round, and keep the best.

    `trainer.kept["best"]` holds the weights for use, which a refit replaces.
    `trainer.kept["validated"]` holds the best average as it was, before any calibration.

    Attributes:
        stops: Whether the recipe's `rounds` and `patience` end the run.
        on_best: Called with the outputs on the validation rows whenever new weights are the best.
        best_step: How many steps led to the best weights.
        factor: What the best weights' outputs are multiplied by.
    """

    data: Batches
    stops: bool
    on_best: Callable[[tl.Array], None] | None = None
    best_step: int = attrs.field(default=0, init=False)
    factor: float = attrs.field(default=1.0, init=False)
    _rounds: int = attrs.field(default=0, init=False)
    _scored: tl.Model = attrs.field(init=False)

    def state(self) -> dict[str, float]:
        best = {"best_step": self.best_step, "factor": self.factor}
        return {"lowest": self._score, "rounds": self._rounds, "waited": self._waited, **best}

    def restore(self, state: dict[str, float]) -> None:
        self._rounds = int(state["rounds"])
        if (
            "factor" in state
        ):  # A run of version 1 kept another score, so its judging starts afresh.
            self._score, self._waited = state["lowest"], int(state["waited"])
            self.best_step, self.factor = int(state["best_step"]), state["factor"]

    def on_start(self, trainer: tl.Trainer) -> None:
        self._scored = trainer.model.clone()

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        average_weights(trainer, self.data.recipe.averaging)

    def on_record(self, trainer: tl.Trainer, record: dict[str, float]) -> None:
        self._rounds += 1
        for name in trainer.losses:
            record.pop(f"{name}_loss", None)  # The members' mean says enough.
        if (rows := self.data.validation) is None:
            self._waited += 1  # No round can show a gain, so the run lasts `patience` rounds.
            return
        weights = averaged_weights(trainer)
        outputs, factor = self._outputs(weights), 1.0
        if rows.targets.dtype.kind == "i":
            if not has_own_trainer(self.data.recipe):
                factor = best_factor(outputs, rows.targets, rows.weights)
                outputs *= factor
            right = outputs.argmax(axis=1) == rows.targets
            record["validation_accuracy"] = float(np.average(right, weights=rows.weights))
            loss = log_loss(outputs, rows.targets, rows.weights)
            score, share = brier_score(outputs, rows.targets, rows.weights), _SMALLEST_BRIER_GAIN
        else:
            loss = float(np.average((outputs[:, 0] - rows.targets) ** 2, weights=rows.weights))
            score, share = loss, _SMALLEST_SQUARED_ERROR_GAIN
        record["validation_loss"] = loss
        self._observe(score, _SMALLEST_GAIN + share * score)
        if score <= self._score * (1 + _TIE / len(rows) ** 0.5):
            self.best_step, self.factor = trainer.progress.steps, factor
            trainer.kept["best"] = with_outputs_scaled(weights, factor)
            trainer.kept["validated"] = copied(weights)
            if self.on_best:
                self.on_best(outputs)

    def on_end(self, trainer: tl.Trainer) -> None:
        if self.on_best and self.data.validation is not None and "best" not in trainer.kept:
            self.on_best(self.best_outputs(trainer))

    def should_stop(self, trainer: tl.Trainer) -> bool:
        recipe = self.data.recipe
        return self.stops and (
            self._out_of_patience(recipe.patience) or self._rounds >= recipe.rounds
        )

    def best_outputs(self, trainer: tl.Trainer) -> tl.Array:
        """Return the held-out rows' outputs from the best weights that never trained on them."""
        weights = trainer.kept.get("validated") or trainer.best_model().parameters
        return self._outputs(weights) * self.factor

    def _outputs(self, weights: Mapping[str, tl.Array]) -> tl.Array:
        for name, array in weights.items():
            self._scored.parameters[name] = array
        parts = [self._scored.predict(inputs) for inputs in self.data.validation_inputs()]
        return np.concatenate(parts, dtype="f8")
