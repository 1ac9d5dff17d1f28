"""Refusing an array that cannot fit, before any of its memory is touched."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tapeloom._base.cgroups import read_limits
from tapeloom._base.errors import TooLargeError


@functools.cache
def host_bytes() -> int:
    """Return the memory of the machine or container, with swap.

    Linux and macOS may grant more than this, and end the process when it is used.
    """
    if sys.platform == "win32":
        import ctypes

        # MEMORYSTATUSEX as eight words. The first holds its size, and the fourth is the total.
        status = (ctypes.c_uint64 * 8)(64)
        succeeded = ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(status[3]) if succeeded else sys.maxsize
    limits, swap = [sys.maxsize], 0
    with contextlib.suppress(OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in (*read_limits("", "memory.max"), *read_limits("memory", "memory.limit_in_bytes")):
        limits += group
    with contextlib.suppress(OSError, IndexError):
        swap = 1024 * int(Path("/proc/meminfo").read_text().split("SwapTotal:")[1].split()[0])
    return min(limit for limit in limits if limit > 0) + swap


def fits(size: int, *, on_host: bool = True) -> bool:
    """Whether `size` bytes may fit. On a device, only its own allocator knows."""
    return size < min(sys.maxsize, host_bytes() if on_host else sys.maxsize)


def too_large(subject: str, size: int) -> TooLargeError:
    """Return the error for something that needs `size` bytes."""
    return TooLargeError(
        f"{subject} needs {size:,} bytes, which is more memory than there is. "
        "Check the sizes, or use a smaller batch or model."
    )


@contextlib.contextmanager
def allocating(size: int, describe: Callable[[], str], *, on_host: bool = True) -> Iterator[None]:
    """Guard a block that allocates `size` bytes. `describe` gives the subject of an error."""
    if not fits(size, on_host=on_host):
        raise too_large(describe(), size)
    try:
        yield
    except MemoryError as error:
        raise too_large(describe(), size) from error
