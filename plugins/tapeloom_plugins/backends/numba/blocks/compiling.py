"""Compiling with Numba, to plain C functions that are cached on disk."""

import ctypes
import functools
import logging
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import ccallback, compiler_lock, event
from numba.core.typing import Signature

from tapeloom.extend import delaying_forks
from tapeloom_plugins.backends.numba.blocks.cache import CheckedCache

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_compiled: list[ccallback.CFunc] = []  # Machine code lasts only as long as the object that owns it.


@functools.cache
def _announce() -> None:
    logging.getLogger("tapeloom").info("Compiling kernels for this processor. They will be cached.")


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, happening: event.Event) -> None:
        _announce()

    def on_end(self, happening: event.Event) -> None:
        pass


@functools.cache
def _backend_checksum() -> int:
    root = Path(__file__).parents[1]
    sources = sorted(
        source for name in ("blocks", "kernels") for source in (root / name).glob("*.py")
    )
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))


def compile_function(function: Callable[..., None], signature: Signature) -> int:
    """Return the address of a function's machine code."""
    # Numba's cache watches a function's own file, but not those that it is built from.
    function.__qualname__ = f"{function.__name__}_{_backend_checksum():08x}"
    types = signature.args, signature.return_type
    with delaying_forks(), event.install_listener("numba:run_pass", _Announcer()):
        try:
            compiled: Any = ccallback.CFunc(function, types, {}, dict(_OPTIONS))
            compiled._cache = CheckedCache(function)
            compiled.compile()
        except Exception:  # The cache is read-only or full. Any other fault recurs.
            compiled = numba.cfunc(signature, **_OPTIONS)(function)
    _compiled.append(compiled)
    return int(compiled.address)


def _free_locks() -> None:
    """In a forked child, free the locks that the host program's own use of Numba may have held."""
    for guard in (compiler_lock.global_compiler_lock, binding.ffi.lib._lock):
        if guard._lock.acquire(blocking=False):
            guard._lock.release()
        else:
            guard._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


def inlined(function: Callable[..., Any]) -> Any:
    """Decorate a small function that compiled code calls. Each caller gets its own copy."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def _of_integers(count: int) -> Signature:
    return numba.void(*[numba.int64] * count)


def external(name: str, location: int, arguments: int) -> numba.types.ExternalFunction:
    """Make a C function callable from compiled code. It is at `location`, and takes integers."""
    binding.add_symbol(f"tapeloom_{name}", location)
    return numba.types.ExternalFunction(f"tapeloom_{name}", _of_integers(arguments))


def routine_address(function: Callable[..., None]) -> int:
    """Compile a function of integers, and return the address of its code."""
    return compile_function(function, _of_integers(function.__code__.co_argcount))


def routine(function: Callable[..., None]) -> Any:
    """Decorate a large function of integers, so that it is compiled once and not per caller."""
    return external(function.__name__, routine_address(function), function.__code__.co_argcount)


def entry_point(function: Callable[..., None]) -> Any:
    """Compile a function of integers for Python to call, with the interpreter lock released."""
    count = function.__code__.co_argcount
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)
    return prototype(routine_address(function))
