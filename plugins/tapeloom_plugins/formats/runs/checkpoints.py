"""The callback that saves a run and resumes it."""

import contextlib
import os
import weakref
from pathlib import Path
from typing import Any, BinaryIO, Literal

import attrs

import tapeloom as tl
from tapeloom.extend import checked, take_snapshot, upgrade
from tapeloom_plugins.formats.runs.lineage import check_descent, progress_of
from tapeloom_plugins.formats.runs.versions import checkpoint_paths
from tapeloom_plugins.formats.runs.writer import Keep, Score, Writer
from tapeloom_plugins.formats.tape_format.reading import read_tape
from tapeloom_plugins.training.fitting.comparing import compare_runs, holds_first_weights
from tapeloom_plugins.training.fitting.loop import is_half_done
from tapeloom_plugins.training.monitoring import monitored, sign_of


@attrs.define
class _Memory:
    """What one trainer's `fit` in one folder leaves for the next, in case it is interrupted.

    Attributes:
        locks: The files that hold the folder's lock. An interrupt can prevent their closing.
        unsaved: Whether the trainer was changed between calls of `fit` since its last checkpoint,
            so that going back to that would not repeat the run.
    """

    locks: list[BinaryIO] = attrs.Factory(list)
    unsaved: bool = False


_memories: weakref.WeakKeyDictionary[tl.Trainer, dict[Path, _Memory]] = weakref.WeakKeyDictionary()


class Checkpoints(tl.Callback):
    """Resume from a run folder, and save in it: at intervals, at each best score and at the end.

    Args:
        folder: Made if it does not exist.
        every: Save once in this many steps, and not after each epoch.
        keep: How many of the newest checkpoints stay, beside the best. None keeps all. By
            default as many as the run has kept so far, which for a new run is 3.
        monitor: The figure in the history that decides the best checkpoint. By default the one
            that `EarlyStopping` watches, or else the run's so far, or else `"validation_loss"`.
        best: Whether that should be low or high. By default high for an accuracy, F1 and such.
    """

    resumes = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None = None,
        *,
        keep: Keep = "auto",
        monitor: str | None = None,
        best: Literal["lowest", "highest"] | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise tl.UsageError(f"The run folder must be a path, but got {folder!r}.")
        self.folder = Path(folder)
        self.every: int | None = checked("save_every", every, tl.Positive[int] | None)
        self.keep: Keep = checked("keep", keep, Keep)
        self.monitor: str | None = checked("monitor", monitor, str | None)
        self.best: str | None = checked("best", best, Literal["lowest", "highest", None])
        self._writer: Writer | None = None  # On the leading rank alone.
        self._saved_step: int | None = None
        self._step = self._records = 0

    def on_start(self, trainer: tl.Trainer) -> None:
        assert trainer.fitting is not None
        allow_changes = trainer.fitting.allow_changes
        snapshot = trainer.strategy.lead(lambda: self._open(trainer, allow_changes))
        if snapshot is not None:
            trainer.restore(snapshot, allow_changes=allow_changes)
        self._step, self._records = trainer.progress.steps, len(trainer.progress.history)
        if trainer.fitting.state.interrupted and snapshot is None:  # A save may still be due.
            history = trainer.progress.history
            self._records -= bool(history) and history[-1].get("step") == self._step
            self._step = -1
        trainer.strategy.lead(lambda: self._opened().record(trainer.progress.history))

    def on_settled(self, trainer: tl.Trainer) -> None:
        progress = trainer.progress
        if self.every is None:
            due = progress.position == 0
        else:  # This event comes twice for an epoch's last step, which is saved only once.
            due = progress.steps % self.every == 0 and progress.steps != self._step
        recorded = len(progress.history) != self._records
        self._step, self._records = progress.steps, len(progress.history)
        if due or recorded:
            trainer.strategy.lead(lambda: self._settle(trainer, due, recorded))

    def on_end(self, trainer: tl.Trainer) -> None:
        def finish() -> None:
            writer, snapshot = self._opened(), take_snapshot(trainer)
            # A run's last checkpoint holds all of its history, so that it can be copied alone.
            held = self._saved_step == trainer.progress.steps and writer.holds(snapshot)
            if not held or writer.relies_on_archive:
                writer.add(snapshot)
            writer.record(trainer.progress.history)

        trainer.strategy.lead(finish)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = self._saved_step = None

    def _opened(self) -> Writer:
        assert self._writer is not None
        return self._writer

    def _open(self, trainer: tl.Trainer, allow_changes: bool) -> tl.Snapshot | None:
        """Lock the folder, and return its newest checkpoint if the trainer is behind that."""
        assert trainer.fitting is not None
        memory = self._memory(trainer)
        while memory.locks:
            memory.locks.pop().close()
        self._writer = Writer(self.folder.absolute(), self.keep, memory.locks)
        if (saved := self._writer.resume()) is None:
            return None
        stored, progress = progress_of(saved, self.folder), trainer.progress
        self._saved_step = stored["steps"]
        never_fitted = progress.data is None and stored["data"] is not None
        behind = progress.steps < stored["steps"] or (
            progress.steps == stored["steps"] and never_fitted
        )
        if behind or (is_half_done(trainer.fitting.state) and not memory.unsaved):
            memory.unsaved = False
            _trace_origin(saved, trainer, self.folder)
            return saved
        live = take_snapshot(trainer)
        check_descent(saved, live, self.folder, allow_changes=allow_changes)
        if not trainer.fitting.state.interrupted:
            memory.unsaved = not self._writer.holds(live)
        return None

    def _memory(self, trainer: tl.Trainer) -> "_Memory":
        return _memories.setdefault(trainer, {}).setdefault(self.folder.absolute(), _Memory())

    def _settle(self, trainer: tl.Trainer, due: bool, recorded: bool) -> None:
        best = self._new_best(trainer) if recorded else None
        if due or best:
            self._opened().add(take_snapshot(trainer), best, use_archive=True)
            self._saved_step, self._memory(trainer).unsaved = trainer.progress.steps, False
        self._opened().record(trainer.progress.history)

    def _new_best(self, trainer: tl.Trainer) -> Score | None:
        """Return the monitored figure, if the last record is the best."""
        assert trainer.fitting is not None
        record = trainer.progress.history[-1]
        watchers: list[Any] = [self] if self.monitor else []
        watchers += [
            callback
            for callback in trainer.fitting.callbacks
            if isinstance(callback, tl.callbacks.EarlyStopping)
        ]
        writer, data = self._opened(), trainer.progress.data
        monitor, sign = writer.best_figure(data) or ("validation_loss", None)
        if watchers:
            monitor, sign = watchers[0].monitor, None
        if monitor not in record and self.monitor is None:
            return None
        if sign is None or self.best:
            sign = sign_of(monitor, self.best or (watchers[0].best if watchers else None))
        score = Score(monitor, float(monitored(record, monitor, "Checkpoints")), sign)
        return score if writer.beats_best(data, score) else None


def _trace_origin(saved: tl.Snapshot, trainer: tl.Trainer, folder: Path) -> None:
    """Let a trainer that began from the weights of an earlier checkpoint count as the same run."""
    assert trainer.fitting is not None
    if compare_runs(upgrade(saved), live := take_snapshot(trainer)).start:
        for path in checkpoint_paths(folder):
            with contextlib.suppress(OSError, tl.FileError):
                if holds_first_weights(upgrade(read_tape(path)), live):
                    return trainer.fitting.state.note_origin(saved["trainer"]["first_weights"])
    return None
