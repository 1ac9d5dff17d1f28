"""The data-parallel strategy: each rank takes some rows of a batch, and sums are all-reduced."""

import contextlib
import os
import pickle
import platform
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import tapeloom as tl
from tapeloom.extend import Backend, Strategy
from tapeloom_plugins.backends.mpi.world import join
from tapeloom_plugins.backends.numpy.host import usable_cores

_Result = TypeVar("_Result")


class DataParallel(Strategy):
    """Shares every batch among all the ranks of the job."""

    def __init__(self) -> None:
        self.rank, self.size = join().rank, join().size
        self._backend = Backend()
        self._spare = self._leading = False

    def place(self, backend: Backend) -> None:
        self._backend = backend
        host = platform.node()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        sharers = sum(at == host and bool(cores & its) for at, its in join().gather((host, cores)))
        # OMP_NUM_THREADS is already a count for one process.
        share = backend.threads if "OMP_NUM_THREADS" in os.environ else usable_cores() // sharers
        threads = backend.threads if self.size == 1 else min(backend.threads, max(1, share))
        # Each rank works out the update for itself, and threads affect its rounding.
        ranks = join().gather((threads, f"{backend.name} on {backend.processor()}"))
        backend.threads = min(threads for threads, _ in ranks)
        self.rounds_alike = len({kind for _, kind in ranks}) == 1

    def shard(self, rows: int) -> slice:
        each, extra = divmod(rows, self.size)
        start = self.rank * each + min(self.rank, extra)
        self._spare = start == rows
        return slice(0, 1) if self._spare else slice(start, start + each + (self.rank < extra))

    def sum(self, array: tl.Array) -> None:
        if self._spare:
            array.fill(0)
        if not isinstance(array, np.ndarray):  # Few MPI libraries can read a GPU's memory.
            self.sum(staged := self._backend.download(array))
            self._backend.upload(array, staged)
        elif array.flags.c_contiguous:
            join().sum(array)
        else:
            join().sum(staged := np.ascontiguousarray(array))
            array[...] = staged

    def any(self, flag: bool) -> bool:
        return join().any(bool(flag))

    def lead(self, action: Callable[[], _Result]) -> _Result:
        if self._leading or self.size == 1:
            return action()
        result: Any = None
        with self.together():
            self._leading = True
            try:
                result = action() if self.rank == 0 else None
            finally:
                self._leading = False
            packed = pickle.dumps(result)
        packed = join().gather(packed)[0]
        return result if self.rank == 0 else pickle.loads(packed)  # type: ignore[no-any-return]

    def together(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._leading else join().together()
