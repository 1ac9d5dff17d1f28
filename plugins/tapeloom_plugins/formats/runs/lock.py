"""The lock that lets only one process at a time write to a run folder.

It is the operating system's lock on the folder's `.lock` file, so it ends with its process, and
every release of Tapeloom contends for the same one.
"""

import errno
import os
import sys
import warnings
import weakref
from pathlib import Path
from typing import BinaryIO

import tapeloom as tl

_held: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    for file in list(_held):
        file.close()


if sys.platform != "win32":
    # A forked worker shares the lock, and would keep it after its parent was killed.
    os.register_at_fork(after_in_child=_close_inherited_locks)


def lock_folder(folder: Path, opened: list[BinaryIO]) -> BinaryIO:
    """Return a file that holds the folder's lock until it is closed.

    It is put in `opened` before it is locked, so that no interrupt can make the caller lose it.
    """
    from filelock import lock_descriptor  # Slow to import, and only a writer needs it.

    # We open the file ourselves. `filelock.FileLock` would refuse a `.lock` that is a symbolic
    # link, and from Python 3.12 would leave an audit hook in the host program for good.
    file = open(folder / ".lock", "ab", buffering=0)  # noqa: SIM115
    opened.append(file)
    try:
        locked = lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            message = f"The file system of {folder} has no locks. Run one writer at a time."
            warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
            return file
        file.close()
        raise
    if not locked:
        file.close()
        raise tl.FileError(
            f"{folder} is locked: another run is writing to it. "
            "Wait for that one to end, or use another run folder."
        )
    _held.add(file)
    return file
