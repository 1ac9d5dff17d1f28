"""Paths that a user gives: refusing an empty one, and checking an output before the work."""

import os
import tempfile
from pathlib import Path
from typing import Any

import click

import tapeloom as tl
from tapeloom_plugins.formats.runs.versions import is_checkpoint_name

_SIGNS_OF_A_RUN = (".lock", "history.jsonl")


class NamedPath(click.Path):
    """A path that is not empty. An unset shell variable would otherwise mean the working folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("The path is empty. Name a file or folder.", param, ctx)
        return super().convert(value, param, ctx)


def check_output(path: str | os.PathLike[str], run: str | os.PathLike[str] | None = None) -> None:
    """Refuse a path at which no file can be written, or at which a file would harm a run.

    `run` is the folder that the job itself saves in, which may not exist yet.
    """
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise tl.UsageError(f"Expected the path of a file to write, but got {path!r:.80}.")
    real = Path(os.path.realpath(path))
    own = Path(os.path.realpath(run)) if run else None
    try:
        if real == own or not real.parent.is_dir() or (real.exists() and not real.is_file()):
            raise tl.FileError(f"Cannot write {path}. Name a file in a folder that exists.")
        in_run = real.parent == own or any(
            real.with_name(name).exists() for name in _SIGNS_OF_A_RUN
        )
        if is_checkpoint_name(real.name.lower()) and (in_run or real.exists()):
            raise tl.UsageError(
                f"{path} is the name of a run's checkpoint, which only that run may write. "
                "Name another file, such as model.tape."
            )
        tempfile.TemporaryFile(dir=real.parent).close()
    except OSError as error:
        raise tl.FileError(f"Cannot write {path}: {error.strerror or error}.") from error
