"""One writer to a folder. The operating system holds the lock, so it ends with the process."""

import errno
import os
import sys
import warnings
import weakref
from pathlib import Path
from typing import BinaryIO

import tapeloom as tl

_held: weakref.WeakSet[BinaryIO] = weakref.WeakSet()

if sys.platform == "win32":
    import msvcrt

    def _take(file: BinaryIO) -> None:
        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _take(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _disown() -> None:
        for file in list(_held):
            file.close()

    # A forked worker shares the lock, and would keep it after its parent was killed.
    os.register_at_fork(after_in_child=_disown)


def lock_folder(folder: Path) -> BinaryIO:
    """Return a file that holds the folder's lock until it is closed."""
    file = open(folder / ".lock", "ab", buffering=0)  # noqa: SIM115
    try:
        _take(file)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            message = f"The file system of {folder} has no locks. Run one writer at a time."
            warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
            return file
        file.close()
        if isinstance(error, BlockingIOError | PermissionError):
            raise tl.FileError(
                f"{folder} is locked: another run is writing to it. "
                "Wait for that one to end, or use another run folder."
            ) from None
        raise
    _held.add(file)
    return file
