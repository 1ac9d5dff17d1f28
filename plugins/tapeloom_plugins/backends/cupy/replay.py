"""A cell's passes as CUDA graphs.

A sweep launches some forty small kernels for each step of time, and Python takes far longer to
launch one than the GPU takes to run it. A traced cell launches the same kernels on the same memory
in every pass, so the launches are recorded once and then replayed.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.formulas.replacing import overriding
from tapeloom_plugins.formulas.routines import in_turn

_Work: TypeAlias = Callable[[], object]
_PASSES_BEFORE_RECORDING = 2  # They compile the kernels, and spare a shape that does not recur.
_MOST_SHAPES = 8  # For each cell. Graphs take the GPU's memory, some 300 kB for each step of time.


class Recorder:
    """An array module that is CuPy, and can record what is done with it instead of doing it."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._stream: Any = None  # Set only while recording.
        self._recorded: list[_Work] = []
        self._pool = cupy.cuda.MemoryPool()
        self._owners: list[object] = []  # Of constants and temporaries: graphs hold bare addresses.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cupy, name)

    def on_host(self, work: _Work) -> None:
        """Do work that no graph can hold. In a recording, it goes between two graphs."""
        if self._stream is None:
            work()
        else:
            self._recorded += [self._stream.end_capture().launch, work]
            self._stream.begin_capture()

    def matmul(self, left: tl.Array, right: tl.Array, out: tl.Array) -> tl.Array:
        """Multiply between two graphs, because CuPy refuses to record a call of cuBLAS."""
        self.on_host(functools.partial(self._cupy.matmul, left, right, out=out))
        return out

    def record(self, work: _Work) -> _Work:
        """Return a call that repeats what `work` launches, or `work` if it reads any result."""
        cuda, stream = self._cupy.cuda, self._cupy.cuda.Stream(non_blocking=True)
        self._owners.append(work)

        def allocate(size: int) -> object:
            self._owners.append(self._pool.malloc(size))
            return self._owners[-1]

        with stream, cuda.using_allocator(allocate):
            try:
                self._stream = stream
                stream.begin_capture()
                work()
                return in_turn([*self._recorded, stream.end_capture().launch])
            except (RuntimeError, MemoryError):
                return work
            finally:
                self._stream, self._recorded = None, []
                with contextlib.suppress(RuntimeError):  # Unless it failed, it has ended already.
                    stream.end_capture()


class _Replayed:
    """A pass that runs as it is at first, and then from its recording if there is room for one."""

    def __init__(self, recorder: Recorder, work: _Work, in_use: weakref.WeakSet[Recorder]) -> None:
        self._recorder, self._work, self._in_use, self._passes = recorder, work, in_use, 0

    def __call__(self) -> None:
        if self._passes == _PASSES_BEFORE_RECORDING and (
            self._recorder in self._in_use or len(self._in_use) < _MOST_SHAPES
        ):
            self._in_use.add(self._recorder)
            self._work = self._recorder.record(self._work)
        self._passes += 1
        self._work()


def replaying(cell: tl.Layer) -> tl.Layer:
    """Return a cell that replays its passes. What they launch must not depend on any value."""

    def prepare(call: tl.Call) -> Passes:
        recorder = Recorder(call.xp)
        forward, backward = cell.prepare(attrs.evolve(call, xp=recorder))
        in_use = call.site.memo.setdefault("recorders", weakref.WeakSet())
        return _Replayed(recorder, forward, in_use), _Replayed(recorder, backward, in_use)

    return overriding(cell, prepare=prepare)
