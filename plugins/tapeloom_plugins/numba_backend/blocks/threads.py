"""Sharing work among threads, in parts that never depend on timing.

Workers sleep between jobs and never spin, so that two programs on the same cores do not fight.
"""

import contextlib
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Work: TypeAlias = Callable[[], Any]

_LEAST_COST = 6_000_000
"""Multiply-adds in the smallest part that repays waking a thread."""


def split(count: int, cost: float, threads: int, multiple: int = 1) -> list[slice]:
    """Cut `range(count)`, which costs `cost` multiply-adds in all, into parts for threads."""
    units = -(-count // multiple)
    parts = max(1, min(threads, units, int(cost // _LEAST_COST)))
    edges = [min(count, units * part // parts * multiple) for part in range(parts + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def in_turn(steps: Iterable[Work]) -> Work:
    """Return a call that runs `steps` one after another."""
    steps = tuple(steps)

    def run() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else run


def at_once(parts: Sequence[Work]) -> Work:
    """Return a call that runs `parts` side by side. They must not raise."""
    return parts[0] if len(parts) == 1 else functools.partial(_run_parts, parts)


class _Pool:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Work, Any]] = queue.SimpleQueue()
        self.size = 0

    def grow(self, size: int) -> None:
        with contextlib.suppress(RuntimeError):  # With no new thread, callers do the work.
            while self.size < size:
                threading.Thread(target=self._serve, name="tapeloom", daemon=True).start()
                self.size += 1

    def _serve(self) -> None:
        while True:
            _finish(*self.jobs.get())


def _finish(part: Work, pending: Any) -> None:
    try:
        part()
    finally:
        pending.release()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def _run_parts(parts: Sequence[Work]) -> None:
    if _pool.size < len(parts) - 1:
        _pool.grow(len(parts) - 1)
    locks = []
    try:
        for part in parts[1:]:
            pending = threading.Lock()
            pending.acquire()
            _pool.jobs.put((part, pending))
            locks.append(pending)
        parts[0]()
    finally:
        # Take on what no worker has started, and never leave while one still writes.
        with contextlib.suppress(queue.Empty):
            while not _pool.jobs.empty():
                _finish(*_pool.jobs.get_nowait())
        for pending in locks:
            pending.acquire()
