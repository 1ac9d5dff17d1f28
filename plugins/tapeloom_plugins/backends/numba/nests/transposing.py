"""Moving some rows of an array into the lanes, and back."""

import functools

from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, Emitter
from tapeloom_plugins.backends.numba.blocks.formulas import new_function
from tapeloom_plugins.backends.numba.blocks.linking import CodeAddress, machine_code
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.nests.memory import POINTER

SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, INDEX, INDEX])


@functools.cache
def transposer(itemsize: int, lanes: int, *, packs: bool) -> CodeAddress:
    """Return a function of (rows, packed, elements in a row, number of rows).

    `packed` is (elements, lanes). Spare lanes repeat the last row, so they compute nothing worse.
    """
    function, emitter = new_function(SIGNATURE)
    builder, (rows, packed, count, valid) = emitter.builder, function.args
    element, last = ir.IntType(8 * itemsize), builder.sub(valid, INDEX(1))

    def place(start: ir.Value, major: ir.Value, stride: ir.Value, minor: ir.Value) -> ir.Value:
        offset = builder.add(builder.mul(major, stride), minor)
        return builder.gep(start, [offset], source_etype=element)

    def move(side: int, lane: ir.Value, column: ir.Value) -> None:
        """Transpose a square, by interleaving its first half of vectors with its second."""
        ends: tuple[list[ir.Value], list[ir.Value]] = [], []
        for at in map(INDEX, range(side)):
            row = builder.add(lane, at)
            row = builder.select(builder.icmp_signed("<", row, valid), row, last)
            ends[0].append(place(rows, row, count, column))
            ends[1].append(place(packed, builder.add(column, at), INDEX(lanes), lane))
        sources, targets = ends if packs else ends[::-1]
        vectors = [builder.load(x, typ=ir.VectorType(element, side), align=1) for x in sources]
        half = side // 2
        for _ in range(half.bit_length()):
            picks = [[first + n // 2 + n % 2 * side for n in range(side)] for first in (0, half)]
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [Emitter(builder).shuffle(a, b, each) for a, b in pairs for each in picks]
        for vector, target in zip(vectors, targets, strict=True):
            builder.store(vector, target, align=1)

    done = INDEX(0)
    for side in dict.fromkeys((min(lanes, LANES, 4 * LANES // itemsize), min(lanes, 4), 1)):
        with emitter.loop(done, count, side, []) as column:  # noqa: SIM117
            with Emitter(builder).loop(INDEX(0), INDEX(lanes), side, []) as lane:
                move(side, lane, column)
        done = emitter.reached
    builder.ret_void()
    return machine_code(str(function.module))
