"""Replacing a file so that a crash leaves the old one or the new one, never a mixture."""

import contextlib
import errno
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tapeloom._base.errors import FileError, TapeloomWarning
from tapeloom._base.sharing import replace_in_turn


class _SetAsideError(FileError):
    """A file was written in full, but under another name than was asked for."""


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, backup: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, durably, if the block succeeds.

    With `backup`, the file that is replaced stays as `path` plus `.bak`.
    """
    with _replacing(Path(os.path.realpath(path)), backup=backup) as file:
        yield file


@contextlib.contextmanager
def _replacing(path: Path, *, backup: bool = False, like: Path | None = None) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}.tmp")
    try:
        if (existed := path.exists()) and not path.is_file():
            raise FileError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        with open(temporary, "x+b") as file:
            if like or existed:  # First, so that a private file's successor is never readable.
                _copy_mode(like or path, temporary)
            yield file
            file.flush()
            _sync(file.fileno())
        if backup and existed:
            _back_up(path)
        _put_in_place(temporary, path)
        sync_folder(path.parent)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)


def _back_up(path: Path) -> None:
    try:
        with open(path, "rb") as old, _replacing(Path(f"{path}.bak"), like=path) as copy:
            shutil.copyfileobj(old, copy)
    except _SetAsideError as error:  # The copy exists, so the save is safe to finish.
        warnings.warn(str(error), TapeloomWarning, stacklevel=2)


def _put_in_place(finished: Path, path: Path) -> None:
    try:
        replace_in_turn(finished, path)
    except PermissionError as error:
        os.replace(finished, spare := f"{path}.new")
        sync_folder(path.parent)
        raise _SetAsideError(
            f"Cannot replace {path}: another program has it open, or it is protected. "
            f"What was to be saved is in {spare}. Rename that when the file is free."
        ) from error


def _copy_mode(source: Path, target: Path) -> None:
    try:
        shutil.copymode(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP):  # A file system without modes.
            raise


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
                raise


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, where the system has a way to."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
