"""A backend that runs each layer's own code on CuPy, which it imports only when it is made."""

import contextlib
import importlib.util
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Backend, delaying_forks, import_extra

_OLDEST = 14  # Before it, there is no scatter on int64.


class CupyBackend(Backend):
    """Keeps parameters, optimizer state and the arena on one GPU.

    That is the one that is current when the backend is made, whichever thread uses it later.
    """

    name = "cupy"

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.xp = import_extra("cupy", "cuda", "The cupy backend")
        if int(self.xp.__version__.partition(".")[0]) < _OLDEST:
            raise tl.PluginError(
                f"The cupy backend needs CuPy {_OLDEST} or later, but found {self.xp.__version__}. "
                "Upgrade it with `pip install --upgrade 'tapeloom[cuda]'`."
            )
        try:
            self._device = self.xp.cuda.runtime.getDevice()
            self._name = self.xp.cuda.runtime.getDeviceProperties(self._device)["name"].decode()
        except RuntimeError as error:
            raise tl.PluginError(
                f"The cupy backend found no GPU that it can use ({error}). Check the driver with "
                "`nvidia-smi` and the value of CUDA_VISIBLE_DEVICES, or use another backend."
            ) from error
        try:  # CuPy loads its compiler and cuBLAS on first use, which would be within a step.
            ones = self.xp.ones((2, 2), "float32")
            float((ones @ ones).sum())
        except Exception as error:  # Its errors, such as `CompileException`, share no other base.
            raise tl.PluginError(
                f"The cupy backend cannot compute on the {self._name} ({error}). "
                "Install the CUDA Toolkit that matches CuPy, with its headers, "
                "or use another backend."
            ) from error

    @classmethod
    def installed(cls) -> bool:
        try:
            return importlib.util.find_spec("cupy") is not None
        except ImportError:
            return False

    def processor(self) -> str:
        return str(self._name)

    def on_device(self) -> Any:
        return self.xp.cuda.Device(self._device)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.on_device(), super().running():
            yield

    def tune(self, sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
        with delaying_forks():
            from tapeloom_plugins.backends.cupy.tuning import tuned

        return list(map(tuned, sites))

    def why_no_kernel(self, site: tl.Site) -> str:
        return "the cupy backend has no kernels"

    def zeros(self, size: int, dtype: DTypeLike) -> Any:
        with self.on_device():
            return self.xp.zeros(size, dtype)

    def upload(self, target: Any, source: tl.Array) -> None:
        staged = np.asarray(source, target.dtype, order="C")
        with self.on_device():
            if staged.size and staged.shape == target.shape and target.flags.c_contiguous:
                target.set(staged)
            else:
                target[...] = self.xp.asarray(staged)

    def download(self, array: tl.Array) -> Any:
        with self.on_device():
            return self.xp.asnumpy(array)
