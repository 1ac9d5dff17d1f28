"""Finding and reading a folder's numbered checkpoints."""

import os
import re
import warnings
from pathlib import Path

import tapeloom as tl
from tapeloom.extend import reader_for
from tapeloom_plugins.formats.tape_format.errors import DamageError
from tapeloom_plugins.formats.tape_format.reading import read_tape

_NAME = re.compile(r"v([0-9]{6}|[1-9][0-9]{6,17})\.tape")


def version_path(folder: Path, version: int) -> Path:
    """Return the file that holds a version."""
    return folder / f"v{version:06d}.tape"


def is_checkpoint_name(name: str) -> bool:
    """Whether a run would take a file of this name for one of its versions."""
    return bool(_NAME.fullmatch(name))


def versions(folder: Path) -> list[int]:
    """Return the numbers of the checkpoints, oldest first. Other files are ignored."""
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    # Not `is_file`: a checkpoint that a writer has just deleted must stay in the list, so that
    # the reader fails to open it and lists the folder again.
    return sorted(int(match[1]) for match in matches if not (folder / match[0]).is_dir())


def checkpoint_paths(folder: Path) -> list[Path]:
    """Return the files of the checkpoints, oldest first."""
    return [version_path(folder, version) for version in versions(folder)]


def read_latest(folder: Path, *, tensors: bool = True) -> tuple[int, tl.Snapshot] | None:
    """Return the newest sound checkpoint and its number, or None if the folder has none at all.

    Only damage is passed over. A newer format or a failing disk is an error, because to carry on
    from an older checkpoint would throw away work that is still there.
    """
    listed = versions(folder)
    while listed:
        faults: list[tl.FileError] = []
        for version in reversed(listed):
            path = version_path(folder, version)
            try:
                snapshot = read_tape(path, tensors=tensors)
            except DamageError as error:
                faults.append(_explained(path, error))
            except FileNotFoundError:
                if (fresh := versions(folder)) != listed:  # A writer has moved on.
                    listed = fresh
                    break
            else:
                for fault in faults:
                    message = f"{fault} Skipping it for {path.name}."
                    warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
                return version, snapshot
        else:
            if faults:
                raise tl.FileError(f"No checkpoint in {folder} is sound. {faults[0]}")
            break
    return None


def _explained(path: Path, error: DamageError) -> tl.FileError:
    """Return the clearest error for a checkpoint that cannot be read.

    The core has better messages for an empty file, a pickle and a Git LFS pointer.
    """
    try:
        reader_for(path)
    except tl.FileError as better:
        return better
    return error
