"""A backend that runs each layer's own code on CuPy, which it imports only when it is made."""

import importlib.util
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import Backend, import_extra


class CupyBackend(Backend):
    """Keeps parameters, optimizer state and the arena on the first visible GPU."""

    name = "cupy"

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.xp = import_extra("cupy", "cuda", "The cupy backend")
        try:
            self._device = self.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
        except RuntimeError as error:
            raise tl.PluginError(
                f"The cupy backend found no GPU that it can use ({error}). Check the driver with "
                "`nvidia-smi` and the value of CUDA_VISIBLE_DEVICES, or use another backend."
            ) from error
        try:  # CuPy loads its compiler and cuBLAS on first use, which would be within a step.
            ones = self.xp.ones((2, 2), "float32")
            float((ones @ ones).sum())
        except (ImportError, OSError, RuntimeError) as error:
            raise tl.PluginError(
                f"The cupy backend cannot compute on the {self._device} ({error}). "
                "Install the CUDA Toolkit that matches CuPy, or use another backend."
            ) from error

    @classmethod
    def installed(cls) -> bool:
        try:
            return importlib.util.find_spec("cupy") is not None
        except ImportError:
            return False

    def processor(self) -> str:
        return str(self._device)

    def zeros(self, size: int, dtype: Any) -> Any:
        return self.xp.zeros(size, dtype)

    def upload(self, target: Any, source: tl.Array) -> None:
        staged = np.asarray(source, target.dtype, order="C")
        if staged.size and staged.shape == target.shape and target.flags.c_contiguous:
            target.set(staged)
        else:
            target[...] = self.xp.asarray(staged)

    def download(self, array: Any) -> Any:
        return self.xp.asnumpy(array)
