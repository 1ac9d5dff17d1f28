"""The ranks of a job, and how they find out that one of them has failed.

A rank that waits in an MPI collective for one that will never come waits for ever. So a roll
call, which is one tiny all-reduce, comes before every exchange. A rank that has failed or is
exiting answers the roll call too, and the others then raise an error in place of waiting.
"""

import atexit
import contextlib
import enum
import functools
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import import_extra

_PATIENCE = 10.0  # Seconds that a failed rank waits for the others before it aborts the job.
_EAGER = 0.005  # Seconds of a wait in which a rank never sleeps.
_LAUNCHED_RANKS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_give_way = getattr(os, "sched_yield", lambda: None)


class _Errand(enum.IntEnum):
    """What a rank is about to do. A roll call checks that every rank is about to do the same."""

    SUM = 1
    VOTE = 2
    GATHER = 3
    FINISH = 4
    EXIT = 5
    FAIL = 6


@functools.cache
def join() -> "World":
    """Start MPI, once in a process."""
    try:
        mpi = import_extra("mpi4py.MPI", "mpi", "The mpi strategy")
    except RuntimeError as error:  # mpi4py is there, but no library for it to load.
        raise tl.PluginError(
            "The mpi strategy found no MPI library: load your cluster's, or `pip install mpich`."
        ) from error
    launched = next((os.environ[name] for name in _LAUNCHED_RANKS if name in os.environ), "1")
    if mpi.COMM_WORLD.size == 1 and launched != "1":
        raise tl.PluginError(
            f"{launched} ranks were launched, but each sees only itself. "
            "Use the launcher that belongs to the MPI library that mpi4py loads."
        )
    return World(mpi)


def _wait(request: Any, patience: float) -> bool:
    """Poll a request. MPI's own wait spins, starving any rank that shares the core."""
    started = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - started) > patience:
            return False
        if waited < _EAGER:
            _give_way()
        else:
            time.sleep(min(waited / 100, 0.01))
    return True


class World:
    """All the ranks of a job. Its collectives raise an error where MPI's own would hang."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        # Communicators of our own cannot be confused with the program's, or with each other.
        self._roll, self._data = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank: int = self._data.rank
        self.size: int = self._data.size
        self._known: BaseException | None = None  # The latest error that every rank has heard of.
        atexit.register(self._exit)

    def sum(self, array: tl.Array) -> None:
        """Add up a contiguous array in place. MPI guarantees every rank the same bits."""
        with self._meeting(_Errand.SUM, array.nbytes):
            self._data.Allreduce(self._mpi.IN_PLACE, array)

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        with self._meeting(_Errand.VOTE, flag=flag) as anywhere:
            return anywhere

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        with self._meeting(_Errand.GATHER):
            return list(self._data.allgather(value))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Guard a block, so that an error in it on any rank is raised on every rank."""
        try:
            yield
            with self._meeting(_Errand.FINISH):
                pass
        except BaseException as error:
            if error is not self._known:
                self._call_roll(_Errand.FAIL, failure=error)
                self._exchange_reports(_Errand.FAIL, error)
                self._known = error
            raise

    @contextlib.contextmanager
    def _meeting(self, errand: _Errand, size: int = 0, *, flag: bool = False) -> Iterator[bool]:
        """Hold a roll call, and run the block only if every rank has the same errand and size.

        The block is given whether any rank set its flag.
        """
        agreed, flag, interruption = self._call_roll(errand, size, flag=flag)
        if not agreed:
            reported = self._exchange_reports(errand, interruption)
            self._known = interruption or reported
            raise self._known
        yield flag
        if interruption is not None:
            raise interruption

    def _call_roll(
        self,
        errand: _Errand,
        size: int = 0,
        *,
        flag: bool = False,
        failure: BaseException | None = None,
    ) -> tuple[bool, bool, BaseException | None]:
        """Return whether errands and sizes agree, whether any flag is up, and this rank's failure.

        An answer cannot be taken back, so a signal's exception is held until all have answered.
        """
        mine = size * 8 + errand
        answers = np.array([mine, -mine, flag], np.int64)
        request = self._roll.Iallreduce(self._mpi.IN_PLACE, answers, self._mpi.MAX)
        while True:
            try:
                if _wait(request, math.inf if failure is None else _PATIENCE):
                    break
            except (KeyboardInterrupt, SystemExit) as interruption:
                failure = interruption
            else:
                self._abort(failure)
        highest, lowest, flags = answers.tolist()
        return highest == -lowest, bool(flags), failure

    def _exchange_reports(self, errand: _Errand, error: BaseException | None = None) -> Exception:
        """After a roll call that disagreed, return the error for the ranks that had none."""
        reports = self._data.allgather((errand, None if error is None else self._portable(error)))
        for rank, (_, failure) in enumerate(reports):
            if failure is not None:
                failure.add_note(f"This was raised on rank {rank}.")
                return failure  # type: ignore[no-any-return]
        errands = [errand for errand, _ in reports]
        if _Errand.EXIT in errands:
            return tl.TapeloomError(
                f"Rank {errands.index(_Errand.EXIT)} has exited, so the run cannot go on. "
                "Every rank must make the same calls on its trainer."
            )
        return tl.UsageError(
            "The ranks are out of step. Every rank must build the same trainer and make the same "
            "calls on it, `evaluate` and those in callbacks included."
        )

    def _portable(self, error: BaseException) -> Exception:
        """Return a copy of an error that is sure to reach another process."""
        with contextlib.suppress(Exception):
            if isinstance(copy := pickle.loads(pickle.dumps(error)), Exception):
                return copy
        return tl.TapeloomError(f"Rank {self.rank} stopped with {type(error).__name__}: {error}")

    def _abort(self, error: Any) -> None:
        show = traceback.format_exception_only
        lines = (show if isinstance(error, tl.TapeloomError) else traceback.format_exception)(error)
        sys.stderr.write(f"{''.join(lines)}Rank {self.rank} failed and is ending the job.\n")
        sys.stderr.flush()
        time.sleep(0.1)  # The launcher drops output that it has not yet passed on.
        self._mpi.COMM_WORLD.Abort(1)

    def _exit(self) -> None:
        """Keep answering roll calls at exit, so that no rank waits for this one, until all exit."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        uncaught = getattr(sys, "last_value", None)
        while not self._call_roll(_Errand.EXIT, failure=uncaught)[0]:
            self._exchange_reports(_Errand.EXIT)
