"""A block: the nests that compute some values from others, for a whole formula or one step."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, WORD
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.nests import elements, indices, loops, products, sweeping
from tapeloom_plugins.backends.numba.nests.fusing import (
    REDUCTIONS,
    VIEWS,
    Job,
    Schedule,
    cost_of,
    squeezed,
)
from tapeloom_plugins.backends.numba.nests.indices import ZERO, Counter, Index, Position, flat
from tapeloom_plugins.backends.numba.nests.memory import Buffer, Function, fits_registers
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import DType, Expression, held_as, in_order, make

WRONG_INDEX = "wrong index"
"""The address of two int64, to which the code writes an index that is out of range and the size."""


class Target(NamedTuple):
    """Where a value goes. With `live`, those lanes are added to the buffer, or to its one."""

    value: Expression
    buffer: Buffer
    live: ir.Value | None = None


class Block:
    """The writer of nests.

    Args:
        function: Where they go.
        given: The values that are in memory already.
        precision: The dtype of the model's floats.
        rows: The lanes of whatever differs from row to row.
    """

    def __init__(
        self, function: Function, given: Mapping[Expression, Buffer], precision: DType, rows: int
    ) -> None:
        self._function, self._builder = function, function.builder
        self._precision, self._rows = precision, rows
        self.buffers = dict(given)
        self._at_hand: dict[Expression, ir.Value] = {}  # The nest's own values, at this position.
        self._lanes = {node: buffer.lanes for node, buffer in given.items()}

    def write(self, targets: Sequence[Target], kept: Sequence[Expression] = ()) -> None:
        """Fill the targets, and give each of `kept` a buffer that lasts."""
        homes: dict[Expression, Buffer] = {}
        copies = []
        for target in targets:
            x = target.value.operands[0] if target.value.operation == "reshape" else target.value
            is_made = x.operands and x.operation not in VIEWS and x not in self.buffers
            if (
                is_made
                and x not in homes
                and not target.live
                and self._lanes_of(x) == target.buffer.lanes
            ):
                homes[x] = target.buffer
            else:
                copies.append(target)

        def lanes_for(job: Job) -> int:
            if isinstance(job.owner, Expression):
                return self._lanes_of(job.owner)
            return self._rows if copies[job.owner].live else copies[job.owner].buffer.lanes

        def family(job: Job) -> Hashable:
            shape, size = squeezed(job.value.shape), lanes_for(job) * self._precision.itemsize
            # Alone, a small value stays in registers, and rows that end within a vector are merged.
            is_ragged = (
                len(shape) > 1 and lanes_for(job) == 1 and shape[-1] * size % (4 * LANES) != 0
            )
            is_alone = fits_registers(job.value.size * size) or is_ragged
            return None if is_alone else (shape, lanes_for(job))

        values = [target.value for target in copies]
        schedule = Schedule([*homes, *kept], values, self.buffers, family)
        results = scans.results_in([*homes, *kept, *values], self.buffers)
        for nest in schedule.nests:
            owners = [job.owner for job in nest.jobs if isinstance(job.owner, Expression)]
            node = nest.jobs[0].value
            if node in schedule.aliases and not nest.is_map:
                first = indices.viewed(node, (ZERO,) * node.ndim) or ()
                offset = flat(first, node.operands[0].shape)
                self.buffers[node] = self._function.moved(self.buffers[node.operands[0]], offset)
            elif node.operation == "constant" and not nest.is_map:
                self.buffers[node] = self._function.table(node.value.astype(self._dtype(node)))
            else:
                for x in owners if nest.is_map else results.get(node, owners):
                    if x not in homes and x not in nest.unwritten:
                        homes[x] = self._allocate(x, self._lanes_of(x))
                if nest.is_map:
                    self._map(nest.jobs, homes, copies, lanes_for(nest.jobs[0]))
                elif node.operation == "scan":
                    self._sweep(node, {x: homes[x] for x in results[node]})
                elif node.operation not in scans.RESULTS:
                    self._compute(node, homes[node])
                self.buffers |= {x: homes[x] for x in owners if x in homes}
            for x in nest.ending:
                self._function.release(self.buffers[x])

    def _lanes_of(self, node: Expression) -> int:
        for x in in_order([node], self._lanes):
            found = (self._lanes[operand] for operand in x.operands)
            self._lanes[x] = self._rows if x.operation == "scan" else max(found, default=1)
        return self._lanes[node]

    def _dtype(self, node: Expression) -> DType:
        return held_as(node.dtype, self._precision)

    def _allocate(self, node: Expression, lanes: int) -> Buffer:
        return self._function.allocate(node.size, self._dtype(node), lanes)

    def _apply(self, name: str, like: Expression, *values: ir.Value) -> ir.Value:
        """Apply a function that keeps the dtype of `like`."""
        name = {"maximum": "logical_or"}.get(name, name) if like.kind == "b" else name
        node = make(name, [like] * len(values), like.shape, like.dtype)
        return elements.apply(self._builder, node, values, self._precision)

    def _put(self, target: Target, index: Index, value: ir.Value) -> None:
        if target.live is not None:
            add = functools.partial(self._apply, "add", target.value)
            if self._rows > 1:
                value = elements.widened(self._builder, value, self._rows)
                value = self._builder.select(target.live, value, value.type(None))
            if self._rows > target.buffer.lanes:
                value = loops.fold(self._builder, value, add)
            value = add(self._function.load(target.buffer, index), value)
        self._function.store(target.buffer, index, value)

    def _keep(self, node: Expression, buffer: Buffer, index: Index, value: ir.Value) -> None:
        self._function.store(buffer, index, value)
        if value.type.count == max(buffer.lanes, loops.lanes_at([index])):  # As a load would.
            self._function.known[buffer, index, self, node] = value

    def _sweep(self, node: Expression, results: Mapping[Expression, Buffer]) -> None:
        leaves = zip(node.setting.leaves, node.operands, strict=True)
        given = {own: self.buffers[operand] for own, operand in leaves}
        sweeping.sweep(self._function, node.setting, given, results, self._rows, self._inner)

    def _compute(self, node: Expression, buffer: Buffer) -> None:
        if node.operation in REDUCTIONS:
            self._reduce(node, buffer)
        elif node.operation in ("scatter", "latest"):
            self._scatter(node, buffer)
        else:
            products.write(self._function, node, [self.buffers[x] for x in node.operands], buffer)

    def _axes(self, jobs: Sequence[Job], reduced: Sequence[int], rows: int) -> list[loops.Axis]:
        """Plan the loops of a nest."""
        shape = jobs[0].value.shape
        counters = [Counter(None) for _ in shape]
        pairs = zip(counters, shape, strict=True)
        position = tuple(ZERO if size == 1 else Index.of(counter) for counter, size in pairs)
        costs, reads, writes = list[int](), list[Index](), list[Index]()
        for job in jobs:
            own = indices.alike(position, shape, job.value.shape)
            reads += self._reads(job.value, own, costs)
            writes.append(flat(indices.broadcast(own, job.shape) if reduced else own, job.shape))
            if job.owner is job.value:
                self._at_hand[job.value] = None
        self._at_hand.clear()
        strides = [dict(index.terms) for index in (*reads, *writes)]
        axes = [
            loops.Axis(size, tuple(each.get(counters[at], 0) for each in strides), at in reduced)
            for at, size in enumerate(shape)
        ]
        native = 4 * LANES // self._precision.itemsize
        width = native if max(rows, self._lanes_of(jobs[0].value)) == 1 else 1
        loops.arrange(axes, sum(costs) + len(jobs), width, max(1, rows // native))
        return axes

    def _reads(self, node: Expression, position: Position, costs: list[int]) -> Iterator[Index]:
        """Yield the offset of each load that `_value` would make, and note each step's cost."""
        if node in self._at_hand:
            return
        if node in self.buffers or node.operation == "arange":
            costs.append(1)
            yield flat(position, node.shape)
        elif node.operation in VIEWS:
            moved = indices.viewed(node, position)
            if moved is None:
                yield flat(position, node.shape)
            else:
                yield from self._reads(node.operands[0], moved, costs)
        elif node.operation == "gather":
            before, own, after = _gathered(node, position)
            costs.append(cost_of(node))
            yield from self._reads(
                node.operands[0], (*before, *[ZERO] * (len(node.operands) - 1), *after), costs
            )
            for x in node.operands[1:]:
                yield from self._reads(x, indices.broadcast(own, x.shape), costs)
        elif node.operands:
            costs.append(cost_of(node))
            for x in node.operands:
                yield from self._reads(x, indices.broadcast(position, x.shape), costs)

    def _value(self, node: Expression, position: Position) -> ir.Value:
        function, name = self._function, node.operation
        if node.number is not None or name == "unset":
            return elements.number(node.number or 0, self._dtype(node))
        if node in self._at_hand:
            return self._at_hand[node]
        if node in self.buffers:
            return self._load(node, flat(position, node.shape))
        if name in ("size", "arange"):
            return function.integer(position[0] if position else Index(node.setting))
        if name in VIEWS:
            if (moved := indices.viewed(node, position)) is None:
                return self._load(node.operands[0], flat(position, node.shape))
            return self._value(node.operands[0], moved)
        if name == "gather":
            before, own, after = _gathered(node, position)
            picked = self._picked(node.operands[1:], own, node.operands[0].shape[node.setting :])
            return self._value(node.operands[0], (*before, *picked, *after))
        if name not in operations.ELEMENTWISE:
            raise UncompilableError(f"{name} cannot be compiled")
        values = [self._value(x, indices.broadcast(position, x.shape)) for x in node.operands]
        return elements.apply(self._builder, node, values, self._precision)

    def _load(self, node: Expression, index: Index) -> ir.Value:
        known, buffer = self._function.known, self.buffers[node]
        if (key := (buffer, index, self, node)) not in known:
            known[key] = self._function.load(buffer, index)
        return known[key]

    def _picked(self, nodes: Sequence[Expression], own: Position, shape: Sequence[int]) -> Position:
        """Return the indices that data give. One out of range is reported, and counts as 0."""
        function, builder, picked = self._function, self._builder, []
        for node, size in zip(nodes, shape, strict=False):
            given = self._value(node, indices.broadcast(own, node.shape))
            count, zero = given.type.count, given.type(None)
            limit = elements.widened(builder, function.integer(Index(size)), count)
            value = builder.add(
                given, builder.select(builder.icmp_signed("<", given, zero), limit, zero)
            )
            is_wrong = builder.icmp_unsigned(">=", value, limit)
            flags = builder.bitcast(is_wrong, ir.IntType(count))
            with builder.if_then(builder.icmp_unsigned("!=", flags, flags.type(0)), likely=False):
                lane = builder.cttz(flags, ir.IntType(1)(1))
                report = [builder.extract_element(given, lane), function.argument(size)]
                for at, word in enumerate(report):
                    place = builder.gep(
                        function.address(WRONG_INDEX), [INDEX(at)], source_etype=INDEX
                    )
                    builder.store(word, place)
            value = builder.select(is_wrong, zero, value)
            picked.append(
                Index.of(Counter(value if count > 1 else builder.extract_element(value, WORD(0))))
            )
        return tuple(picked)

    def _map(
        self,
        jobs: Sequence[Job],
        homes: Mapping[Expression, Buffer],
        copies: Sequence[Target],
        rows: int,
    ) -> None:
        """Do some jobs, element by element."""
        like = jobs[0].value
        for tile in (
            loops.tiles(self._function, self._axes(jobs, (), rows)) if like.size != 0 else ()
        ):
            for position in tile:
                for job in jobs:
                    own = indices.alike(position, like.shape, job.value.shape)
                    value, index = self._value(job.value, own), flat(own, job.shape) + job.first
                    if isinstance(job.owner, int):
                        self._put(copies[job.owner], index, value)
                    elif job.owner in homes:
                        self._keep(job.owner, homes[job.owner], index, value)
                    if job.owner is job.value:
                        self._at_hand[job.value] = value
                self._at_hand.clear()

    def _reduce(self, node: Expression, buffer: Buffer) -> None:
        (terms,), dtype, rows = node.operands, self._dtype(node), self._lanes_of(node)
        lowest = np.iinfo(dtype).min if node.kind == "i" else -math.inf if node.kind == "f" else 0
        neutral = elements.number({"sum": 0, "prod": 1}.get(node.operation, lowest), dtype)
        reduction = loops.Reduction(
            functools.partial(self._apply, REDUCTIONS[node.operation], node), neutral
        )
        axes = self._axes([Job(terms, node)], node.setting, rows)
        term = functools.partial(self._value, terms)
        for tile in loops.tiles(self._function, axes):
            totals = loops.reduce(self._function, axes, tile, term, reduction, rows)
            for position, total in zip(tile, totals, strict=True):
                self._keep(node, buffer, flat(position, node.shape), total)

    def _scatter(self, node: Expression, buffer: Buffer) -> None:
        function, is_sum = self._function, node.operation == "scatter"
        zeros = operations.zeros(node.shape, node.dtype)
        self._map([Job(zeros, 0)], {}, [Target(zeros, buffer)], buffer.lanes)
        source, places, first = node.operands[0], node.operands[is_sum:], node.setting or 0
        last = source.ndim - (node.ndim - first - len(places))
        axes = [loops.Axis(size, ()) for size in source.shape]
        if last < source.ndim and buffer.lanes == 1:  # Lanes must not meet in one place.
            axes[-1].lanes = 4 * LANES // buffer.dtype.itemsize
        for (position,) in loops.tiles(function, axes):
            picked = self._picked(places, position[first:last], node.shape[first:])
            index = flat((*position[:first], *picked, *position[last:]), node.shape)
            if is_sum:
                value = self._apply(
                    "add", node, function.load(buffer, index), self._value(source, position)
                )
            else:
                value = function.integer(position[0] + 1)
            function.store(buffer, index, value)

    def _inner(self, given: sweeping.Placed, targets: sweeping.Placed) -> None:
        block = Block(self._function, dict(given), self._precision, self._rows)
        block.write([Target(value, buffer) for value, buffer in targets])


def _gathered(node: Expression, position: Position) -> tuple[Position, Position, Position]:
    """Split a position in a gather's result around the axes that come from its indices."""
    last = node.ndim - (node.operands[0].ndim - node.setting - len(node.operands) + 1)
    return position[: node.setting], position[node.setting : last], position[last:]
