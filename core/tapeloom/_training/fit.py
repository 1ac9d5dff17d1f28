"""The training loop. Its conveniences are callbacks."""

import collections
import contextlib
import copy
import math
import operator
import time
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.settings import NonNegative, checked
from tapeloom._execution.batches import Source, as_batch
from tapeloom._snapshots.upgrade import well_formed
from tapeloom._training.callback import Callback
from tapeloom._training.resume import differences, refuse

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
    """One call of `Trainer.fit`. Callbacks find it as `trainer.fitting`."""

    trainer: "Trainer"
    source: Source
    validation: Source | None
    validate_every: int | None
    limits: Limits
    callbacks: list[Callback]
    allow_changes: bool
    started: float = attrs.Factory(time.monotonic)
    running: bool = False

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
            self._adopt_data(strict=bool(resuming) or trainer._restored)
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
        seen: collections.Counter[str] = collections.Counter()
        keyed = {}
        for callback in self.callbacks:
            name = type(callback).__name__
            keyed[f"{name}_{seen[name]}" if seen[name] else name] = callback
            seen[name] += 1
        return keyed

    def _adopt_data(self, *, strict: bool) -> None:
        """On new data, start an epoch afresh; on new validation data, forget the old scores."""
        trainer, identity = self.trainer, self.identity()
        progress = trainer.progress
        if progress.data is not None and (found := differences(progress.data, identity, "data")):
            if strict and not self.allow_changes:
                raise refuse(found)
            if differences(progress.data["training"], identity["training"]):
                progress.position, progress.totals, trainer.carried = 0, [], {}
            if identity["validation"] is None or differences(
                progress.data["validation"], identity["validation"]
            ):
                progress.callbacks, progress.schedule, trainer.kept = {}, {}, {}
        progress.data, trainer._restored = identity, False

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
        trainer._training.align()

    def _epoch(self) -> bool:
        """Run the rest of an epoch, and return whether it finished."""
        trainer, progress, every = self.trainer, self.trainer.progress, self.validate_every
        random = np.random.default_rng(
            np.random.SeedSequence(trainer.model.seed, spawn_key=(_ORDER, progress.epochs))
        )
        for batch in self.source.resume(progress.epochs, random, progress.position):
            if self._should_stop():
                return False
            loss = trainer.step(as_batch(batch))
            progress.position += 1
            totals = progress.totals or [0.0] * len(trainer._totals)
            progress.totals = list(map(operator.add, totals, trainer._totals))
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
        stop = trainer._stop_requested
        stop |= limits.steps is not None and trainer.progress.steps >= limits.steps
        stop |= limits.seconds is not None and time.monotonic() - self.started >= limits.seconds
        for callback in self.callbacks:
            stop |= bool(callback.should_stop(trainer))
        return trainer.strategy.any(stop)

    def _settle(self, *, record: bool) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        if record and progress.totals:
            figures = {"step": progress.steps, "epoch": progress.epochs}
            entry = {**figures, **trainer._objective.figures(progress.totals)}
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
