"""The callback that saves a run and resumes it."""

import os
from pathlib import Path
from typing import Any, Literal

import tapeloom as tl
from tapeloom.extend import checked, take_snapshot
from tapeloom_plugins.formats.runs.lineage import check_descent, progress_of
from tapeloom_plugins.formats.runs.writer import Writer
from tapeloom_plugins.training.monitoring import monitored, sign_of


class Checkpoints(tl.Callback):
    """Resume from a run folder, and save in it: at intervals, at each best score and at the end.

    Args:
        folder: Made if it does not exist.
        every: Save once in this many steps, and not after each epoch.
        keep: How many of the newest checkpoints stay, beside the best. None keeps all.
        monitor: The figure in the history that decides the best checkpoint. By default the one
            that `EarlyStopping` watches, or else `"validation_loss"`.
        best: Whether that should be low or high. By default high only for an accuracy.
    """

    resumes = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None = None,
        *,
        keep: int | None = 3,
        monitor: str | None = None,
        best: Literal["lowest", "highest"] | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise tl.UsageError(f"The run folder must be a path, but got {folder!r}.")
        self.folder = Path(folder)
        self.every: int | None = checked("save_every", every, tl.Positive[int] | None)
        self.keep: int | None = checked("keep", keep, tl.Positive[int] | None)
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
            if self._saved_step != trainer.progress.steps or not writer.holds(snapshot):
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
        self._writer = Writer(self.folder.absolute(), self.keep)
        if (saved := self._writer.resume()) is None:
            return None
        stored, progress = progress_of(saved, self.folder), trainer.progress
        self._saved_step = stored["steps"]
        never_fitted = progress.data is None and stored["data"] is not None
        if progress.steps < stored["steps"] or (progress.steps == stored["steps"] and never_fitted):
            return saved
        check_descent(saved, take_snapshot(trainer), self.folder, allow_changes=allow_changes)
        return None

    def _settle(self, trainer: tl.Trainer, due: bool, recorded: bool) -> None:
        best = self._new_best(trainer) if recorded else None
        if due or best:
            self._opened().add(take_snapshot(trainer), best)
            self._saved_step = trainer.progress.steps
        self._opened().record(trainer.progress.history)

    def _new_best(self, trainer: tl.Trainer) -> tuple[str, float] | None:
        """Return the name and value of the monitored figure, if the last record is the best."""
        assert trainer.fitting is not None
        record = trainer.progress.history[-1]
        watchers: list[Any] = [self] if self.monitor else []
        watchers += [
            callback
            for callback in trainer.fitting.callbacks
            if isinstance(callback, tl.callbacks.EarlyStopping)
        ]
        monitor = watchers[0].monitor if watchers else "validation_loss"
        if monitor not in record and self.monitor is None:
            return None
        score = float(monitored(record, monitor, "Checkpoints"))
        sign = sign_of(monitor, self.best or (watchers[0].best if watchers else None))
        better = self._opened().beats_best(trainer.progress.data, monitor, score, sign)
        return (monitor, score) if better else None
