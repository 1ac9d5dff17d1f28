"""Compiling with Numba: cached on disk, free of the interpreter lock, and cheap to call."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.core import event

_OPTIONS = {"error_model": "numpy", "_nrt": False}


@functools.cache
def _announce() -> None:
    logging.getLogger("tapeloom").info("Compiling kernels for this processor. They will be cached.")


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, happening: Any) -> None:
        _announce()

    def on_end(self, happening: Any) -> None:
        pass


def _cached(compile_with: Callable[..., Any]) -> Any:
    with event.install_listener("numba:run_pass", _Announcer()):
        try:
            return compile_with(cache=True)
        except (RuntimeError, OSError, EOFError):  # No folder can be written, or the disk is full.
            return compile_with(cache=False)


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a helper for kernels."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def kernel(function: Callable[[Any], Any]) -> Callable[[Any], Callable[[], Any]]:
    """Turn a function of one named tuple, its job, into a maker of prepared calls.

    It is compiled at first use. A prepared call skips Numba's dispatch on argument types.
    """
    entries: list[Any] = []

    def prepare(job: Any) -> Callable[[], Any]:
        if not entries:
            signature = (numba.typeof(job),)

            def compile_with(cache: bool) -> Any:
                options = {"nogil": True, "no_cfunc_wrapper": True, **_OPTIONS}
                dispatcher = numba.njit(function, cache=cache, **options)
                return dispatcher.compile(signature), dispatcher

            entries.extend(_cached(compile_with))
        return functools.partial(entries[0], job)

    return prepare


_routines = []


def routine(function: Callable[..., None]) -> Any:
    """Compile a large function of integers once, for kernels to call and not to copy."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    compiled = _cached(lambda cache: numba.cfunc(signature, cache=cache, **_OPTIONS)(function))
    _routines.append(compiled)
    binding.add_symbol(f"tapeloom_{function.__name__}", compiled.address)
    return numba.types.ExternalFunction(f"tapeloom_{function.__name__}", signature)
