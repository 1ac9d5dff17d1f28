"""Programs: lists of compiled functions that run for the price of one call from Python."""

import functools
import itertools
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import numba
import numpy as np

import tapeloom as tl
from tapeloom.internal import cached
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
        self._arguments: tuple[int, int, int] | None = None

    @cached
    def table(self) -> tl.Array:
        """What `threads.run` takes. It is made late, as most programs only go into longer ones."""
        entries = [
            (part.function, part.record, 0 if at else len(stage), 0)
            for stage in self.stages
            for at, part in enumerate(stage)
        ]
        return np.array(entries, np.int64)

    @property
    def threads(self) -> int:
        """The most parts in a stage."""
        return max(map(len, self.stages), default=1)

    def __call__(self) -> None:
        if self._arguments is None:
            self._arguments = address(self.table), len(self.table), self.threads
        start, entries, threads = self._arguments
        if threads > 1:
            wake(threads)
        run(start, entries, threads, MAILBOXES, own.address)


@attrs.frozen(eq=False)
class Check:
    """A step that only raises errors about an array, so that compiled steps can do without it.

    Attributes:
        when: What can make it raise: any values, which may be those of many steps stacked; a flag,
            which is the array's second int64; or only what fails the step in any case.
    """

    function: Callable[[tl.Array], None]
    array: tl.Array
    when: Literal["always", "flagged", "failing"] = "always"

    def __call__(self) -> None:
        self.function(self.array)


class _InTurn(tuple[Work, ...]):
    def __call__(self) -> None:
        for step in self:
            step()


def each_step(steps: Iterable[Work]) -> Iterator[Work]:
    """Yield the steps, with what `in_turn` could not make one program taken apart again."""
    for step in steps:
        yield from step if isinstance(step, _InTurn) else [step]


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


def chained(parts: Iterable[Program]) -> Program:
    """Return a program that runs these one after another."""
    return Program(stage for part in parts for stage in part.stages)


def in_turn(steps: Iterable[Work]) -> Work:
    """Return a call that runs `steps` one after another: a program, if they all are."""
    joined: list[Work] = []
    for step in each_step(steps):
        if not isinstance(step, Program):
            joined.append(step)
        elif joined and isinstance(joined[-1], Program):
            joined[-1].stages += step.stages
        else:
            joined.append(Program(step.stages))
    return _InTurn(joined) if len(joined) > 1 else joined[0] if joined else Program([])
