"""Replacing a file so that a crash leaves the old one or the new one, never a mixture."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tapeloom._errors import FileError


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, backup: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, durably, if the block succeeds.

    With `backup`, the file that is replaced stays as `path` plus `.bak`.
    """
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
            if backup:
                with open(path, "rb") as old, atomic_write(f"{path}.bak") as copy:
                    shutil.copyfileobj(old, copy)
        os.replace(temporary, path)
        sync_folder(path.parent)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, where the system has a way to."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
