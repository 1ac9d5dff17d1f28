"""The training loop. Its conveniences are callbacks."""

import contextlib
import copy
import functools
import logging
import math
import time
from typing import TYPE_CHECKING, Any

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._base.names import Names
from tapeloom._base.settings import NonNegative, checked
from tapeloom._execution.batches import Source
from tapeloom._snapshots.comparing import differences
from tapeloom._snapshots.upgrade import well_formed
from tapeloom._training.callback import Callback
from tapeloom._training.cursor import open_epoch, seeks
from tapeloom._training.progress import Aftermath, Progress
from tapeloom._training.runner import Runner
from tapeloom._training.state import RunState

if TYPE_CHECKING:
    from tapeloom._training.trainer import Trainer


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

    def after(self, epochs: int, steps: int) -> "Limits":
        """Return these limits as the run's totals, if they count from that point."""
        return Limits(
            None if self.epochs is None else epochs + self.epochs,
            None if self.steps is None else steps + self.steps,
            self.seconds,
        )

    def reached(self, progress: Progress) -> str | None:
        """Return `"epochs"` or `"steps"`, if the run has reached that limit."""
        if self.epochs and progress.epochs >= self.epochs:
            return "epochs"
        return "steps" if self.steps and progress.steps >= self.steps else None


@attrs.define(eq=False)
class Fit:
    """One call of `Trainer.fit`. Callbacks find it as `trainer.fitting`.

    Attributes:
        limits: As the run's totals.
        new_data: Whether the run has trained before, and not on this data.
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
    new_data: bool = False
    running: bool = False
    stepping: bool = False
    _in_hand: tuple[str, str] | None = attrs.field(default=None, init=False)

    @property
    def interrupted(self) -> bool:
        """Whether the trainer's last `fit` ended in an interrupt, such as Ctrl-C."""
        return self._state.interrupted

    @property
    def half_done(self) -> bool:
        """Whether that left some change half done, so that a checkpoint is the better start."""
        aftermath = self._state.aftermath
        return self._state.half_done or (aftermath is not None and aftermath.in_doubt)

    def identity(self) -> dict[str, Any]:
        """Describe the data, for telling whether a saved run had the same."""
        return self._identity

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return {
            "training": self.source.identity(),
            "validation": None if self.validation is None else self.validation.identity(),
            "validate_every": self.validate_every,
        }

    def callback_states(self) -> dict[str, Any]:
        """Return the state of each callback that has any."""
        states = {key: callback.state() for key, callback in self._keyed.items()}
        return {key: state for key, state in states.items() if state is not None}

    def run(self) -> None:
        """Resume, train and finish."""
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                stack.callback(callback.close)
            try:
                self._start()
                if self._state.aftermath is not None:
                    self._settle(self._state.aftermath)
                epochs = math.inf if self.limits.epochs is None else self.limits.epochs
                while self.trainer.progress.epochs < epochs and self._epoch():
                    pass
                self._keep_callback_states()
                for callback in reversed(self.callbacks):
                    callback.on_end(self.trainer)
                self._keep_callback_states()
                self._state.interrupted = False
            except BaseException as error:
                self._break_off(interrupted=not isinstance(error, Exception))
                raise

    def _start(self) -> None:
        trainer, state = self.trainer, self._state
        resuming = [callback for callback in self.callbacks if callback.resumes]
        if resuming and self.identity()["training"] is None:
            raise UsageError(
                f"{type(self.source).__name__} must define identity(), so that a resumed run "
                "can tell whether it has the same data."
            )
        steps = trainer.progress.steps
        for callback in resuming:
            callback.on_start(trainer)
        if state.half_done and not self.allow_changes:
            raise UsageError(
                "An interrupt left this trainer halfway through a step, and there is no checkpoint "
                "to go back to. Make a new model and trainer, or pass allow_changes=True to carry "
                "on from its state as it is."
            )
        state.half_done = False
        self.new_data = state.adopt_data(
            self.identity(), resuming=bool(resuming), allow_changes=self.allow_changes
        )
        self._align_ranks()
        self._count_limits(resumed=trainer.progress.steps != steps)
        for key, callback in self._keyed.items():
            if key in trainer.progress.callbacks:
                with well_formed():
                    callback.restore(copy.deepcopy(trainer.progress.callbacks[key]))
        for callback in self.callbacks[len(resuming) :]:
            callback.on_start(trainer)
        self.running = True

    def _count_limits(self, *, resumed: bool) -> None:
        """Limits are totals, but those that other data has used up count from here."""
        progress, given, last = self.trainer.progress, self.limits, self._state.last_source
        if self.new_data:
            progress.limits_from = 0, 0
        if self.identity()["training"] is None:  # Such a source is known only as an object.
            self._state.last_source = self.source
            if last is not self.source and not self.interrupted:
                self.new_data |= bool(given.after(*progress.limits_from).reached(progress))
        if self.new_data and given.after(*progress.limits_from).reached(progress):
            progress.limits_from = progress.epochs, progress.steps
        self.limits = given.after(*progress.limits_from)
        unit = self.limits.reached(progress)
        if unit and not self.interrupted and not self.trainer.strategy.rank:
            logging.getLogger("tapeloom").log(
                logging.INFO if resumed else logging.WARNING,  # A finished run is often resumed.
                f"Nothing to train: max_{unit}={getattr(given, unit)} is already reached. Limits "
                "are totals that include earlier calls on this data, so give a larger one.",
            )

    def _keep_callback_states(self) -> None:
        self.trainer.progress.callbacks.update(self.callback_states())

    def _break_off(self, *, interrupted: bool) -> None:
        """Note how far an error or an interrupt let the latest step come."""
        state, aftermath = self._state, self._state.aftermath
        state.interrupted |= interrupted
        if self.running:
            self._keep_callback_states()
            state.note_departure()
        if self.running and not interrupted:  # To try the same again would fail again.
            state.aftermath, state.half_done = None, False
        elif aftermath is not None and self._in_hand and self._in_hand not in aftermath.told:
            # A callback with no state of its own can be told again. Any other may be half changed.
            aftermath.in_doubt = True
            state.half_done |= self._keyed[self._in_hand[1]].state() is not None

    @functools.cached_property
    def _keyed(self) -> dict[str, Callback]:
        """The callbacks by the keys of their saved state, which are their class names."""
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
        cursor, self._state.cursor = self._state.cursor, None
        place = progress.epochs, progress.position
        if cursor is None or cursor.source is not self.source or cursor.place != place:
            shared = trainer.strategy.size > 1
            cursor = open_epoch(self.source, progress, trainer.model.seed, shared=shared)
        for batch in cursor:
            if self._should_stop():
                cursor.drawn, cursor.place = batch, (progress.epochs, progress.position)
                self._state.cursor = None if seeks(self.source) else cursor
                return False
            self.stepping = True
            loss = trainer.step(batch)
            self.stepping = False
            is_recorded = every is not None and progress.steps % every == 0
            self._settle(Aftermath(progress.epochs, progress.position + 1, loss, is_recorded))
        if not progress.position:
            raise UsageError(
                f"{type(self.source).__name__} gave no batches in epoch {progress.epochs}."
            )
        self._settle(Aftermath(progress.epochs + 1, 0, None, every is None))
        return True

    def _should_stop(self) -> bool:
        trainer, limits = self.trainer, self.limits
        stop = self._state.stop_requested
        stop |= limits.steps is not None and trainer.progress.steps >= limits.steps
        stop |= limits.seconds is not None and time.monotonic() - self.started >= limits.seconds
        for callback in self.callbacks:
            stop |= bool(callback.should_stop(trainer))
        return trainer.strategy.any(stop)

    def _settle(self, aftermath: Aftermath) -> None:
        """End a step or an epoch. After an interrupt, this does only what was left undone."""
        state, progress = self._state, self._state.progress
        state.aftermath, state.half_done, aftermath.in_doubt = aftermath, False, False
        progress.epochs, progress.position = aftermath.epochs, aftermath.position
        if aftermath.loss is not None:
            self._tell("on_step", aftermath, aftermath.loss)
        if aftermath.is_recorded and (progress.totals or aftermath.record):
            self._record(aftermath)
        state.watch_average()
        self._tell("on_settled", aftermath)
        state.aftermath = None

    def _record(self, aftermath: Aftermath) -> None:
        """Add a record to the history, and show it to the callbacks and the schedule."""
        trainer, progress = self.trainer, self.trainer.progress
        if aftermath.record is None:
            figures = self._runner.objective.figures(progress.totals)
            scores = {} if self.validation is None else trainer.evaluate(self.validation)
            figures |= {f"validation_{name}": score for name, score in scores.items()}
            aftermath.record = {"step": progress.steps, "epoch": progress.epochs, **figures}
        progress.totals = []
        if not progress.history or progress.history[-1] is not aftermath.record:
            progress.history.append(aftermath.record)
        self._tell("on_record", aftermath, aftermath.record)
        if trainer.schedule is not None:
            if aftermath.schedule is None:
                trainer.schedule.observe(aftermath.record, seen := copy.deepcopy(progress.schedule))
                aftermath.schedule = seen
            progress.schedule = aftermath.schedule

    def _tell(self, event: str, aftermath: Aftermath, *details: Any) -> None:
        """Call each callback's method for an event, unless that has been done."""
        for key, callback in self._keyed.items():
            method = getattr(callback, event)
            listens = getattr(method, "__func__", None) is not getattr(Callback, event)
            if listens and (event, key) not in aftermath.told:
                self._in_hand = event, key
                method(self.trainer, *details)
                aftermath.told.add((event, key))
                self._in_hand = None
