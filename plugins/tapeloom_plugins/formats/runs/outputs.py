"""Refusing to write a file over a run's checkpoint, or over what a job reads."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import tapeloom as tl
from tapeloom_plugins.formats.runs.versions import is_checkpoint_name
from tapeloom_plugins.formats.tape_format.reading import read_tape

_Path: TypeAlias = str | os.PathLike[str]
_SIGNS_OF_A_RUN = (".lock", "history.jsonl")


def protect_checkpoints(path: _Path, run: _Path | None = None) -> None:
    """Refuse a path that is a checkpoint, or would be taken for one. Every save passes here."""
    real = Path(os.path.realpath(path))
    if not is_checkpoint_name(real.name.lower()):
        return
    in_run = any(os.path.exists(real.with_name(name)) for name in _SIGNS_OF_A_RUN)
    with contextlib.suppress(OSError, tl.FileError):  # A run may have been copied without those.
        in_run = in_run or "run" in read_tape(real, tensors=False)
    if in_run or (run and real.parent == Path(os.path.realpath(run))):
        raise tl.UsageError(
            f"Writing {path} would overwrite or imitate a run's checkpoint, which only that run "
            "may write. Name another file, such as model.tape."
        )


def check_output(path: _Path, run: _Path | None = None, *, reads: Iterable[object] = ()) -> None:
    """Before a job starts, refuse a path at which its result could not be written, or would harm.

    Args:
        path: Where the result is to go.
        run: The folder that the job itself saves in, which may not exist yet.
        reads: What the job is given. Those that are paths are never written over.
    """
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise tl.UsageError(f"Expected the path of a file to write, but got {path!r:.80}.")
    real = Path(os.path.realpath(path))
    is_run = run and real == Path(os.path.realpath(run))
    try:
        for given in (Path(each) for each in reads if isinstance(each, str | os.PathLike)):
            if real.exists() and given.exists() and real.samefile(given):
                raise tl.UsageError(
                    f"Writing {path} would overwrite {given}, an original, which is never changed. "
                    "Name another file."
                )
        if is_run or not real.parent.is_dir() or (real.exists() and not real.is_file()):
            raise tl.FileError(f"Cannot write {path}. Name a file in a folder that exists.")
        protect_checkpoints(path, run)
        tempfile.TemporaryFile(dir=real.parent).close()
    except OSError as error:
        raise tl.FileError(f"Cannot write {path}: {error.strerror or error}.") from error
