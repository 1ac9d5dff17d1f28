"""Atomic operations on 64-bit words that threads share. A word is `base[index]`."""

from typing import Any

from llvmlite import ir
from numba import types

from tapeloom_plugins.backends.numba.blocks.emitting import BYTE, Emitter, instructions


@instructions(types.int64)
def observe(emitter: Emitter, base: Any, index: Any) -> Any:
    """Read a word. What its writer stored before calling `publish` is then visible too."""
    return emitter.builder.load_atomic(emitter.long(base, index), "acquire", 8)


@instructions()
def publish(emitter: Emitter, base: Any, index: Any, value: Any) -> None:
    """Write a word, for another thread to `observe`."""
    emitter.builder.store_atomic(value, emitter.long(base, index), "release", 8)


@instructions()
def increase(emitter: Emitter, base: Any, index: Any, amount: Any) -> None:
    """Add to a word."""
    emitter.builder.atomic_rmw("add", emitter.long(base, index), amount, "acq_rel")


@instructions(types.boolean)
def exchange(emitter: Emitter, base: Any, index: Any, expected: Any, value: Any) -> Any:
    """Write a word if it holds `expected`, and return whether it did."""
    result = emitter.builder.cmpxchg(
        emitter.long(base, index), expected, value, "acq_rel", "acquire"
    )
    return emitter.builder.extract_value(result, 1)


@instructions()
def call(emitter: Emitter, function: Any, record: Any) -> None:
    """Call a kernel on the job at an address."""
    builder, signature = emitter.builder, ir.FunctionType(ir.VoidType(), [BYTE.as_pointer()])
    argument = builder.bitcast(emitter.pointer(record), BYTE.as_pointer())
    builder.call(builder.inttoptr(function, signature.as_pointer()), [argument])
