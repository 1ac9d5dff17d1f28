"""The table for the processor: a stage's loops as one function of vector instructions.

The function does one row. It is called through `formulas.apply`, with the address of a table, the
row's number, the time step and the address of one more row. The table has three integers for each
buffer: its address, and its strides from row to row and from step to step.
"""

import functools
import math
from typing import Any

import attrs
import numpy as np

from tapeloom_plugins.backends.numba.blocks.emitting import FLOAT, INDEX, WORD, Emitter
from tapeloom_plugins.backends.numba.blocks.formulas import new_function
from tapeloom_plugins.backends.numba.blocks.linking import machine_code
from tapeloom_plugins.backends.numba.blocks.vectors import Vector
from tapeloom_plugins.backends.numba.compiler.lines import Place, Store, UncompilableError
from tapeloom_plugins.backends.numba.compiler.scheduling import Loop
from tapeloom_plugins.formulas.array_calls import element_function
from tapeloom_plugins.formulas.expressions import Expression, in_order

_NUMBER_LANES = 4  # Roots and quotients are quicker in a narrow register.


@attrs.frozen
class _Reduction:
    combine: Any
    neutral: float


_REDUCTIONS = {"sum": _Reduction(np.add, 0.0), "max": _Reduction(np.maximum, -math.inf)}


@attrs.frozen
class Code:
    """A compiled stage.

    Attributes:
        address: That of its machine code.
        buffers: The buffers that its table must list, in order.
        operations: How many operations on floats it does for one row.
    """

    address: int
    buffers: tuple[str, ...]
    operations: int


@functools.lru_cache(256)
def compile_loops(loops: tuple[Loop, ...], shared: frozenset[str], passed: str) -> Code:
    """Compile loops. All rows use the same `shared` buffers, and `passed` is not in the table."""
    function, emitter = new_function()
    builder, (_, table, row, time, address, _) = emitter.builder, function.args
    buffers: list[str] = []
    pointers = {passed: emitter.pointer(address)}
    nodes = [in_order(store.value for store in loop.stores) for loop in loops]
    places = [store.target for loop in loops for store in loop.stores]
    places += [node.setting for each in nodes for node in each if node.operation == "leaf"]
    for name in dict.fromkeys(place.buffer for place in places if place.buffer != passed):
        start, row_stride, time_stride = (
            emitter.long(table, 3 * len(buffers) + n) for n in range(3)
        )
        pointers[name] = emitter.pointer(builder.load(start))
        if name not in shared:
            pointers[name] = emitter.offset(pointers[name], row, builder.load(row_stride))
            pointers[name] = emitter.offset(pointers[name], time, builder.load(time_stride))
        buffers.append(name)
    for loop in loops:
        _LoopWriter(emitter, pointers, loop).write()
    builder.ret(FLOAT(0))
    operations = sum(node.size for each in nodes for node in each)
    return Code(machine_code(str(function.module)), tuple(buffers), operations)


class _LoopWriter:
    """Writes one loop: its numbers first, then its vectors, and last the stores of numbers."""

    def __init__(self, emitter: Emitter, pointers: dict[str, Any], loop: Loop) -> None:
        self.wide, self.narrow = emitter, Emitter(emitter.builder, _NUMBER_LANES)
        self.builder, self.pointers, self.loop = emitter.builder, pointers, loop
        self.vectors = [store for store in loop.stores if store.target.width > 1]
        self.reductions = [s.value for s in loop.stores if s.value.operation in _REDUCTIONS]
        self.nodes = in_order(store.value for store in loop.stores)
        self.numbers: dict[Expression, Vector] = {}
        self.spread: dict[Expression, Vector] = {}

    def _pointer(self, place: Place) -> Any:
        return self.wide.offset(self.pointers[place.buffer], place.offset)

    def _first_lane(self, number: Vector) -> Any:
        return self.builder.extract_element(number.floats, WORD(0))

    def write(self) -> None:
        wide, narrow, width = self.wide, self.narrow, self.loop.width
        for node in (n for n in self.nodes if n.size == 1 and n not in self.reductions):
            if node.operation == "leaf":
                loaded = self.builder.load(self._pointer(node.setting))
                self.numbers[node] = Vector(narrow, narrow.spread(loaded))
            else:
                self.numbers[node] = _computed(narrow, node, self.numbers)
            scalar = self._first_lane(self.numbers[node]) if node.number is None else None
            self.spread[node] = Vector(wide, None).like(
                node.number if scalar is None else wide.spread(scalar)
            )
        totals = [wide.constant(_REDUCTIONS[node.operation].neutral) for node in self.reductions]
        whole = width - width % wide.lanes
        if width > 1 and whole:
            with wide.loop(INDEX(0), INDEX(whole), wide.lanes, totals) as index:
                self._body(index, None, totals)
        if width > 1 and width > whole:
            self._body(INDEX(whole), wide.first_lanes(INDEX(width - whole)), totals)
        results = {
            node: wide.fold(total, functools.partial(self._merged, node))
            for node, total in zip(self.reductions, totals, strict=True)
        }
        for store in self.loop.stores:
            if store.target.width == 1:
                pointer = self._pointer(store.target)
                known = store.value in results
                value = (
                    results[store.value] if known else self._first_lane(self.numbers[store.value])
                )
                if store.adds:
                    value = self.builder.fadd(value, self.builder.load(pointer))
                self.builder.store(value, pointer)

    def _merged(self, reduction: Expression, first: Any, second: Any) -> Any:
        combine = _REDUCTIONS[reduction.operation].combine
        return combine(Vector(self.wide, first), Vector(self.wide, second)).floats

    def _body(self, index: Any, mask: Any, totals: list[Any]) -> None:
        """Write the work on one vector of each line. Nothing is stored until all is computed."""
        wide, values = self.wide, dict(self.spread)
        for node in (node for node in self.nodes if node.size > 1):
            if node.operation == "leaf":
                pointer = wide.offset(self._pointer(node.setting), index)
                values[node] = Vector(wide, wide.load(pointer, mask))
            else:
                values[node] = _computed(wide, node, values)
        for at, node in enumerate(self.reductions):
            value: Any = values[node.operands[0]]
            if mask is not None:
                value = np.where(Vector(wide, mask), value, _REDUCTIONS[node.operation].neutral)
            totals[at] = self._merged(node, totals[at], value.floats)
        for store in self.vectors:
            self._store(store, values[store.value], index, mask)

    def _store(self, store: Store, value: Vector, index: Any, mask: Any) -> None:
        pointer = self.wide.offset(self._pointer(store.target), index)
        if store.adds:
            value = value + Vector(self.wide, self.wide.load(pointer, mask))
        self.wide.store(value.floats, pointer, mask)


def _computed(emitter: Emitter, node: Expression, values: dict[Expression, Vector]) -> Vector:
    if node.number is not None:
        return Vector(emitter, None).like(node.number)
    try:
        result = element_function(node, np, np.float32)(*(values[each] for each in node.operands))
        return Vector(emitter, None).like(result)
    except Exception as error:  # An activation's own code may raise anything.
        raise UncompilableError(str(error)) from error
