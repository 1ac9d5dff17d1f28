"""Writing LLVM instructions on vectors of floats."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from tapeloom_plugins.backends.numba.blocks.target import LANES, SLOW_MASKS

FLOAT, INDEX, WORD, BYTE = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(8)
DOUBLE = ir.DoubleType()


class Splat(ir.Constant):  # type: ignore[misc]
    """A vector of one `number`, which is written out once and not for each lane."""

    def __init__(self, element: ir.Type, lanes: int, number: float) -> None:
        self.type, self.number, self.constant = (
            ir.VectorType(element, lanes),
            number,
            element(number),
        )

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


class _KnownLanes(ir.Constant):  # type: ignore[misc]
    """The mask of the first `count` lanes, where that is known as the code is written."""

    def __init__(self, count: int, lanes: int) -> None:
        super().__init__(ir.VectorType(ir.IntType(1), lanes), [at < count for at in range(lanes)])
        sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
        self.pieces = [(sum(sizes[:at]), size) for at, size in enumerate(sizes)]
        """The first lane and the size of each of the plain vectors that cover those lanes."""


class Emitter:
    """An instruction builder with loads, stores and loops. Offsets may be Python integers."""

    def __init__(self, builder: ir.IRBuilder, lanes: int = LANES, element: ir.Type = FLOAT) -> None:
        self.builder, self.lanes, self.element = builder, lanes, element
        self.vector = ir.VectorType(element, lanes)

    def pointer(self, address: ir.Value) -> ir.Value:
        """Turn an address into a pointer."""
        return self.builder.inttoptr(self.builder.shl(address, INDEX(2)), FLOAT.as_pointer())

    def long(self, address: ir.Value, index: ir.Value) -> ir.Value:
        """Point to an element of the int64 array at an address."""
        return self.offset(self.builder.bitcast(self.pointer(address), INDEX.as_pointer()), index)

    def offset(self, pointer: ir.Value, *factors: ir.Value | int) -> ir.Value:
        """Move a pointer on by the product of `factors`."""
        product, *others = (INDEX(f) if isinstance(f, int) else f for f in factors)
        for factor in others:
            product = self.builder.mul(product, factor)
        return self.builder.gep(pointer, [product])

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic."""
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(
            module.globals.get(name) or ir.Function(module, signature, name), arguments
        )

    def math(self, name: str, *vectors: ir.Value) -> ir.Value:
        """Call an element-wise LLVM intrinsic, such as `sqrt` or `fmuladd`."""
        return self.call(
            f"llvm.{name}.v{self.lanes}{self.element.intrinsic_name}", self.vector, *vectors
        )

    def constant(self, value: float, element: ir.Type | None = None) -> ir.Value:
        """Return a vector of one number."""
        return Splat(element or self.element, self.lanes, value)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """Pick lanes from two vectors laid end to end."""
        picks = ir.Constant(ir.VectorType(WORD, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, picks)

    def spread(self, scalar: ir.Value) -> ir.Value:
        """Copy a scalar into every lane."""
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        return self.shuffle(
            self.builder.insert_element(empty, scalar, WORD(0)), empty, [0] * self.lanes
        )

    def first_lanes(self, count: ir.Value) -> ir.Value:
        """Return the mask of the first `count` lanes."""
        if SLOW_MASKS and isinstance(count, ir.Constant):
            return _KnownLanes(count.constant, self.lanes)
        numbers = ir.Constant(ir.VectorType(WORD, self.lanes), list(range(self.lanes)))
        return self.builder.icmp_signed("<", numbers, self.spread(self.builder.trunc(count, WORD)))

    def load(self, pointer: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        """Read a vector. Lanes outside `mask` are zero, and their memory is not touched."""
        if isinstance(mask, _KnownLanes):
            value, lanes = self.constant(0), range(self.lanes)
            for first, size in mask.pieces:
                piece = Emitter(self.builder, size).load(self.offset(pointer, first))
                piece = self.shuffle(piece, piece, [lane % size for lane in lanes])
                picks = [at + self.lanes * (first <= at < first + size) for at in lanes]
                value = self.shuffle(value, piece, picks)
            return value
        pointer = self.builder.bitcast(pointer, self.vector.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=4)
        name = f"llvm.masked.load.v{self.lanes}f32.p0"
        return self.call(name, self.vector, pointer, WORD(4), mask, self.constant(0))

    def gather(self, pointer: ir.Value, indices: ir.Value) -> ir.Value:
        """Read the floats at int32 `indices` from `pointer`."""
        builder, longs = self.builder, ir.VectorType(INDEX, self.lanes)
        places = builder.gep(pointer, [builder.sext(indices, longs)], source_etype=FLOAT)
        places.type = ir.VectorType(pointer.type, self.lanes)  # llvmlite assumes one pointer.
        name, mask = f"llvm.masked.gather.v{self.lanes}f32.v{self.lanes}p0", ir.IntType(1)
        return self.call(
            name, self.vector, places, WORD(4), self.constant(1, mask), self.constant(0)
        )

    def store(self, value: ir.Value, pointer: ir.Value, mask: ir.Value | None = None) -> None:
        """Write a vector, or only the lanes in `mask`."""
        if isinstance(mask, _KnownLanes):
            for first, size in mask.pieces:
                piece = self.shuffle(value, value, range(first, first + size))
                Emitter(self.builder, size).store(piece, self.offset(pointer, first))
            return
        pointer = self.builder.bitcast(pointer, self.vector.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            name = f"llvm.masked.store.v{self.lanes}f32.p0"
            self.call(name, ir.VoidType(), value, pointer, WORD(4), mask)

    def prefetch(self, pointer: ir.Value, level: int = 1) -> None:
        """Ask for a line that will soon be needed, in the cache of this level."""
        line = self.builder.bitcast(pointer, BYTE.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), line, WORD(0), WORD(4 - level), WORD(1))

    def fold(self, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Combine a vector's lanes into a scalar, pairwise and so in a fixed order."""
        distance = self.lanes
        while distance := distance // 2:
            swapped = self.shuffle(vector, vector, [lane ^ distance for lane in range(self.lanes)])
            vector = combine(vector, swapped)
        return self.builder.extract_element(vector, WORD(0))

    def either(self, condition: ir.Value) -> Iterator[bool]:
        """Yield True and then False, with the builder in the branch where `condition` is so."""
        with self.builder.if_else(condition) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    @contextlib.contextmanager
    def loop(
        self, start: ir.Value, stop: ir.Value, step: int, carried: list[ir.Value]
    ) -> Iterator[ir.Value]:
        """Yield the index of a loop over the whole steps from `start` that fit before `stop`.

        The values in `carried`, which the body may replace, pass from one round to the next.
        Afterwards `self.reached` is the first index that was not run.
        """
        builder, entry = self.builder, self.builder.block
        head, body, after = (builder.append_basic_block() for _ in range(3))
        last = builder.sub(stop, INDEX(step))
        builder.branch(head)
        builder.position_at_end(head)
        phis = [builder.phi(value.type) for value in (start, *carried)]
        for phi, value in zip(phis, (start, *carried), strict=True):
            phi.add_incoming(value, entry)
        builder.cbranch(builder.icmp_signed("<=", phis[0], last), body, after)
        builder.position_at_end(body)
        carried[:] = phis[1:]
        yield phis[0]
        for phi, value in zip(phis, (builder.add(phis[0], INDEX(step)), *carried), strict=True):
            phi.add_incoming(value, builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        carried[:], self.reached = phis[1:], phis[0]


def instructions(
    result: types.Type = types.void, floats: Sequence[int] = ()
) -> Callable[[Callable[..., object]], Callable[..., Any]]:
    """Decorate `emit(emitter, *values)`, which writes LLVM code, so that kernels can call it.

    `result` is the Numba type that it returns. Arguments are integers, except for `floats`.
    """

    def wrap(emit: Callable[..., object]) -> Any:
        count = emit.__code__.co_argcount - 1
        wanted = [types.float32 if at in floats else types.int64 for at in range(count)]

        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, packed: ir.Value
        ) -> ir.Value:
            values = [
                context.cast(builder, builder.extract_value(packed[0], at), given, wanted[at])
                for at, given in enumerate(signature.args[0])
            ]
            value = emit(Emitter(builder), *values)
            return context.get_dummy_value() if value is None else value

        def typing(context: object, *arguments: types.Type) -> tuple[Signature, object]:
            return result(types.StarArgTuple.from_types(arguments)), generate

        typing.__name__ = emit.__name__
        return intrinsic(typing)

    return wrap
