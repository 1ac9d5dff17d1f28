"""A function that is being written: its table of arguments, its memory, and loads and stores."""

import collections
import contextlib
from collections.abc import Hashable, Iterator

import attrs
import numpy as np
from llvmlite import ir

from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.emitting import BYTE, INDEX, WORD, Emitter, Splat
from tapeloom_plugins.backends.numba.blocks.formulas import new_function
from tapeloom_plugins.backends.numba.nests.elements import element_type, widened
from tapeloom_plugins.backends.numba.nests.indices import Counter, Index, Lanes
from tapeloom_plugins.formulas.expressions import DType

POINTER = ir.PointerType()
_LINE = 64
_LARGEST_LOCAL, _ALL_LOCALS = 1024, 48 * 1024  # Bytes on the stack, which LLVM puts in registers.


@attrs.frozen
class Buffer:
    """A contiguous array. With several `lanes`, each element is a vector with one for each row."""

    pointer: ir.Value
    dtype: DType
    lanes: int = 1


class Function:
    """A function of a table of int64, in which it finds addresses and free sizes.

    Attributes:
        slots: What each word of the table holds: a size, or the name of an address.
        work_size: The bytes that it needs at the address `"work"`.
        known: Instructions that the current one can use, by what they compute.
    """

    def __init__(self) -> None:
        self.function, emitter = new_function(ir.FunctionType(ir.VoidType(), [POINTER]))
        self._entry = emitter.builder
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.slots: dict[Hashable, ir.Value] = {}
        self.work_size, self._locals = 0, 0
        self.known = collections.ChainMap[Hashable, ir.Value]()
        self._free = collections.defaultdict[int, list[ir.Value]](list)
        self._sizes: dict[ir.Value, int] = {}

    def argument(self, key: Hashable) -> ir.Value:
        """Return a number as it is, or else a word of the table."""
        if isinstance(key, int):
            return INDEX(key)
        if key not in self.slots:
            at = [INDEX(len(self.slots))]
            place = self._entry.gep(self.function.args[0], at, source_etype=INDEX)
            self.slots[key] = self._entry.load(place, typ=INDEX)
        return self.slots[key]

    def address(self, key: Hashable) -> ir.Value:
        """Return a word of the table as a pointer."""
        return self._entry.inttoptr(self.argument(key), POINTER)

    def allocate(self, count: int, dtype: DType, lanes: int) -> Buffer:
        """Return new memory for `count` elements."""
        size = count * lanes * dtype.itemsize
        if count == 1 or (fits_registers(size) and self._locals < _ALL_LOCALS):
            self._locals += size * (count != 1)
            pointer = self._entry.alloca(ir.ArrayType(_stored(dtype), count * lanes))
            pointer.type, pointer.align = POINTER, min(_LINE, lanes * dtype.itemsize)
        elif self._free[size]:
            pointer = self._free[size].pop()
        else:
            start = [self.argument(self.work_size)]
            pointer = self._entry.gep(self.address("work"), start, source_etype=BYTE)
            self._sizes[pointer] = size
            self.work_size += (size // _LINE + 1) * _LINE
        return Buffer(pointer, dtype, lanes)

    def release(self, buffer: Buffer) -> None:
        """Let a later value have a buffer's memory."""
        if buffer.pointer in self._sizes:
            self._free[self._sizes[buffer.pointer]].append(buffer.pointer)

    def table(self, array: np.ndarray) -> Buffer:
        """Return a constant array."""
        module, contents = self.function.module, bytearray(array.tobytes())
        variable = ir.GlobalVariable(
            module, ir.ArrayType(BYTE, len(contents)), module.get_unique_name("table")
        )
        variable.initializer = ir.Constant(variable.value_type, contents)
        variable.global_constant, variable.linkage, variable.align = True, "private", _LINE
        variable.type = POINTER
        return Buffer(variable, array.dtype)

    @contextlib.contextmanager
    def loop(
        self, start: ir.Value, stop: int, step: int, carried: list[ir.Value]
    ) -> Iterator[Index]:
        """Yield the counter of a loop over the whole steps that fit before `stop`."""
        self.known = self.known.new_child()
        with Emitter(self.builder).loop(start, self.argument(stop), step, carried) as counter:
            yield Index.of(Counter(counter))
        self.known = self.known.parents

    def integer(self, index: Index) -> ir.Value:
        """Return an index as int64, with as many lanes as it has."""
        scalar, parts = self._split(index)
        total = Emitter(self.builder, 1).spread(self._sum(scalar))
        for variable, factor in parts:
            if isinstance(variable, Lanes):
                value = ir.Constant(
                    ir.VectorType(INDEX, variable.count), list(range(variable.count))
                )
            else:
                value = variable.value
            factors = Emitter(self.builder, value.type.count).spread(self.argument(factor))
            total = widened(self.builder, total, value.type.count)
            total = self.builder.add(total, self.builder.mul(value, factors))
        return total

    def moved(self, buffer: Buffer, index: Index) -> Buffer:
        """Return a buffer from an element on. The index is the same in every lane."""
        pointer, stored = buffer.pointer, _stored(buffer.dtype)
        for part in (Index(0, index.terms), Index(index.constant)):
            if part != Index():
                if (key := (pointer, part, buffer.lanes, buffer.dtype)) not in self.known:
                    offset = self._sum(part * buffer.lanes)
                    self.known[key] = self.builder.gep(pointer, [offset], source_etype=stored)
                pointer = self.known[key]
        return attrs.evolve(buffer, pointer=pointer)

    def load(self, buffer: Buffer, index: Index) -> ir.Value:
        """Read an element: a vector, if the buffer or the index has lanes."""
        builder, stored, align = self.builder, _stored(buffer.dtype), buffer.dtype.itemsize
        runs = self._runs(buffer, index)
        if runs is None:
            places, mask = self._places(buffer, index)
            kind = ir.VectorType(stored, mask.type.count)
            name = f"llvm.masked.gather.{_suffix(kind)}"
            value = Emitter(builder).call(name, kind, places, WORD(align), mask, kind(None))
        elif len(runs) == 1:
            value = builder.load(runs[0][0], typ=ir.VectorType(stored, runs[0][1]), align=align)
        else:
            value = ir.VectorType(stored, len(runs))(None)
            for lane, (pointer, _) in enumerate(runs):
                value = builder.insert_element(value, builder.load(pointer, typ=stored), WORD(lane))
        return builder.trunc(value, ir.VectorType(element_type(buffer.dtype), value.type.count))

    def store(self, buffer: Buffer, index: Index, value: ir.Value) -> None:
        """Write an element, where `load` would read it."""
        builder, align = self.builder, buffer.dtype.itemsize
        value = builder.zext(value, ir.VectorType(_stored(buffer.dtype), value.type.count))
        if (runs := self._runs(buffer, index)) is None:
            places, mask = self._places(buffer, index)
            value = widened(builder, value, mask.type.count)
            name = f"llvm.masked.scatter.{_suffix(value.type)}"
            Emitter(builder).call(name, ir.VoidType(), value, places, WORD(align), mask)
        elif len(runs) == 1:
            builder.store(widened(builder, value, runs[0][1]), runs[0][0], align=align)
        else:
            for lane, (pointer, _) in enumerate(runs):
                builder.store(
                    builder.extract_element(value, WORD(lane % value.type.count)), pointer
                )

    def _split(self, index: Index) -> tuple[Index, list[tuple[Counter | Lanes, int]]]:
        """Return the part of an index that all lanes share, and its other terms."""
        parts = [t for t in index.terms if isinstance(t[0], Lanes) or t[0].value.type != INDEX]
        return Index(index.constant, index.terms.difference(parts)), sorted(parts, key=_order)

    def _sum(self, index: Index) -> ir.Value:
        total = self.argument(index.constant)
        for counter, factor in sorted(index.terms, key=_order):
            assert isinstance(counter, Counter)
            total = self.builder.add(total, self.builder.mul(counter.value, self.argument(factor)))
        return total

    def _runs(self, buffer: Buffer, index: Index) -> list[tuple[ir.Value, int]] | None:
        """Return the pointer and length of each contiguous part, or None if data decide those."""
        first, parts = self._split(index)
        if not parts:
            return [(self.moved(buffer, first).pointer, buffer.lanes)]
        (lanes, stride), *others = parts
        if others or not isinstance(lanes, Lanes):
            return None
        if stride == 1:
            return [(self.moved(buffer, first).pointer, lanes.count)]
        return [(self.moved(buffer, first + at * stride).pointer, 1) for at in range(lanes.count)]

    def _places(self, buffer: Buffer, index: Index) -> tuple[ir.Value, ir.Value]:
        own = Index.of(Lanes(buffer.lanes)) if buffer.lanes > 1 else 0
        offsets = self.integer(index * buffer.lanes + own)
        places = self.builder.gep(buffer.pointer, [offsets], source_etype=_stored(buffer.dtype))
        places.type = ir.VectorType(POINTER, offsets.type.count)  # llvmlite assumes one pointer.
        return places, Splat(ir.IntType(1), offsets.type.count, 1)


def fits_registers(size: sizes.Length) -> bool:
    """Whether an array of so many bytes goes on the stack, from where LLVM can move it."""
    return isinstance(size, int) and size <= _LARGEST_LOCAL


def _order(term: tuple[Counter | Lanes, int]) -> str:
    """Sets have no fixed order, but the same formula must give the same text for the cache."""
    return term[0].value.name if isinstance(term[0], Counter) else ""


def _stored(dtype: DType) -> ir.Type:
    return BYTE if dtype.kind == "b" else element_type(dtype)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}.v{vector.count}p0"
