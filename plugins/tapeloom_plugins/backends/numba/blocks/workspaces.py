"""Each thread's own scratch memory for matrix products.

It is not on the stack, which may be as small as 128 KiB. Compiled code finds it through CPython's
thread-specific storage, which needs no interpreter lock.
"""

import ctypes
import threading

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, WORD, Emitter, instructions
from tapeloom_plugins.backends.numba.blocks.memory import address

WORKSPACE = 96 * 1024
"""Floats in a workspace. Only the pages that are used take up memory."""
_LINE = 16  # Floats in a cache line.

_key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
if ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(_key)):
    raise MemoryError("The process has no thread-specific storage left.")
# Cached code serves other processes too, so it can know these addresses only by name.
binding.add_symbol("tapeloom_workspace_key", _key)
for _action in ("get", "set"):
    _function = ctypes.cast(ctypes.pythonapi[f"PyThread_tss_{_action}"], ctypes.c_void_p)
    binding.add_symbol(f"tapeloom_workspace_{_action}", _function.value)


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.memory = np.empty(WORKSPACE + _LINE, np.float32)
        self.address = -(-address(self.memory) // _LINE) * _LINE


own = _Workspace()
"""The calling thread's workspace, which is made on first use and freed when the thread ends."""


def _storage(emitter: Emitter, action: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    module = emitter.builder.module
    key = cgutils.get_or_insert_function(
        module, ir.FunctionType(ir.VoidType(), []), "tapeloom_workspace_key"
    )
    arguments = emitter.builder.ptrtoint(key, INDEX), *values
    return emitter.call(f"tapeloom_workspace_{action}", result, *arguments)


@instructions()
def set_workspace(emitter: Emitter, start: ir.Value) -> None:
    """Make `start` what `workspace` returns in this thread."""
    _storage(emitter, "set", WORD, start)


@instructions(types.int64)
def workspace(emitter: Emitter) -> ir.Value:
    """Return the address of this thread's `WORKSPACE` floats."""
    return _storage(emitter, "get", INDEX)
