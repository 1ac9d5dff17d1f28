"""The thread pool, which runs a table of compiled jobs, some of them side by side.

Work is cut into parts by its size and the thread count alone, so results never depend on timing.
Each helper thread has a *mailbox*: a few words of shared memory that it polls. The calling thread
posts a part to each mailbox and runs one itself. It then takes back any part that has not been
started, so it never waits for a helper that is asleep, busy or short of a core. A helper yields
its core while it waits, and sleeps soon after the last job.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from tapeloom_plugins.backends.numba.blocks.atomics import (
    call,
    exchange,
    increase,
    observe,
    publish,
)
from tapeloom_plugins.backends.numba.blocks.compiling import entry_point, external, inlined
from tapeloom_plugins.backends.numba.blocks.memory import (
    address,
    flush_denormals,
    read_long,
    restore,
)
from tapeloom_plugins.backends.numba.blocks.workspaces import own, set_workspace

_LEAST_COST = 1_500_000
"""Multiply-adds in the smallest part that repays moving its data to another core."""
_MOST_THREADS = 256
_IDLE_ROUNDS = 1000
_LOOKS = 200  # How often a word is read in each round of waiting.

_FUNCTION, _RECORD, _PARTS, _STATE = range(4)
"""The words of an entry in a table. `_PARTS` is a stage's size in its first entry, or else 0."""
_UNSENT, _POSTED, _DONE = range(3)
_ENTRY = 8

_JOB, _CALLERS = range(2)
"""The words of a mailbox: the address of an entry, and how many programs may yet post one."""
_EMPTY, _BUSY = range(2)
_MAILBOX = 32  # Each has its own pair of cache lines.

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
_give_way = external("give_way", lambda: ctypes.cast(_yield, ctypes.c_void_p).value or 0, 0)


def split(count: int, cost: float, threads: int, multiple: int = 1) -> list[slice]:
    """Cut `range(count)`, which costs `cost` multiply-adds in all, into parts for threads."""
    units = -(-count // multiple)
    parts = max(1, min(threads, _MOST_THREADS, units, int(cost // _LEAST_COST)))
    edges = [min(count, units * part // parts * multiple) for part in range(parts + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


@inlined
def _perform(entry: int) -> None:
    call(read_long(entry, _FUNCTION), read_long(entry, _RECORD))


@inlined
def _wait_while(base: int, index: int, value: int) -> bool:
    """Wait for one round, and return whether the word still holds `value`."""
    for _ in range(_LOOKS):
        if observe(base, index) != value:
            return False
    _give_way()
    return True


@entry_point
def run(table: int, entries: int, threads: int, mailboxes: int, workspace: int) -> None:
    """Run a table in which no stage has more parts than `threads`."""
    set_workspace(workspace)
    mode = flush_denormals()
    for helper in range(1, threads):
        increase(mailboxes + helper * _MAILBOX, _CALLERS, 1)
    for entry in range(table, table + entries * _ENTRY, _ENTRY):
        parts = read_long(entry, _PARTS)
        if not parts:
            continue
        for helper in range(1, parts):
            part = entry + helper * _ENTRY
            publish(part, _STATE, _POSTED)
            if not exchange(mailboxes + helper * _MAILBOX, _JOB, _EMPTY, part):
                publish(part, _STATE, _UNSENT)
        _perform(entry)
        for helper in range(1, parts):
            part, mailbox = entry + helper * _ENTRY, mailboxes + helper * _MAILBOX
            if observe(part, _STATE) == _UNSENT or exchange(mailbox, _JOB, part, _EMPTY):
                _perform(part)
            else:
                while _wait_while(part, _STATE, _POSTED):
                    pass
    for helper in range(1, threads):
        increase(mailboxes + helper * _MAILBOX, _CALLERS, -1)
    restore(mode)


def _serve(mailbox: int, workspace: int) -> None:
    """Do what is posted, until nothing has come for a while."""
    set_workspace(workspace)
    mode, idle = flush_denormals(), 0
    while idle < _IDLE_ROUNDS:
        if _wait_while(mailbox, _JOB, _EMPTY):
            idle = 0 if observe(mailbox, _CALLERS) else idle + 1
            continue
        part = observe(mailbox, _JOB)
        if part != _EMPTY and exchange(mailbox, _JOB, part, _BUSY):
            _perform(part)
            publish(mailbox, _JOB, _EMPTY)
            publish(part, _STATE, _DONE)
            idle = 0
    restore(mode)


_mailboxes = np.zeros(_MOST_THREADS * _MAILBOX, np.int32)
# A helper may still be looking at its mailbox while the interpreter shuts down.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_mailboxes))
MAILBOXES = address(_mailboxes)
_alarms: list[threading.Semaphore] = []
_asleep: set[int] = set()
_hiring = threading.Lock()


@functools.cache
def _compiled_serve() -> Callable[[int, int], None]:
    return entry_point(_serve)  # type: ignore[no-any-return]


def _help(number: int, alarm: threading.Semaphore, serve: Callable[[int, int], None]) -> None:
    while True:
        serve(MAILBOXES + number * _MAILBOX, own.address)
        _asleep.add(number)
        alarm.acquire()


def wake(threads: int) -> None:
    """Have helpers ready for a program of this many threads."""
    if len(_alarms) < threads - 1:
        serve = _compiled_serve()
        with _hiring, contextlib.suppress(RuntimeError):  # With no new thread, callers do the work.
            while len(_alarms) < threads - 1:
                # Listed first, so that Ctrl-C during `start` cannot leave a mailbox two helpers.
                _alarms.append(threading.Semaphore(0))
                given = len(_alarms), _alarms[-1], serve
                threading.Thread(target=_help, args=given, name="tapeloom", daemon=True).start()
    if _asleep:
        for number, alarm in enumerate(_alarms[: threads - 1], 1):
            if number in _asleep:
                _asleep.discard(number)
                alarm.release()


def _forget_helpers() -> None:
    global _hiring
    _hiring = threading.Lock()
    _mailboxes.fill(0)
    _alarms.clear()
    _asleep.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
