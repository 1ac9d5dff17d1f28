"""The training loop. Its conveniences are callbacks."""

import contextlib
import copy
import logging
import math
import time
from typing import NotRequired, TypedDict, cast

import tapeloom as tl
from tapeloom.extend import Names, differences
from tapeloom.internal import Limits, RunState, well_formed
from tapeloom_plugins.training.fitting.comparing import RunChanges
from tapeloom_plugins.training.fitting.cursor import Cursor, open_epoch, seeks
from tapeloom_plugins.training.fitting.many_steps import intervals, listens, take_steps
from tapeloom_plugins.training.sources.arrays import Epoch


class _Pending(TypedDict):
    """What follows a step or an epoch, written down so that an interrupt loses none of it.

    Attributes:
        epochs: The count of epochs that the run has reached.
        position: Likewise its position in the epoch.
        loss: The step's loss, or None after several steps and at the end of an epoch.
        is_recorded: Whether the history gets a record.
        told: Each event and callback that has been dealt with.
        record: That record, once it has been made.
        schedule: The schedule's state, once it has seen the record.
        in_callback: Whether an interrupt came inside a callback, which may be partly done.
    """

    epochs: int
    position: int
    loss: float | None
    is_recorded: bool
    told: set[tuple[str, str]]
    record: NotRequired[dict[str, float]]
    schedule: NotRequired[dict[str, object]]
    in_callback: NotRequired[bool]


def is_half_done(state: RunState) -> bool:
    """Whether an interrupt left some change half done, so that a checkpoint is the better start."""
    return state.half_done or bool(state.pending and state.pending.get("in_callback"))


def run_loop(trainer: tl.Trainer) -> None:
    """Resume, train and finish, as `trainer.fitting` says."""
    _Loop(trainer).run()


