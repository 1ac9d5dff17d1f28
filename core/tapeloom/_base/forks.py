"""Keeping `os.fork` away from work that a child could not finish.

A child has only the thread that forked. A lock or an import that another thread was in the middle
of would stay taken there for good.
"""

import contextlib
import functools
import logging  # noqa: F401  Its own fork handler takes a lock, so it must run after this one's.
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

_Owner = TypeVar("_Owner")
_Value = TypeVar("_Value")
_PATIENCE = 120  # Seconds. The work that a fork waits for may itself be waiting for the fork.


class _Gate:
    """A lock for each thread, so that threads never wait for each other. A fork takes them all."""

    def __init__(self) -> None:
        self.own = threading.local()
        self.locks: list[weakref.ref[threading.RLock]] = []
        self.joining = threading.RLock()

    def join(self) -> None:
        lock = threading.RLock()
        with self.joining:
            self.locks = [weakref.ref(lock), *(each for each in self.locks if each())]
        self.own.lock = lock

    def close(self) -> None:
        held = self.own.held = []
        self.joining.acquire()
        held.append(self.joining)
        for each in self.locks:
            if (lock := each()) and lock.acquire(timeout=_PATIENCE):
                held.append(lock)

    def open(self) -> None:
        for lock in vars(self.own).pop("held", ()):
            lock.release()


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.open)


def delaying_forks() -> contextlib.AbstractContextManager[object]:
    """Return a context that a fork in any other thread waits for. Use it to import or compile."""
    if not hasattr(_gate.own, "lock"):
        _gate.join()
    return _gate.own.lock  # type: ignore[no-any-return]


def cached(method: Callable[[_Owner], _Value]) -> functools.cached_property[_Value]:
    """Return a `cached_property` without the lock that Python 3.11 shares among all instances."""
    result = functools.cached_property(method)
    vars(result)["lock"] = contextlib.nullcontext()
    return result
