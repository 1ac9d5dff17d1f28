"""A backend that runs each layer's own code on NumPy, and limits the threads that BLAS uses."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Backend, PassContext
from tapeloom_plugins.backends.numpy.blas import limits
from tapeloom_plugins.backends.numpy.host import processor_name, usable_cores
from tapeloom_plugins.backends.numpy.notice import note_python_loops

_BLOCK = 32768  # Elements of each array that an optimizer's many passes can keep in cache.


class NumpyBackend(Backend):
    """The backend of the base install."""

    name = "numpy"
    priority = 0

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.threads = threads or usable_cores()

    def processor(self) -> str:
        return processor_name()

    def running(self) -> contextlib.AbstractContextManager[Any]:
        # BLAS's threads spin until all have come, so one busy core slows a product many times.
        threads = self.threads if self.asked_threads else 1
        return PassContext(functools.partial(limits.impose, threads), limits.lift)

    def tune(self, sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
        if not has_numba():
            note_python_loops(sites, lambda _: "to compile it, pip install 'tapeloom[fast]'")
        return sites

    def why_no_kernel(self, site: tl.Site) -> str:
        is_plain = type(self).tune is NumpyBackend.tune
        return f"the {self.name} backend has no kernels" if is_plain else ""

    def prepare_update(
        self, optimizer: tl.Optimizer, updates: Sequence[tl.Update]
    ) -> Callable[[float, int, float], object]:
        if optimizer.elementwise:
            updates = [block for update in updates for block in _blocks(update)]
        return super().prepare_update(optimizer, updates)


def has_numba() -> bool:
    """Whether the `fast` extra is installed."""
    try:
        return importlib.util.find_spec("numba") is not None
    except ImportError:
        return False


def _blocks(update: tl.Update) -> Iterator[tl.Update]:
    for start in range(0, update.parameter.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        state = {slot: array[part] for slot, array in update.state.items()}
        yield attrs.evolve(
            update, parameter=update.parameter[part], gradient=update.gradient[part], state=state
        )
