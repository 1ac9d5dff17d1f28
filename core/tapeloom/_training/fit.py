"""The training loop. Its conveniences are callbacks."""

import contextlib
import copy
import math
import time
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.names import Names
from tapeloom._base.settings import NonNegative, checked
from tapeloom._execution.batches import Source, as_batch
from tapeloom._snapshots.comparing import differences
from tapeloom._snapshots.upgrade import well_formed
from tapeloom._training.callback import Callback
from tapeloom._training.runner import Runner
from tapeloom._training.state import RunState

if TYPE_CHECKING:
    from tapeloom._training.trainer import Trainer

_ORDER = 1  # Sets the stream of random numbers for data order apart from the layers'.


@attrs.frozen
class Limits:
    """When `fit` stops. They never change what a step computes."""

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        checked("max_epochs", self.epochs, NonNegative[int] | None)
        checked("max_steps", self.steps, NonNegative[int] | None)
        checked("max_seconds", self.seconds, NonNegative[float] | None)


@attrs.define(eq=False)
class Fit:
    """One call of `Trainer.fit`. Callbacks find it as `trainer.fitting`.

    Attributes:
        running: Whether the callbacks have been restored and started.
        stepping: Whether the loop's own step is in hand. Only such steps count in the history.
    """

    trainer: "Trainer"
    source: Source
    validation: Source | None
    validate_every: int | None
    limits: Limits
    callbacks: list[Callback]
    allow_changes: bool
    _state: RunState
    _runner: Runner
    started: float = attrs.Factory(time.monotonic)
    running: bool = False
    stepping: bool = False

    def identity(self) -> dict[str, Any]:
        """Describe the data, for telling whether a saved run had the same."""
        return {
            "training": self.source.identity(),
            "validation": None if self.validation is None else self.validation.identity(),
            "validate_every": self.validate_every,
        }

    def callback_states(self) -> dict[str, Any]:
        """Return the state of each callback that has any."""
        states = {key: callback.state() for key, callback in self._keyed().items()}
        return {key: state for key, state in states.items() if state is not None}

    def run(self) -> None:
        """Resume, train and finish."""
        trainer = self.trainer
        resuming = [callback for callback in self.callbacks if callback.resumes]
        if resuming and self.source.identity() is None:
            raise UsageError(
                f"{type(self.source).__name__} must define identity(), so that a resumed run "
                "can tell whether it has the same data."
            )
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                stack.callback(callback.close)
            for callback in resuming:
                callback.on_start(trainer)
            self._state.adopt_data(
                self.identity(), resuming=bool(resuming), allow_changes=self.allow_changes
            )
            self._align_ranks()
            for key, callback in self._keyed().items():
                if key in trainer.progress.callbacks:
                    with well_formed():
                        callback.restore(copy.deepcopy(trainer.progress.callbacks[key]))
            for callback in self.callbacks[len(resuming) :]:
                callback.on_start(trainer)
            self.running = True
            stack.callback(lambda: trainer.progress.callbacks.update(self.callback_states()))
            epochs = math.inf if self.limits.epochs is None else self.limits.epochs
            while trainer.progress.epochs < epochs and self._epoch():
                pass
            for callback in reversed(self.callbacks):
                callback.on_end(trainer)

    def _keyed(self) -> dict[str, Callback]:
        """Return the callbacks by the keys of their saved state, which are their class names."""
        names = Names()
        return {names.fresh(type(callback).__name__): callback for callback in self.callbacks}

    def _align_ranks(self) -> None:
        """Refuse ranks that would draw different batches, and so skip some rows unnoticed."""
        trainer, progress = self.trainer, self.trainer.progress
        run = {"data": progress.data, "seed": trainer.model.seed, "steps": progress.steps}
        if trainer.strategy.size > 1 and (
            found := differences(trainer.strategy.lead(lambda: run), run)
        ):
            raise UsageError(
                f"From rank 0 to rank {trainer.strategy.rank}, {'; '.join(found[:4])}. "
                "Give every rank the same seed and the whole data: each takes its own rows."
            )
        self._runner.align()

    def _epoch(self) -> bool:
        """Run the rest of an epoch, and return whether it finished."""
        trainer, progress, every = self.trainer, self.trainer.progress, self.validate_every
        random = np.random.default_rng(
            np.random.SeedSequence(trainer.model.seed, spawn_key=(_ORDER, progress.epochs))
        )
        for batch in self.source.resume(progress.epochs, random, progress.position):
            if self._should_stop():
                return False
            self.stepping = True
            loss = trainer.step(as_batch(batch))
            self.stepping = False
            progress.position += 1
            for callback in self.callbacks:
                callback.on_step(trainer, loss)
            self._settle(record=every is not None and progress.steps % every == 0)
        if not progress.position:
            raise UsageError(
                f"{type(self.source).__name__} gave no batches in epoch {progress.epochs}."
            )
        progress.epochs, progress.position = progress.epochs + 1, 0
        self._settle(record=every is None)
        return True

    def _should_stop(self) -> bool:
        trainer, limits = self.trainer, self.limits
        stop = self._state.stop_requested
        stop |= limits.steps is not None and trainer.progress.steps >= limits.steps
        stop |= limits.seconds is not None and time.monotonic() - self.started >= limits.seconds
        for callback in self.callbacks:
            stop |= bool(callback.should_stop(trainer))
        return trainer.strategy.any(stop)

    def _settle(self, *, record: bool) -> None:
        """End a step or an epoch: add a record to the history if one is due, and allow a save."""
        trainer, progress = self.trainer, self.trainer.progress
        if record and progress.totals:
            figures = {"step": progress.steps, "epoch": progress.epochs}
            entry = {**figures, **self._runner.objective.figures(progress.totals)}
            if self.validation is not None:
                scores = trainer.evaluate(self.validation)
                entry.update({f"validation_{name}": score for name, score in scores.items()})
            progress.totals = []
            progress.history.append(entry)
            for callback in self.callbacks:
                callback.on_record(trainer, entry)
            if trainer.schedule is not None:
                trainer.schedule.observe(entry, progress.schedule)
        for callback in self.callbacks:
            callback.on_settled(trainer)
