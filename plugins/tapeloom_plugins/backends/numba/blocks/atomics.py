"""Atomic operations on 64-bit words that threads share. A word is `base[index]`."""

from llvmlite import ir
from numba import types

from tapeloom_plugins.backends.numba.blocks.emitting import BYTE, Emitter, instructions


@instructions(types.int64)
def observe(emitter: Emitter, base: ir.Value, index: ir.Value) -> ir.Value:
    """Read a word. What its writer stored before calling `publish` is then visible too."""
    return emitter.builder.load_atomic(emitter.long(base, index), "acquire", 8)


@instructions()
def publish(emitter: Emitter, base: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Write a word, for another thread to `observe`."""
    emitter.builder.store_atomic(value, emitter.long(base, index), "release", 8)


@instructions()
def increase(emitter: Emitter, base: ir.Value, index: ir.Value, amount: ir.Value) -> None:
    """Add to a word."""
    emitter.builder.atomic_rmw("add", emitter.long(base, index), amount, "acq_rel")


@instructions(types.boolean)
def exchange(
    emitter: Emitter, base: ir.Value, index: ir.Value, expected: ir.Value, value: ir.Value
) -> ir.Value:
    """Write a word if it holds `expected`, and return whether it did."""
    result = emitter.builder.cmpxchg(
        emitter.long(base, index), expected, value, "acq_rel", "acquire"
    )
    return emitter.builder.extract_value(result, 1)


@instructions()
def call(emitter: Emitter, function: ir.Value, record: ir.Value) -> None:
    """Call a kernel on the job at an address."""
    builder, signature = emitter.builder, ir.FunctionType(ir.VoidType(), [BYTE.as_pointer()])
    argument = builder.bitcast(emitter.pointer(record), BYTE.as_pointer())
    builder.call(builder.inttoptr(function, signature.as_pointer()), [argument])
