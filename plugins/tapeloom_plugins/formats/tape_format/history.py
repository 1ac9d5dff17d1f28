"""The archive of a run's history, which keeps a checkpoint's cost from growing with the run.

Each full batch of records is written once, to a file in the run's `history` folder that also names
the file before it. A checkpoint then holds only the latest records, and the name of the last file.
"""

import hashlib
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import tapeloom as tl
from tapeloom.extend import atomic_write
from tapeloom_plugins.formats.tape_format.writing import write_tape

RECORDS_IN_A_FILE = 100
_FOLDER = "history"
_NAME = re.compile(r"([0-9]{9})-[0-9a-f]{16}\.tape")


class Archive:
    """The writer of the archive in one run folder, for one run whose history only grows."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / _FOLDER
        self._count, self._last = 0, ""

    def shortened(self, snapshot: tl.Snapshot) -> tl.Snapshot:
        """Return a checkpoint without the records that are in the archive, after adding to that."""
        trainer = snapshot["trainer"]
        history = trainer["progress"]["history"]
        if len(history) < self._count:
            self._count, self._last = 0, ""
        while len(history) > (end := self._count + RECORDS_IN_A_FILE):
            content = {"version": 1, "previous": self._last, "records": history[self._count : end]}
            # Named by its content, so that a run which goes back never overwrites what is in use.
            name = f"{end:09d}-{hashlib.sha256(repr(content).encode()).hexdigest()[:16]}.tape"
            if not (self._folder / name).exists():
                self._folder.mkdir(exist_ok=True)
                with atomic_write(self._folder / name) as file:
                    write_tape(cast(tl.Snapshot, content), file)
            self._count, self._last = end, name
        if not self._last:
            return snapshot
        progress = trainer["progress"] | {"history": history[self._count :]}
        run = snapshot["run"] | {"earlier_history": self._last}
        shorter = snapshot.copy()
        shorter["trainer"], shorter["run"] = trainer | {"progress": progress}, run
        return shorter


def completed(snapshot: tl.Snapshot, path: Path, read: Callable[[Path], Any]) -> tl.Snapshot:
    """Put the archived records back in the checkpoint from `path`. `read` reads one file."""
    match snapshot:
        case {"run": {"earlier_history": str(name)}, "trainer": {"progress": {"history": list()}}}:
            del snapshot["run"]["earlier_history"]
        case _:
            return snapshot
    parts, limit = [snapshot["trainer"]["progress"]["history"]], "x"
    try:
        while name:
            if not _NAME.fullmatch(name) or name >= limit:
                raise tl.FileError(f"{name!r} is not the name of an earlier part.")
            content, limit = read(path.parent / _FOLDER / name), name
            name = content["previous"]
            parts.append(list(content["records"]))
    # Any other OSError may pass, and a resume must not drop the records for good.
    except (FileNotFoundError, tl.FileError, KeyError, TypeError) as error:
        message = f"{path} opens without the first records of its history, which are lost: {error}"
        warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
    snapshot["trainer"]["progress"]["history"] = [r for part in reversed(parts) for r in part]
    return snapshot
