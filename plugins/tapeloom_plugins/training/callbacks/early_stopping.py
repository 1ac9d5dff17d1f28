"""Early stopping."""

import math
from typing import Any, Literal

import attrs

import tapeloom as tl
from tapeloom.extend import checked
from tapeloom_plugins.training.monitoring import ScoreKeeper, copied, monitored, sign_of


@attrs.define
class EarlyStopping(ScoreKeeper):
    """Keep the best weights, and stop after `patience` records without better ones.

    A record is an entry of the history, made after each epoch or each validation.
    The live weights are left alone: `Trainer.best_model` and `tapeloom.load` give the best.

    Attributes:
        patience: How many records to wait. None keeps the best weights and never stops.
        monitor: The figure in the history to watch.
        best: Whether that should be low or high. By default high for an accuracy, F1 and such.
        min_delta: How much better a score must be to count.
    """

    patience: int | None = 5
    monitor: str = "validation_loss"
    best: Literal["lowest", "highest"] | None = None
    min_delta: float = 0.0

    def __attrs_post_init__(self) -> None:
        checked("patience", self.patience, tl.Positive[int] | None)
        checked("best", self.best, Literal["lowest", "highest", None])
        checked("min_delta", self.min_delta, tl.NonNegative[float])

    def state(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "score": self._score, "waited": self._waited}

    def restore(self, state: dict[str, Any]) -> None:
        same = state.get("monitor", self.monitor) == self.monitor
        self._score = float(state["score"]) if same else math.inf
        self._waited = int(state["waited"]) if same else 0

    def on_start(self, trainer: tl.Trainer) -> None:
        unvalidated = trainer.fitting is not None and trainer.fitting.validation is None
        if unvalidated and self.monitor == "validation_loss":
            raise tl.UsageError(
                "EarlyStopping monitors 'validation_loss'. Give fit validation data, "
                "or pass monitor='loss'."
            )
        if "best" not in trainer.kept:  # This object may have watched another run before.
            self._score, self._waited = math.inf, 0
        if trainer.fitting is not None and trainer.fitting.new_data:
            self._waited = 0

    def on_record(self, trainer: tl.Trainer, record: dict[str, float]) -> None:
        advice = "Give fit validation data, or monitor another."
        figure = monitored(record, self.monitor, "EarlyStopping", advice)
        if self._observe(sign_of(self.monitor, self.best) * figure, self.min_delta):
            trainer.kept["best"] = copied(trainer.latest_weights())

    def should_stop(self, trainer: tl.Trainer) -> bool:
        return self._out_of_patience(self.patience)
