"""The limit on the threads that BLAS uses during a pass."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import attrs

from tapeloom.extend import delaying_forks


@attrs.frozen(eq=False)
class Library:
    """A loaded BLAS, with the functions that read and set its count of threads."""

    count: Callable[[], int]
    set_count: Callable[[int], Any]
    per_thread: bool


@functools.cache
def _libraries() -> list[Library]:
    with delaying_forks():
        from threadpoolctl import ThreadpoolController

        found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [_library(controller) for controller in found]


def _library(controller: Any) -> Library:
    is_openblas = controller.internal_api == "openblas"
    if is_openblas and controller.threading_layer != "openmp":
        # threadpoolctl lets only one thread set this count, and ignores the rest in silence.
        library = controller.dynlib
        name = next(name for name in controller.check_symbols if hasattr(library, name))
        return Library(library[name], library[name.replace("_get_", "_set_")], per_thread=False)
    per_thread = is_openblas or controller.internal_api == "mkl"
    return Library(controller.get_num_threads, controller.set_num_threads, per_thread)


class Limits:
    """The limits of the passes under way, which may overlap in several threads.

    Where the count is one setting for the whole process, the lowest limit holds and the last pass
    to end restores the host's. A count is noted before it is changed, so `lift` can follow any
    part of `impose` or of itself.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._passes: dict[object, int] = {}
        self._host_counts: dict[Library, int] = {}
        self._thread_counts: dict[object, list[tuple[Library, int]]] = {}

    def impose(self, threads: int, owner: object) -> None:
        """Limit BLAS for the pass that `owner` stands for."""
        libraries = _libraries()
        with self._lock:
            self._passes[owner] = threads
            lowest = min(self._passes.values()) if len(self._passes) > 1 else threads
            for library in libraries:
                before = library.count()
                if library.per_thread:
                    self._thread_counts.setdefault(owner, []).append((library, before))
                    library.set_count(threads)
                elif before != lowest:
                    self._host_counts.setdefault(library, before)
                    library.set_count(lowest)

    def lift(self, owner: object) -> None:
        """End the limit of `owner`, if it has one."""
        with self._lock:
            self._passes.pop(owner, None)
            if owner in self._thread_counts:
                for library, before in self._thread_counts[owner]:
                    library.set_count(before)
                del self._thread_counts[owner]
            if self._host_counts:
                for library, before in self._host_counts.items():
                    library.set_count(min(self._passes.values()) if self._passes else before)
                if not self._passes:
                    self._host_counts = {}

    def forget_passes(self) -> None:
        """End the passes under way. A forked child must, since it lacks their threads."""
        self._lock, self._passes = threading.RLock(), {}
        self.lift(None)


limits = Limits()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=limits.forget_passes)