class _Loop:
    def __init__(self, trainer: tl.Trainer) -> None:
        assert trainer.fitting is not None
        self._trainer, self._fit, self._state = trainer, trainer.fitting, trainer.fitting.state
        names = Names()  # The keys of the callbacks' saved state are their class names.
        self._callbacks = {names.fresh(type(each).__name__): each for each in self._fit.callbacks}
        self._running = False  # Whether they have been restored and started.
        self._in_hand: tuple[str, str] | None = None
        self._intervals = [1]  # At their multiples, a step must be settled before the next.

    def run(self) -> None:
        trainer, state = self._trainer, self._state
        with contextlib.ExitStack() as stack:
            for callback in self._fit.callbacks:
                stack.callback(callback.close)
            try:
                self._start()
                if state.pending is not None:
                    self._settle(cast(_Pending, state.pending))
                epochs = math.inf if self._fit.limits.epochs is None else self._fit.limits.epochs
                while trainer.progress.epochs < epochs and self._epoch():
                    pass
                trainer.progress.callbacks.update(self._callback_states())
                for callback in reversed(self._fit.callbacks):
                    callback.on_end(trainer)
                trainer.progress.callbacks.update(self._callback_states())
                state.interrupted = False
            except BaseException as error:
                self._break_off(interrupted=not isinstance(error, Exception))
                raise

    def _callback_states(self) -> dict[str, object]:
        states = {key: each.state() for key, each in self._callbacks.items() if self._running}
        return {key: state for key, state in states.items() if state is not None}

    def _start(self) -> None:
        trainer, fit, state = self._trainer, self._fit, self._state
        resuming = [callback for callback in fit.callbacks if callback.resumes]
        if resuming and fit.identity["training"] is None:
            raise tl.UsageError(
                f"{type(fit.source).__name__} must define identity(), so that a resumed run "
                "can tell whether it has the same data."
            )
        steps = trainer.progress.steps
        for callback in resuming:
            callback.on_start(trainer)
        if state.half_done and not fit.allow_changes:
            raise tl.UsageError(
                "An interrupt left this trainer halfway through a step, and there is no checkpoint "
                "to go back to. Make a new model and trainer, or pass allow_changes=True to carry "
                "on from its state as it is."
            )
        state.half_done = False
        self._adopt_data(is_saved=bool(resuming) or state.restored)
        self._align_ranks()
        self._count_limits(resumed=trainer.progress.steps != steps)
        for key, callback in self._callbacks.items():
            if key in trainer.progress.callbacks:
                with well_formed():
                    callback.restore(copy.deepcopy(trainer.progress.callbacks[key]))
        for callback in fit.callbacks[len(resuming) :]:
            callback.on_start(trainer)
        fit.watches_gradients = any(listens(each, "on_gradients") for each in fit.callbacks)
        self._intervals = [*intervals(fit.callbacks), *filter(None, [fit.validate_every])]
        if getattr(trainer.step, "__func__", None) is not tl.Trainer.step:
            self._intervals.append(1)
        fit.callback_states, self._running = self._callback_states, True

    def _adopt_data(self, *, is_saved: bool) -> None:
        """Note the data that `fit` was given. A saved run takes other data only if allowed to.

        New training data starts the epoch afresh. New validation data makes the old scores
        meaningless, so the callbacks, the schedule and the kept weights start afresh.
        """
        fit, state, progress = self._fit, self._state, self._state.progress
        before, now = progress.data, fit.identity
        fit.new_data = bool(
            differences(before["training"], now["training"]) if before else progress.steps
        )
        if before is not None and (changes := differences(before, now, "data")):
            if is_saved:
                RunChanges([], [], changes).check(allow_changes=fit.allow_changes)
            if fit.new_data:
                progress.position, progress.totals, state.carried = 0, [], {}
                state.pending = state.cursor = None
            if now["validation"] is None or differences(before["validation"], now["validation"]):
                progress.callbacks, progress.schedule, state.kept = {}, {}, {}
        progress.data, state.restored = now, False

    def _count_limits(self, *, resumed: bool) -> None:
        """Limits are totals, but those that other data has used up count from here."""
        fit, state, progress, given = self._fit, self._state, self._state.progress, self._fit.limits

        def count_from(epochs: int, steps: int) -> str | None:
            """Return `"epochs"` or `"steps"`, if that limit is then reached."""
            progress.limits_from = epochs, steps
            last_epoch = None if given.epochs is None else epochs + given.epochs
            last_step = None if given.steps is None else steps + given.steps
            fit.limits = Limits(last_epoch, last_step, given.seconds)
            if given.epochs and progress.epochs - epochs >= given.epochs:
                return "epochs"
            return "steps" if given.steps and progress.steps - steps >= given.steps else None

        reached = count_from(*((0, 0) if fit.new_data else progress.limits_from))
        if fit.identity["training"] is None and self._cursor() is None:  # Known only as an object.
            fit.new_data |= bool(reached) and not state.interrupted
            state.cursor = Cursor(fit.source, iter(()))
        if reached and fit.new_data:
            count_from(progress.epochs, progress.steps)
        elif reached and not state.interrupted and not self._trainer.strategy.rank:
            logging.getLogger("tapeloom").log(
                logging.INFO if resumed else logging.WARNING,  # A finished run is often resumed.
                f"Nothing to train: max_{reached}={getattr(given, reached)} is already reached. "
                "Limits are totals that include earlier calls on this data, so give a larger one.",
            )

    def _break_off(self, *, interrupted: bool) -> None:
        """Note how far an error or an interrupt let the latest step come."""
        state, pending = self._state, cast(_Pending | None, self._state.pending)
        state.interrupted |= interrupted
        state.progress.callbacks.update(self._callback_states())
        if self._running and (first := state.began_from()) is not None:
            state.note_origin(first)  # The model's weights, which may be unsaved, are this run's.
        if self._running and not interrupted:  # To try the same again would fail again.
            state.pending, state.half_done = None, False
        elif pending is not None and self._in_hand and self._in_hand not in pending["told"]:
            # A callback with no state of its own can be told again. Any other may be half changed.
            pending["in_callback"] = True
            state.half_done |= self._callbacks[self._in_hand[1]].state() is not None

    def _align_ranks(self) -> None:
        """Refuse ranks that would draw different batches, and so skip some rows unnoticed."""
        trainer, progress = self._trainer, self._state.progress
        run = {"data": progress.data, "seed": trainer.model.seed, "steps": progress.steps}
        if trainer.strategy.size > 1 and (
            found := differences(trainer.strategy.lead(lambda: run), run)
        ):
            raise tl.UsageError(
                f"From rank 0 to rank {trainer.strategy.rank}, {'; '.join(found[:4])}. "
                "Give every rank the same seed and the whole data: each takes its own rows."
            )
        self._state.runner.align()

    def _cursor(self) -> Cursor | None:
        """Return the cursor of an earlier `fit` on the very same source."""
        cursor = self._state.cursor
        return cursor if isinstance(cursor, Cursor) and cursor.source is self._fit.source else None

    def _epoch(self) -> bool:
        """Run the rest of an epoch, and return whether it finished."""
        trainer, fit, progress = self._trainer, self._fit, self._state.progress
        cursor, every = self._cursor(), fit.validate_every
        if cursor is None or cursor.place != (progress.epochs, progress.position):
            shared = trainer.strategy.size > 1
            cursor = open_epoch(fit.source, progress, trainer.model.seed, shared=shared)
        if fit.identity["training"] is not None:  # A trainer holds on to no data without need.
            self._state.cursor = None
        takes_many = isinstance(cursor.batches, Epoch) and 1 not in self._intervals
        for batch in cursor:
            if self._should_stop():
                cursor.drawn, cursor.place = batch, (progress.epochs, progress.position)
                if not seeks(fit.source):
                    self._state.cursor = cursor
                return False
            if takes_many and self._take_many(cast(Epoch, cursor.batches)):
                continue
            fit.stepping = True
            loss = trainer.step(batch)
            fit.stepping = False
            is_recorded = every is not None and progress.steps % every == 0
            self._settle(_pending(progress.epochs, progress.position + 1, loss, is_recorded))
        if not progress.position:
            raise tl.UsageError(
                f"{type(fit.source).__name__} gave no batches in epoch {progress.epochs}."
            )
        self._settle(_pending(progress.epochs + 1, 0, None, every is None))
        return True

    def _take_many(self, epoch: Epoch) -> bool:
        """Take the steps up to the next event in one call, if that can be done."""
        state, progress, fit = self._state, self._state.progress, self._fit
        last = math.inf if fit.limits.steps is None else fit.limits.steps
        most = min([last - progress.steps, *(n - progress.steps % n for n in self._intervals)])
        position, every = progress.position, fit.validate_every

        def note(taken: int) -> None:
            is_recorded = every is not None and progress.steps % every == 0
            progress.position = epoch.position = position + taken
            state.pending = _pending(progress.epochs, progress.position, None, is_recorded)

        if taken := take_steps(self._trainer, epoch, most, note):
            self._settle(cast(_Pending, state.pending))
        return bool(taken)

    def _should_stop(self) -> bool:
        trainer, limits, started = self._trainer, self._fit.limits, self._fit.started
        stop = self._state.stop_requested
        stop |= limits.steps is not None and self._state.progress.steps >= limits.steps
        stop |= limits.seconds is not None and time.monotonic() - started >= limits.seconds
        for callback in self._fit.callbacks:
            stop |= bool(callback.should_stop(trainer))
        return trainer.strategy.any(stop)

    def _settle(self, pending: _Pending) -> None:
        """End a step or an epoch. After an interrupt, this does only what was left undone."""
        state, progress = self._state, self._state.progress
        state.pending, state.half_done, pending["in_callback"] = pending, False, False
        progress.epochs, progress.position = pending["epochs"], pending["position"]
        if pending["loss"] is not None:
            self._tell("on_step", pending, pending["loss"])
        if pending["is_recorded"] and (progress.totals or "record" in pending):
            self._record(pending)
        state.watch_average()
        self._tell("on_settled", pending)
        state.pending = None

    def _record(self, pending: _Pending) -> None:
        """Add a record to the history, and show it to the callbacks and the schedule."""
        trainer, progress, validation = self._trainer, self._state.progress, self._fit.validation
        if "record" not in pending:
            figures = self._state.runner.objective.figures(progress.totals)
            scores = {} if validation is None else trainer.evaluate(validation)
            figures |= {f"validation_{name}": score for name, score in scores.items()}
            pending["record"] = {"step": progress.steps, "epoch": progress.epochs, **figures}
        progress.totals, history, record = [], progress.history, pending["record"]
        is_listed = bool(history) and history[-1].get("step") == record["step"]
        history[len(history) - is_listed :] = [record]
        self._tell("on_record", pending, record)
        if trainer.schedule is not None:
            if "schedule" not in pending:
                trainer.schedule.observe(record, seen := copy.deepcopy(progress.schedule))
                pending["schedule"] = seen
            progress.schedule = pending["schedule"]

    def _tell(self, event: str, pending: _Pending, *details: object) -> None:
        """Call each callback's method for an event, unless that has been done."""
        for key, callback in self._callbacks.items():
            if listens(callback, event) and (event, key) not in pending["told"]:
                self._in_hand = event, key
                getattr(callback, event)(self._trainer, *details)
                pending["told"].add((event, key))
                self._in_hand = None


def _pending(epochs: int, position: int, loss: float | None, is_recorded: bool) -> _Pending:
    return _Pending(
        epochs=epochs, position=position, loss=loss, is_recorded=is_recorded, told=set()
    )
