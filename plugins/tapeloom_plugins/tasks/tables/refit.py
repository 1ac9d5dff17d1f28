"""The end of a run: a copy of its best weights trains on the held-out rows too."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom_plugins.tasks.shared.averaging import average_weights, averaged_weights
from tapeloom_plugins.tasks.tables.network import with_outputs_scaled
from tapeloom_plugins.tasks.tables.validation import Validation

_AVERAGING = 0.5  # The share of the refit that its weights are averaged over.


@attrs.define
class Refit(tl.Callback):
    """Once validation has ended a run, train its best weights on all rows, and keep them for use.

    A second trainer does it, so the run's own never sees a held-out row and can still validate
    if it is trained on. A refit that is stopped is saved as this callback's state.

    Attributes:
        new_trainer: Returns a trainer like the run's own.
        is_done: Whether this call found the refit finished, or finished it.
        steps: The steps that this call took.
    """

    validation: Validation
    new_trainer: Callable[[], tl.Trainer]
    is_done: bool = attrs.field(default=False, init=False)
    steps: int = attrs.field(default=0, init=False)
    _plan: dict[str, object] | None = attrs.field(default=None, init=False)
    _paused: tl.Snapshot | None = attrs.field(default=None, init=False)

    def state(self) -> dict[str, object] | None:
        return self._plan and {"plan": self._plan, "paused": self._paused}

    def restore(self, state: dict[str, Any]) -> None:
        self._plan, self._paused = state["plan"], state["paused"]

    def on_end(self, trainer: tl.Trainer) -> None:
        validation = self.validation
        if "validated" not in trainer.kept or not validation.should_stop(trainer):
            return
        data = validation.data.with_all_rows()
        steps = max(math.ceil(data.recipe.refit * validation.best_step), data.epoch)
        plan = {"after": validation.best_step, "steps": steps, "data": data.identity()}
        self.is_done = plan == self._plan and self._paused is None
        if self.is_done:
            return
        refitter = self.new_trainer()
        for name, array in trainer.kept["validated"].items():
            refitter.model.parameters[name] = array
        if plan == self._plan and self._paused is not None:
            refitter.restore(self._paused, allow_changes=True)
        first = refitter.progress.steps
        refitter.fit(data, max_steps=steps, callbacks=[_Follower(trainer, validation)])
        self.steps, self.is_done = refitter.progress.steps - first, refitter.progress.steps == steps
        if self.is_done:
            weights = averaged_weights(refitter)
            trainer.kept["best"] = with_outputs_scaled(weights, validation.factor)
        self._plan = plan
        self._paused = None if self.is_done else copy.deepcopy(take_snapshot(refitter))


@attrs.define
class _Follower(tl.Callback):
    """Average a refit's weights, and stop it when anything but validation would stop the run."""

    run: tl.Trainer
    validation: Validation

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        average_weights(trainer, _AVERAGING)

    def should_stop(self, trainer: tl.Trainer) -> bool:
        fitting = self.run.fitting
        assert fitting is not None
        seconds = fitting.limits.seconds
        if seconds is not None and time.monotonic() - fitting.started >= seconds:
            return True
        others = (each for each in fitting.callbacks if each is not self.validation)
        return any(callback.should_stop(self.run) for callback in others)
