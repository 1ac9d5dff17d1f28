"""The function that runs the formula of one row on many."""

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, Emitter, Splat
from tapeloom_plugins.backends.numba.blocks.linking import TO_REGISTERS, machine_code
from tapeloom_plugins.backends.numba.blocks.programs import Check, Work, at_once, calling, in_turn
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.nests import products
from tapeloom_plugins.backends.numba.nests.blocks import WRONG_INDEX, Block, Target
from tapeloom_plugins.backends.numba.nests.fusing import cost_of
from tapeloom_plugins.backends.numba.nests.hoisting import hoist
from tapeloom_plugins.backends.numba.nests.keeping import kept
from tapeloom_plugins.backends.numba.nests.lowering import lower
from tapeloom_plugins.backends.numba.nests.memory import Buffer, Function
from tapeloom_plugins.backends.numba.nests.transposing import SIGNATURE, transposer
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.array_calls import wrong_index
from tapeloom_plugins.formulas.expressions import Expression, dependents, held_as, in_order, leaf

_OPERATION_COST = 8  # In multiply-adds of a matrix product.
_LINE = 64


class _Array(NamedTuple):
    name: str


class _Transposer(NamedTuple):
    itemsize: int
    packs: bool


class RowFunction:
    """Machine code for the outputs of one row, which runs on `lanes` rows at a time.

    Args:
        outputs: The expressions for one row. Their sizes may be free.
        by_row: The leaves that differ from row to row. Their arrays have the rows first, as those
            of the outputs do.
        precision: The dtype of the model's floats.
        lanes: 1, or a larger power of two.
        summed: The outputs that are added up over the rows.
        packed: The leaves and outputs that only such functions read, and that stay in the lanes.
            Their arrays have room for a whole number of vectors.
        batch: A free size of `outputs` that counts rows. Each thread then does all its own at once.

    Raises:
        UncompilableError: For a dtype or an operation that has no code.
    """

    def __init__(
        self,
        outputs: Mapping[str, Expression],
        by_row: Collection[str],
        precision: DTypeLike,
        lanes: int,
        *,
        summed: Collection[str] = (),
        packed: Collection[str] = (),
        batch: sizes.Size | None = None,
    ) -> None:
        self.lanes, self._precision, self._summed = lanes, np.dtype(precision), summed
        self._outputs, self._packed, self._batch = outputs, packed, batch
        nodes = in_order(self._outputs.values())
        self._leaves = {node.setting: node for node in nodes if node.operation == "leaf"}
        self._by_row = {
            name: x for name, x in self._leaves.items() if name in by_row or name in packed
        }
        self._cost = work_in(list(lower(outputs).values()))
        names = (tuple(each) for each in (self._by_row, sorted(packed)))
        given = tuple(self._outputs.items()), tuple(summed), *names, self._precision, lanes
        assembly, self._slots, self._work_size = kept(given, self._written)
        self._code = machine_code(assembly, TO_REGISTERS)

    def _written(self) -> tuple[str, list[Hashable], int]:
        """Return the assembly, what each word of its table holds, and the bytes it works in."""
        self._write(function := Function())
        return str(function.function.module), list(function.slots), function.work_size

    def _buffer(self, function: Function, name: str, x: Expression, lanes: int = 1) -> Buffer:
        return Buffer(function.address(_Array(name)), held_as(x.dtype, self._precision), lanes)

    def _write(self, function: Function) -> None:
        builder, lanes = function.builder, self.lanes
        outputs = lower(hoist(self._outputs, self._precision) if lanes == 1 else self._outputs)
        roots = list(outputs.values())
        shared = {
            x: self._buffer(function, k, x)
            for k, x in self._leaves.items()
            if k not in self._by_row
        }
        totals = {k: self._buffer(function, k, self._outputs[k]) for k in self._summed}
        # Each lane has its own sums until the end, since adding lanes up is slow.
        sums = {
            k: function.allocate(outputs[k].size, total.dtype, lanes) if lanes > 1 else total
            for k, total in totals.items()
        }
        before = Block(function, shared, self._precision, 1)
        moving = dependents(roots, set(self._by_row.values()).__contains__)
        invariants = [x for x in scans.invariants(roots, moving) if x not in shared]
        zeros = [
            Target(operations.zeros(outputs[k].shape, outputs[k].dtype), buffer)
            for k in self._summed
            for buffer in dict.fromkeys([totals[k], sums[k]])
        ]
        before.write(zeros, invariants)
        given = shared | {x: before.buffers[x] for x in invariants}
        count = function.argument("rows")
        with function.loop(INDEX(0), "padded rows", lanes, []) as first:  # type: ignore[arg-type]
            left = builder.sub(count, builder.extract_element(function.integer(first), INDEX(0)))
            valid = builder.select(builder.icmp_signed("<", left, INDEX(lanes)), left, INDEX(lanes))
            moves: dict[bool, list[Work]] = {True: [], False: []}

            def in_lanes(name: str, x: Expression, *, packs: bool) -> Buffer:
                rows = function.moved(self._buffer(function, name, x), first * x.size)
                if lanes == 1 or name in self._packed:
                    return Buffer(rows.pointer, rows.dtype, lanes)
                own = function.allocate(x.size, rows.dtype, lanes)
                code = function.argument(_Transposer(rows.dtype.itemsize, packs))
                arguments = [rows.pointer, own.pointer, function.argument(x.size), valid]
                callee = builder.inttoptr(code, SIGNATURE.as_pointer())
                moves[packs].append(functools.partial(builder.call, callee, arguments))
                return own

            given |= {x: in_lanes(name, x, packs=True) for name, x in self._by_row.items()}
            numbers = ir.Constant(ir.VectorType(INDEX, lanes), list(range(lanes)))
            live = builder.icmp_signed("<", numbers, Emitter(builder, lanes).spread(valid))
            targets = [
                Target(x, sums[name], live)
                if name in sums
                else Target(x, in_lanes(name, x, packs=False))
                for name, x in outputs.items()
            ]
            in_turn(moves[True])()
            Block(function, given, self._precision, lanes).write(targets)
            in_turn(moves[False])()
        own = {k: leaf(k, outputs[k].shape, outputs[k].dtype) for k in self._summed if lanes > 1}
        last = Block(function, {x: sums[k] for k, x in own.items()}, self._precision, lanes)
        last.write([Target(x, totals[k], Splat(ir.IntType(1), lanes, 1)) for k, x in own.items()])
        builder.ret_void()

    def parts(self, rows: int, threads: int, axes: Mapping[sizes.Size, int]) -> list[slice]:
        """Share the rows among threads."""
        cost = rows * sizes.evaluate(self._cost, self._for(1, axes)) * _OPERATION_COST
        return split(rows, cost, threads, self.lanes)

    def work_shape(self, rows: int, threads: int, axes: Mapping[sizes.Size, int]) -> tl.Shape:
        """Return the shape of the bytes that it works in."""
        counts = [part.stop - part.start for part in self.parts(rows, threads, axes)]
        return len(counts), sizes.evaluate(self._work_size, self._for(max(counts), axes)) + _LINE

    def _for(self, rows: int, axes: Mapping[sizes.Size, int]) -> Mapping[sizes.Size, int]:
        """Return the sizes at which a thread does so many rows."""
        return axes if self._batch is None else {**axes, self._batch: rows}

    def bind(
        self,
        arrays: Mapping[str, tl.Array],
        rows: int,
        threads: int = 1,
        axes: Mapping[sizes.Size, int] = {},
        work: tl.Array | None = None,
    ) -> Work:
        """Return the call that fills the outputs. All arrays are contiguous, and go by name."""
        work = np.empty(self.work_shape(rows, threads, axes), np.uint8) if work is None else work
        parts, report = self.parts(rows, threads, axes), np.zeros(2, np.int64)
        shares = {
            k: np.empty((len(parts), *arrays[k].shape), arrays[k].dtype)
            for k in self._summed
            if len(parts) > 1
        }

        def start(name: str, part: int) -> int:
            array, x = arrays[name], self._leaves.get(name) or self._outputs[name]
            size = int(sizes.evaluate(x.size, self._for(1, axes))) * array.itemsize
            has_rows = name in self._by_row or (name in self._outputs and name not in self._summed)
            assert array.flags.c_contiguous, name
            assert array.dtype == held_as(x.dtype, self._precision), name
            assert array.nbytes >= size * (rows if has_rows else 1), name
            if name in shares:
                return int(shares[name].ctypes.data + part * size)
            return int(array.ctypes.data + has_rows * parts[part].start * size)

        def word(slot: object, part: int) -> int:
            count: int = parts[part].stop - parts[part].start
            match slot:
                case _Array(name):
                    return start(name, part)
                case _Transposer(itemsize, packs):
                    return transposer(itemsize, self.lanes, packs=packs)
                case products.Routine():
                    return slot.address
                case sizes.Size():
                    return int(sizes.evaluate(slot, self._for(count, axes)))
            count = count if self._batch is None else 1
            return {
                "work": -(-int(work[part].ctypes.data) // _LINE) * _LINE,
                "rows": count,
                "padded rows": count + self.lanes - 1,
                WRONG_INDEX: int(report.ctypes.data),
            }[str(slot)]

        tables = (
            np.array([word(slot, at) for slot in self._slots], np.int64) for at in range(len(parts))
        )
        steps: list[Work] = [
            at_once(calling(self._code, table, arrays, work, shares, report) for table in tables)
        ]
        steps += [functools.partial(np.sum, each, 0, out=arrays[k]) for k, each in shares.items()]
        return in_turn([*steps, *[Check(_check, report, "flagged")] * (WRONG_INDEX in self._slots)])


def _check(report: tl.Array) -> None:
    if report[1]:
        (index, size), report[1] = report.tolist(), 0
        raise wrong_index(index, size)


def work_in(roots: scans.Several, lanes: int = 1) -> int:
    """Count the vector operations that lowered expressions take, with `lanes` along an axis."""
    total = 0
    for node, results in scans.results_in(roots).items():
        total += node.setting.length * work_in(scans.body_of(node, results), lanes)
    for node in in_order(roots):
        if node.operands and node.operation not in (*operations.MOVES, *scans.RESULTS):
            last = next((size for size in node.shape[::-1] if size != 1), 1)
            vectors = node.size // last * ((last + lanes - 1) // lanes)
            total += vectors * cost_of(node)
    return total
