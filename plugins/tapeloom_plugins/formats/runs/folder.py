"""A run folder as something to load from and save to."""

import contextlib
from pathlib import Path
from typing import Literal

import attrs

import tapeloom as tl
from tapeloom_plugins.formats.runs.lineage import check_descent, progress_of
from tapeloom_plugins.formats.runs.versions import read_latest, version_path, versions
from tapeloom_plugins.formats.runs.writer import Writer, best_of
from tapeloom_plugins.formats.tape_format.reading import read_tape


@attrs.frozen
class RunFolder(tl.Serializer):
    """A folder of numbered checkpoints.

    Attributes:
        version: Which to read: `"latest"` (the default), `"best"` or a number.
    """

    version: Literal["latest", "best"] | tl.Positive[int] | None = None

    @classmethod
    def recognises(cls, path: Path, head: bytes) -> bool:
        return path.is_dir()

    def read(self, path: Path) -> tl.Snapshot:
        return self._read(path, tensors=True)

    def outline(self, path: Path) -> tl.Snapshot:
        return self._read(path, tensors=False)

    def save(self, snapshot: tl.Snapshot, path: Path, *, backup: bool = False) -> None:
        """Add a checkpoint of the folder's own run, unless the newest is the same."""
        if self.version is not None or "trainer" not in snapshot:
            raise tl.UsageError(
                f"{path} is a folder, which takes only a Trainer, as its next version. "
                "To save anything else, name a file, such as model.tape."
            )
        with contextlib.closing(Writer(path, keep="auto")) as writer:
            if (saved := writer.resume()) is not None:
                check_descent(saved, snapshot, path)
            if not writer.holds(snapshot):
                writer.add(snapshot, prune=False)
            writer.record(progress_of(snapshot, path)["history"])

    def _read(self, folder: Path, *, tensors: bool) -> tl.Snapshot:
        if self.version in (None, "latest"):
            return _latest(folder, tensors)
        missing = None
        while (version := self._number(folder)) != missing:
            try:
                return read_tape(version_path(folder, version), tensors=tensors)
            except FileNotFoundError:  # A writer may just have replaced the best.
                missing = version
        present = ", ".join(map(str, versions(folder)[-20:])) or "none"
        raise tl.FileError(f"{folder} has no version {missing}. Its versions are: {present}.")

    def _number(self, folder: Path) -> int:
        if isinstance(self.version, int):
            return self.version
        if (best := best_of(_latest(folder, tensors=False))) is None:
            raise tl.FileError(
                f"No checkpoint in {folder} has a validation score, so none is the best. "
                "Load the latest, or give fit validation data."
            )
        return int(best["version"])


def _latest(folder: Path, tensors: bool) -> tl.Snapshot:
    if (found := read_latest(folder, tensors=tensors)) is None:
        raise tl.FileError(f"{folder} holds no checkpoint, such as v000001.tape.")
    return found[1]
