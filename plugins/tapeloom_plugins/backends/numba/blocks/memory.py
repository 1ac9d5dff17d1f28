"""Reading and writing memory by address. An address counts floats, not bytes."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.emitting import (
    BYTE,
    INDEX,
    WORD,
    Emitter,
    instructions,
)
from tapeloom_plugins.backends.numba.blocks.target import X86

_FLUSH_TO_ZERO = 0x8040


def address(array: tl.Array | None) -> int:
    """Return the address of the first element of an array, or 0 for none."""
    return 0 if array is None else int(array.__array_interface__["data"][0]) // 4


def stride(array: tl.Array | None, axis: int) -> int:
    """Return the distance, in elements, between neighbours along an axis."""
    return 0 if array is None else array.strides[axis] // 4


@instructions(types.float32)
def read(emitter: Emitter, source: ir.Value) -> ir.Value:
    """Return the float at an address."""
    return emitter.builder.load(emitter.pointer(source))


@instructions(floats=[1])
def write(emitter: Emitter, target: ir.Value, value: ir.Value) -> None:
    """Put a float at an address."""
    emitter.builder.store(value, emitter.pointer(target))


@instructions(types.int64)
def read_index(emitter: Emitter, source: ir.Value) -> ir.Value:
    """Return the int32 at an address."""
    builder = emitter.builder
    return builder.sext(
        builder.load(builder.bitcast(emitter.pointer(source), WORD.as_pointer())), INDEX
    )


@instructions(types.int64)
def read_long(emitter: Emitter, source: ir.Value, index: ir.Value) -> ir.Value:
    """Return an element of the int64 array at an address."""
    return emitter.builder.load(emitter.long(source, index))


@instructions()
def clear(emitter: Emitter, target: ir.Value, count: ir.Value) -> None:
    """Zero `count` floats."""
    cgutils.memset(
        emitter.builder, emitter.pointer(target), emitter.builder.shl(count, INDEX(2)), 0
    )


def _control(emitter: Emitter, instruction: str, value: ir.Value) -> ir.Value:
    """Move x86's floating-point control word through memory."""
    slot = cgutils.alloca_once_value(emitter.builder, emitter.builder.trunc(value, WORD))
    pointer = emitter.builder.bitcast(slot, BYTE.as_pointer())
    emitter.call(f"llvm.x86.sse.{instruction}", ir.VoidType(), pointer)
    return emitter.builder.zext(emitter.builder.load(slot), INDEX)


@instructions(types.int64)
def flush_denormals(emitter: Emitter) -> ir.Value:
    """Treat denormal numbers as zero where they are slow, and return the mode to `restore`."""
    if not X86:
        return INDEX(0)
    mode = _control(emitter, "stmxcsr", INDEX(0))
    _control(emitter, "ldmxcsr", emitter.builder.or_(mode, INDEX(_FLUSH_TO_ZERO)))
    return mode


@instructions()
def restore(emitter: Emitter, mode: ir.Value) -> None:
    """Put the host program's floating-point mode back."""
    if X86:
        _control(emitter, "ldmxcsr", mode)


def _run_copier(step: int) -> Callable[..., None]:
    @instructions()
    def copy(emitter: Emitter, source: ir.Value, target: ir.Value, count: ir.Value) -> None:
        builder = emitter.builder
        source, target = emitter.pointer(source), emitter.pointer(target)

        def cover(lanes: int) -> None:
            """Use the widest vectors that fit. The last one overlaps the one before."""
            wide = Emitter(builder, lanes)

            def move(index: ir.Value) -> None:
                start = wide.offset(source, index, step)
                values = wide.load(start)
                if step == 2:  # The second vector ends at the last float that is wanted.
                    picks = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
                    values = wide.shuffle(values, wide.load(wide.offset(start, lanes - 1)), picks)
                wide.store(values, wide.offset(target, index))

            for fits in emitter.either(builder.icmp_signed(">=", count, INDEX(lanes))):
                if fits:
                    move(INDEX(0))
                    with wide.loop(INDEX(lanes), builder.sub(count, INDEX(1)), lanes, []) as index:
                        move(index)
                    move(builder.sub(count, INDEX(lanes)))
                elif lanes > 1:
                    cover(lanes // 2)

        cover(8)

    return copy


copy_run, copy_alternate = _run_copier(1), _run_copier(2)
"""Copy `count` floats to a run, with no call and no mask: all the source's, or every second one."""
