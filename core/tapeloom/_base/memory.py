"""Refusing an array that cannot fit, before any of its memory is touched."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tapeloom._base.errors import TooLargeError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def host_bytes() -> int:
    """Return the memory of the machine or container, with swap.

    Linux and macOS may grant more than this, and end the process when it is used. Windows has no
    `sysconf`, but refuses what it cannot supply.
    """
    limits, swap = [sys.maxsize], 0
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(OSError, IndexError):
        swap = 1024 * int(Path("/proc/meminfo").read_text().split("SwapTotal:")[1].split()[0])
    return min(limit for limit in limits if limit > 0) + swap


@contextlib.contextmanager
def allocating(size: int, describe: Callable[[], str], *, on_host: bool = True) -> Iterator[None]:
    """Guard a block that allocates `size` bytes.

    Args:
        describe: Says what needs the memory, if it comes to an error.
        on_host: False for a device, whose own allocator knows what it can hold.

    Raises:
        TooLargeError: If they cannot fit.
    """
    try:
        if size >= (min(host_bytes(), sys.maxsize) if on_host else sys.maxsize):
            raise MemoryError
        yield
    except MemoryError as error:
        raise TooLargeError(
            f"{describe()} needs {size:,} bytes, which is more memory than there is. "
            "Check the sizes, or use a smaller batch or model."
        ) from error
