"""A backend that runs each layer's own code on NumPy, and limits the threads that BLAS uses."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Backend
from tapeloom_plugins.backends.numpy.host import processor_name, usable_cores

_BLOCK = 32768  # Elements of each array that an optimizer's many passes can keep in cache.


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _BlasLimit:
    """The limit on BLAS's threads, which is one setting for the whole process.

    Passes may overlap in several threads, so the first to start sets the limit and the last to
    end restores it.
    """

    def __init__(self) -> None:
        self._changed: list[tuple[Any, int]] = []
        self.forget_passes()

    def forget_passes(self) -> None:
        """Forget the passes under way. A forked child must, since it lacks their threads."""
        self._lock, self._passes = threading.Lock(), set[object]()

    def enter(self, owner: object, threads: int) -> None:
        with self._lock:
            self._passes.add(owner)
            if len(self._passes) == 1:
                for library in _blas_libraries():
                    if (before := library.get_num_threads()) != threads:
                        self._changed.append((library, before))
                        library.set_num_threads(threads)

    def leave(self, owner: object) -> None:
        with self._lock:
            self._passes.discard(owner)
            while self._changed and not self._passes:
                library, before = self._changed[-1]
                library.set_num_threads(before)
                self._changed.pop()


_blas = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas.forget_passes)


class _Pass:
    """The context of a forward or backward pass, with BLAS limited and NumPy's warnings off.

    It is a class because `contextlib.contextmanager` would cost twice as much.
    """

    def __init__(self, threads: int) -> None:
        self._threads, self._silence = threads, np.errstate(all="ignore")

    def __enter__(self) -> None:
        try:
            _blas.enter(self, self._threads)
            self._silence.__enter__()
        except BaseException:  # Ctrl-C here is followed by no `__exit__`.
            _blas.leave(self)
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._silence.__exit__(None, None, None)
        finally:
            _blas.leave(self)


class NumpyBackend(Backend):
    """The backend of the base install."""

    name = "numpy"
    priority = 0

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads or usable_cores())

    def processor(self) -> str:
        return processor_name()

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return _Pass(self.threads)

    def prepare_update(
        self, optimizer: tl.Optimizer, updates: Sequence[tl.Update]
    ) -> Callable[[float, int, float], Any]:
        if optimizer.elementwise:
            updates = [block for update in updates for block in _blocks(update)]
        return super().prepare_update(optimizer, updates)


def _blocks(update: tl.Update) -> Iterator[tl.Update]:
    for start in range(0, update.parameter.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        state = {slot: array[part] for slot, array in update.state.items()}
        yield attrs.evolve(
            update, parameter=update.parameter[part], gradient=update.gradient[part], state=state
        )
