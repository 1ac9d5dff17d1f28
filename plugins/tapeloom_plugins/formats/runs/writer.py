"""Adding to a run folder, under its lock."""

import contextlib
import errno
import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict, cast

import numpy as np

import tapeloom as tl
from tapeloom.extend import differences
from tapeloom.internal import sync_folder
from tapeloom_plugins.formats.runs.lineage import progress_of
from tapeloom_plugins.formats.runs.lock import lock_folder
from tapeloom_plugins.formats.runs.versions import read_latest, version_path, versions
from tapeloom_plugins.formats.tape_format.history import Archive
from tapeloom_plugins.formats.tape_format.reading import read_index, read_tape
from tapeloom_plugins.formats.tape_format.serializer import TapeFile

Keep: TypeAlias = tl.Positive[int] | Literal["auto"] | None

_USUAL_KEEP = 3
_UNFINISHED = re.compile(r"\.(v[0-9]{6,}\.tape|history\.jsonl)\.[0-9a-f]{12}\.tmp")


class Score(NamedTuple):
    """A value of the figure named `monitor`. The lower `sign * score` is, the better."""

    monitor: str
    score: float
    sign: int


class Best(TypedDict):
    """A checkpoint's note of which version has the best `Score`."""

    version: int
    monitor: str
    score: float
    sign: NotRequired[int]


