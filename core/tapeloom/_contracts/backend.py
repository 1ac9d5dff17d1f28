"""The contract for backends, with NumPy as the behaviour that they fall back to."""

import contextlib
import platform
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from tapeloom._base.errors import PluginError, TapeloomWarning
from tapeloom._base.forks import cached
from tapeloom._base.settings import Positive, checked
from tapeloom._contracts.optimizer import Optimizer, Update
from tapeloom._contracts.pass_context import PassContext
from tapeloom._contracts.steps import Apply, CompiledSteps, StepParts
from tapeloom._graph.call import Array, Site
from tapeloom._plugins.discovery import Extension
from tapeloom._plugins.registry import registry

ALIGNMENT = 64


class Backend(Extension):
    """The place where a model's arrays live, and the supplier of faster code for its layers.

    A backend overrides only what it does differently. The rest runs the layers' own code on NumPy.

    Attributes:
        threads: How many threads it may use.
        asked_threads: The count that it was made with, or None if that was left to it.
    """

    _kind = "backends"

    name: ClassVar[str]
    priority: ClassVar[int | None] = None
    """The installed built-in with the highest priority is the default. None is never chosen."""
    xp: Any = np
    """The array module that layers, losses and optimizers are handed."""
    mixed_precision: bool = False
    """Whether its model asks for 16-bit matrix products."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads, self.asked_threads = threads or 1, threads

    @cached
    def memo(self) -> dict[Hashable, Any]:
        """What is worked out once for its model, such as traces. Sites have it as `model_memo`."""
        return {}

    @classmethod
    def installed(cls) -> bool:
        """Whether the libraries that it needs are present. This must not import them."""
        return True

    def processor(self) -> str:
        """Name the kind of hardware, which checkpoints record because it affects rounding."""
        return platform.machine()

    def why_no_mixed_precision(self) -> str:
        """Say why it has no faster products on 16-bit numbers, or return "" if it has."""
        return f"the {self.name} backend has no 16-bit products"

    def zeros(self, size: int, dtype: DTypeLike) -> Array:
        """Return a flat array that starts on a cache line."""
        length = size * np.dtype(dtype).itemsize
        raw: Array = np.zeros(length + ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % ALIGNMENT
        return raw[start : start + length].view(np.dtype(dtype))

    def upload(self, target: Array, source: Array) -> None:
        """Copy a NumPy array into one of this backend's, converting its dtype."""
        target[...] = source

    def download(self, array: Array) -> Array:
        """Return one of this backend's arrays as a NumPy array, which may share its memory."""
        return array

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which `xp` works on this backend's device, as it does in a pass."""
        return contextlib.nullcontext()

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Return the context for a pass, which puts back any global setting that it changes."""
        # Non-finite values are reported once, by the trainer, and not by every operation.
        return PassContext()

    def tune(self, sites: list[Site], outputs: Collection[str]) -> list[Site]:
        """Replace sites, or runs of them, with faster layers that give the same `outputs`."""
        return sites

    def why_no_kernel(self, site: Site) -> str:
        """Say why a site from `tune` runs its layer's own code, or return "" if it does not."""
        return f"the {self.name} backend has no kernels" if type(self).tune is Backend.tune else ""

    def join(self, steps: Sequence[Callable[[], object]]) -> Callable[[], object] | None:
        """Return one call that runs all of `steps`, or None to have them called one by one.

        It may join them only if none can raise an error or needs the context from `running`.
        """
        return None

    def prepare_norm(self, flat: Array) -> Callable[[], float]:
        """Return a function that gives the sum of squares of `flat`, in its own precision."""
        return lambda: float(self.xp.dot(flat, flat))

    def prepare_update(self, optimizer: Optimizer, updates: Sequence[Update]) -> Apply:
        """Return a function of (rate, update count, gradient factor) that runs `optimizer`."""

        def apply(lr: float, count: int, factor: float) -> None:
            for update in updates:
                update.lr, update.count = lr, count
                if factor != 1:
                    update.gradient *= factor
                optimizer.update(update)

        return apply

    def prepare_steps(self, parts: StepParts) -> CompiledSteps | None:
        """Return whole steps as compiled code, or None. Any release may change these two types."""
        return None


def choose_backend(name: str | None, threads: int | None) -> Backend:
    """Return the backend called `name`, or by default the fastest built-in for the CPU."""
    threads = checked("threads", threads, Positive[int] | None)
    threads = threads and min(threads, 2**31 - 1)  # Libraries take it as a C int.
    if name is not None:
        return registry.find("backends", checked("backend", name, str))(threads)  # type: ignore[no-any-return]
    classes = [entry.load() for entry in registry.entries("backends", third_party=False)]
    usable = [cls for cls in classes if cls.priority is not None and cls.installed()]
    for cls in sorted(usable, key=lambda cls: -cls.priority):
        try:
            return cls(threads)  # type: ignore[no-any-return]
        except PluginError as error:
            warnings.warn(f"Using a slower backend. {error}", TapeloomWarning, stacklevel=4)
    raise PluginError("No backend is available. Run `tapeloom plugins` to see why.")
