"""Every layer's own code on NumPy, with BLAS held to the backend's thread count."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Backend
from tapeloom_plugins.numpy_backend.host import processor_name, usable_cores

_BLOCK = 32768  # Elements of each array that an optimizer's many passes can keep in cache.


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _BlasLimit:
    """BLAS's thread count is global: the first pass in sets it, and the last out restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._changed: list[tuple[Any, int]] = []

    def enter(self, threads: int) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for library in _blas_libraries():
                    if (before := library.get_num_threads()) != threads:
                        library.set_num_threads(threads)
                        self._changed.append((library, before))

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            while self._changed and not self._users:
                library, before = self._changed.pop()
                library.set_num_threads(before)


_blas = _BlasLimit()


class _Pass:
    """Limits BLAS and silences NumPy's warnings. A generator would cost twice as much."""

    def __init__(self, threads: int) -> None:
        self._threads, self._silence = threads, np.errstate(all="ignore")

    def __enter__(self) -> None:
        _blas.enter(self._threads)
        self._silence.__enter__()

    def __exit__(self, *_: object) -> None:
        self._silence.__exit__(None, None, None)
        _blas.leave()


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
