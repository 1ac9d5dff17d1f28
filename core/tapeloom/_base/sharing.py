"""Taking turns with a file, where a reader and a writer cannot have it at once.

Windows, and a Windows share mounted elsewhere, refuse to replace a file while anyone has it open,
and to open one while it is being replaced or deleted. Either refusal is EACCES, like a lack of
permission, so only time tells them apart.
"""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")

SECONDS_FOR_A_READER = 10.0
SECONDS_FOR_A_WRITER = 1.0  # It has the file only while it renames or deletes it.
_PAUSE = 0.002

_awaited: list[Path] = []  # The files that this process is waiting to replace.

if hasattr(os, "register_at_fork"):  # The waiting thread does not exist in a forked child.
    os.register_at_fork(after_in_child=_awaited.clear)


def replace_in_turn(source: Path, target: Path) -> None:
    """Rename `source` to `target`, a resolved path, once its present readers have closed it."""
    try:
        os.replace(source, target)
    except PermissionError:
        _awaited.append(target)
        try:
            _when_allowed(lambda: os.replace(source, target), SECONDS_FOR_A_READER)
        finally:
            _awaited.remove(target)


def read_in_turn(path: Path, read: Callable[[], _Result]) -> _Result:
    """Return the result of `read`, which opens `path`, once that is not being replaced."""
    # Threads that load in a loop would otherwise never all have the file closed at once.
    while _awaited and Path(os.path.realpath(path)) in _awaited:
        time.sleep(_PAUSE)
    return _when_allowed(read, SECONDS_FOR_A_WRITER)


def _is_refusal(error: BaseException) -> bool:
    """Whether an error, or the one that it reports, may only mean that a file is in use."""
    return any(isinstance(e, OSError) and e.errno == errno.EACCES for e in (error, error.__cause__))


def _when_allowed(action: Callable[[], _Result], seconds: float) -> _Result:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except Exception as error:
            if not _is_refusal(error) or time.monotonic() > deadline:
                raise
        time.sleep(_PAUSE)
