"""Programs: lists of compiled functions that run for the price of one call from Python."""

import functools
import itertools
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.compiling import compile_function
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.threads import MAILBOXES, run, wake
from tapeloom_plugins.backends.numba.blocks.workspaces import own

Work: TypeAlias = Callable[[], Any]


class _Part(NamedTuple):
    function: int
    record: int
    kept: tuple[object, ...]


class Program:
    """A list of stages that run in turn. A stage's parts run side by side, on several threads.

    While it runs, denormal numbers count as zero.
    """

    def __init__(self, stages: Iterable[Sequence[_Part]]) -> None:
        self.stages = list(stages)
        self._start = self._threads = 0

    def __call__(self) -> None:
        if not self._start:  # Most programs only become pieces of longer ones.
            entries = [
                (part.function, part.record, 0 if at else len(stage), 0)
                for stage in self.stages
                for at, part in enumerate(stage)
            ]
            self._table = np.array(entries, np.int64)
            self._threads, self._start = max(map(len, self.stages), default=1), address(self._table)
        if self._threads > 1:
            wake(self._threads)
        run(self._start, len(self._table), self._threads, MAILBOXES, own.address)


def _layout(annotation: Any) -> np.dtype[Any]:
    """Return the C layout of a number, a tuple of like things, or a named tuple."""
    if annotation in (int, float):
        return np.dtype(np.int64 if annotation is int else np.float64)
    if items := typing.get_args(annotation):
        return np.dtype((_layout(items[0]), len(items)))
    fields = [(name, _layout(kind)) for name, kind in annotation.__annotations__.items()]
    return np.dtype(fields, align=True)


def kernel(function: Callable[[Any], None]) -> Callable[..., Program]:
    """Decorate a function of one named tuple, its *job*, so that calling it makes a `Program`.

    The function is compiled at first use. The decorated one takes a job, then any arrays or
    code that the job leads to, and keeps those alive. Arrays in the arena or the flat buffers live
    long enough already, and so does code whose `CodeAddress` is a field of the job.
    """
    layout = _layout(function.__annotations__["job"])

    @functools.cache
    def code() -> int:
        return compile_function(function, numba.void(numba.from_dtype(layout)))

    def prepare(job: Any, *kept: object) -> Program:
        # NumPy takes a tuple for a record, and a list for an array.
        record = np.array([tuple(list(f) if type(f) is tuple else f for f in job)], layout)
        record = record.view(np.uint8)  # NumPy swallows Ctrl-C while it describes named fields.
        return calling(code(), record, job, *kept)

    return prepare


def calling(code: int, table: tl.Array, *kept: object) -> Program:
    """Return a program that calls code on the address of a table. It keeps `kept` alive."""
    return Program([[_Part(code, address(table), (code, table, *kept))]])


def at_once(parts: Iterable[Program]) -> Program:
    """Return a program that runs these, which have equally many stages, side by side."""
    stages = zip(*(part.stages for part in parts), strict=True)
    return Program(list(itertools.chain(*stage)) for stage in stages)


def in_turn(steps: Iterable[Work]) -> Work:
    """Return a call that runs `steps` one after another: a program, if they all are."""
    joined: list[Work] = []
    for step in steps:
        if not isinstance(step, Program):
            joined.append(step)
        elif joined and isinstance(joined[-1], Program):
            joined[-1].stages += step.stages
        else:
            joined.append(Program(step.stages))

    def run_all() -> None:
        for step in joined:
            step()

    return run_all if len(joined) > 1 else joined[0] if joined else Program([])
