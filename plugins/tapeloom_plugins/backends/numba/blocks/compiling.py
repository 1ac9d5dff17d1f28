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
from tapeloom_plugins.backends.numba.blocks.linking import TIDY_LOOPS, code_by_key

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_unlinked: dict[str, Callable[[], int]] = {}
_compiled: list[object] = []  # Machine code lasts only as long as the object that owns it.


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
    _link_callees(function)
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


def external(name: str, locate: Callable[[], int], arguments: int) -> numba.types.ExternalFunction:
    """Make a C function of integers callable from compiled code.

    `locate` gives its address once a caller is compiled, so a model waits only for what it uses.
    """
    _unlinked[f"tapeloom_{name}"] = locate
    return numba.types.ExternalFunction(f"tapeloom_{name}", _of_integers(arguments))


def linked(function: numba.types.ExternalFunction) -> int:
    """Return the address of an external function, and make it known to callers."""
    with delaying_forks():
        if locate := _unlinked.get(function.symbol):
            binding.add_symbol(function.symbol, locate())
            _unlinked.pop(function.symbol, None)
        return int(binding.address_of_symbol(function.symbol))


def _link_callees(function: Callable[..., object]) -> None:
    for callee in map(function.__globals__.get, function.__code__.co_names):
        if isinstance(callee, numba.types.ExternalFunction):
            linked(callee)
        elif numba.extending.is_jitted(callee):
            _link_callees(callee.py_func)  # type: ignore[union-attr]


def routine_address(function: Callable[..., None]) -> int:
    """Compile a function of integers, and return the address of its code."""
    return compile_function(function, _of_integers(function.__code__.co_argcount))


def routine(function: Callable[..., None]) -> Any:
    """Decorate a large function of integers, so that it is compiled once and not per caller."""
    locate = functools.partial(routine_address, function)
    return external(function.__name__, locate, function.__code__.co_argcount)


def routine_from_assembly(name: str, write: Callable[[], str], arguments: int) -> Any:
    """Make a function of integers, for which `write` gives the assembly, callable from kernels."""

    def locate() -> int:
        _compiled.append(code := code_by_key(f"{name} {_backend_checksum()}", write, TIDY_LOOPS))
        return code

    return external(name, locate, arguments)


def entry_point(function: Callable[..., None]) -> Any:
    """Compile a function of integers for Python to call, with the interpreter lock released."""
    count = function.__code__.co_argcount
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)
    return prototype(routine_address(function))