@contextlib.contextmanager
def _using(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise tl.FileError(f"Cannot use the run folder {folder}: {reason}.") from error


def best_of(snapshot: tl.Snapshot) -> Best | None:
    """Return a checkpoint's note of which one was the best when it was written."""
    match snapshot.get("run"):
        case {"best": {"version": int(), "monitor": str(), "score": float()} as best}:
            return cast(Best, dict(best))
    return None


class Writer:
    """The only writer of a folder, until `close`.

    Args:
        folder: Made if it does not exist.
        keep: As for `Checkpoints`.
        opened: A list that is given the file which holds the lock.
    """

    def __init__(self, folder: Path, keep: Keep, opened: list[BinaryIO] | None = None) -> None:
        self._folder, self._asked = folder, keep
        self._keep: int | None = _USUAL_KEEP if keep == "auto" else keep
        self._spared = 0  # Versions up to this were saved under no known limit, and stay.
        self._latest: int | None = None
        self._best: Best | None = None
        self._validation: object = None
        self._damaged: set[int] = set()
        self._written: set[int] = set()
        self._history_refused = False
        self._records: int | None = None
        self._next: int | None = None
        self._archive = Archive(folder)
        self.relies_on_archive = False  # Whether the latest checkpoint that it wrote does.
        with _using(folder):
            if folder.is_file():
                raise tl.FileError(f"{folder} is a file, but a run needs a folder to save in.")
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in new:
                sync_folder(path.parent)
            self._lock = lock_folder(folder, [] if opened is None else opened)

    def close(self) -> None:
        """Let another writer in."""
        self._lock.close()

    def resume(self) -> tl.Snapshot | None:
        """Return the checkpoint to carry on from, if there is one."""
        with _using(self._folder):
            for name in filter(_UNFINISHED.fullmatch, os.listdir(self._folder)):
                with contextlib.suppress(OSError):  # Left by a writer that was killed.
                    os.unlink(self._folder / name)
            if (found := read_latest(self._folder)) is None:
                return None
            (latest, snapshot), present = found, versions(self._folder)
        self._latest, self._damaged = latest, {version for version in present if version > latest}
        self._validation = (progress_of(snapshot, self._folder)["data"] or {}).get("validation")
        if (best := best_of(snapshot)) and best["version"] in present:
            self._best = best
        if self._asked == "auto":
            match snapshot.get("run"):
                case {"keep": int() | None as keep, "spared": int(spared)}:
                    self._keep, self._spared = keep, spared
                case _:
                    self._spared = latest
        return snapshot

    def best_figure(self, data: Mapping[str, object] | None) -> tuple[str, int | None] | None:
        """Return the figure that chose the best checkpoint so far, and its sign if known."""
        best = self._comparable_best(data)
        return None if best is None else (best["monitor"], best.get("sign"))

    def beats_best(self, data: Mapping[str, object] | None, new: Score) -> bool:
        """Whether a score is the best so far."""
        best = self._comparable_best(data)
        if best is None or best["monitor"] != new.monitor:
            return math.isfinite(new.score)
        return bool(new.sign * new.score < new.sign * best["score"])

    def _comparable_best(self, data: Mapping[str, object] | None) -> Best | None:
        """Scores on other validation data say nothing about this."""
        return None if differences((data or {}).get("validation"), self._validation) else self._best

    def holds(self, snapshot: tl.Snapshot) -> bool:
        """Whether the newest checkpoint is this very state."""
        if self._latest is None:
            return False
        try:
            stored = read_tape(version_path(self._folder, self._latest))
        except (OSError, tl.FileError):
            return False
        return not differences({**stored, "run": None}, {**snapshot, "run": None})

    def add(
        self,
        snapshot: tl.Snapshot,
        best: Score | None = None,
        *,
        use_archive: bool = False,
        prune: bool = True,
    ) -> None:
        """Write the next checkpoint, and only then prune.

        Args:
            snapshot: A trainer's.
            best: Its score, if that is the best so far.
            use_archive: Leave the older part of a long history in the folder's archive.
            prune: Remove old checkpoints. A folder that has never been pruned has no limit yet.
        """
        data = progress_of(snapshot, self._folder)["data"]
        with _using(self._folder):
            version = self._next or max(versions(self._folder), default=0) + 1
            while os.path.lexists(version_path(self._folder, version)):
                version += 1
        note = self._comparable_best(data)
        if best is not None:
            note = Best(version=version, monitor=best.monitor, score=best.score, sign=best.sign)
        if not prune and self._spared == (self._latest or 0):
            self._spared = version
        retention = {"keep": self._keep, "spared": self._spared}
        snapshot = snapshot | {"run": {"version": version, "best": note, **retention}}
        with _using(self._folder):
            snapshot = self._archive.shortened(snapshot) if use_archive else snapshot
        TapeFile().save(snapshot, version_path(self._folder, version))
        self._written.add(version)
        self._next, self.relies_on_archive = version + 1, "earlier_history" in snapshot["run"]
        self._latest, self._best, self._validation = version, note, (data or {}).get("validation")
        try:
            if prune:
                self._prune()
        except OSError as error:
            message = f"Old checkpoints in {self._folder} could not be removed: {error}."
            warnings.warn(message, tl.TapeloomWarning, stacklevel=2)

    def _prune(self) -> None:
        if self._keep is None or len(present := versions(self._folder)) <= self._keep:
            return
        for version in list(filter(self._is_checkpoint, present))[: -self._keep]:
            if version > self._spared and (self._best is None or version != self._best["version"]):
                _remove_unless_in_use(version_path(self._folder, version))

    def _is_checkpoint(self, version: int) -> bool:
        """A file that only has the name of one is neither counted nor removed."""
        if version in self._written:
            return True
        path = version_path(self._folder, version)
        try:
            with open(path, "rb") as file:
                read_index(file, path)
        except (tl.FileError, FileNotFoundError, PermissionError):
            return False
        return version not in self._damaged

    def record(self, history: Sequence[Mapping[str, object]]) -> None:
        """Bring `history.jsonl` up to date. It is only a copy of what checkpoints hold."""
        path = self._folder / "history.jsonl"
        if self._records == len(history):
            return
        # At first it may have run ahead of the checkpoint, or end in half a line. It is rewritten
        # in place, because Windows would not replace it while a viewer has it open.
        written, self._records = self._records, None
        with _using(self._folder):
            try:
                with open(path, "wb" if written is None else "ab") as file:
                    file.write("".join(map(_line, history[written:])).encode())
                self._records = len(history)
            except PermissionError:
                if not self._history_refused:
                    message = f"{path} is in use or read-only. It will catch up when it is free."
                    warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
                self._history_refused = True


def _remove_unless_in_use(path: Path) -> None:
    """Windows refuses to remove a file that a reader has open. The next save tries again."""
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno != errno.EACCES:
            raise


def _line(record: Mapping[str, object]) -> str:
    def standard(value: object) -> object:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({str(k): standard(value) for k, value in record.items()}, default=str) + "\n"
