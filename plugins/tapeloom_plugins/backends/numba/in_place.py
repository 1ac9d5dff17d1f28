"""Machine code that changes arrays in place: all of their elements, or some of their rows.

What is element-wise runs in one pass that loads and stores each array once. Whatever that pass
needs of another kind, such as a bias correction or a norm, is computed before it.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from llvmlite import ir

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.atomics import call, publish
from tapeloom_plugins.backends.numba.blocks.emitting import WORD
from tapeloom_plugins.backends.numba.blocks.linking import TO_REGISTERS, machine_code
from tapeloom_plugins.backends.numba.blocks.memory import address, read_long
from tapeloom_plugins.backends.numba.blocks.programs import Program, calling, kernel
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.nests import elements, loops
from tapeloom_plugins.backends.numba.nests.blocks import WRONG_INDEX, Block, Target
from tapeloom_plugins.backends.numba.nests.indices import ZERO
from tapeloom_plugins.backends.numba.nests.lowering import lower
from tapeloom_plugins.backends.numba.nests.memory import Buffer, Function
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import (
    DType,
    Expression,
    held_as,
    in_order,
)
from tapeloom_plugins.formulas.recording import Outputs
from tapeloom_plugins.formulas.reusing import BATCH

SIZE = cast(int, BATCH)
"""The free size that stands for the number of elements."""


class _Job(NamedTuple):
    code: int
    words: int  # Rows of int64: the code's arguments, those for row 0, and their steps for a row.
    word_count: int
    ids: int
    id_count: int


@kernel
def _each_id(job: _Job) -> None:
    count = job.word_count
    for at in range(job.id_count):
        row = read_long(job.ids, at)
        for word in range(count):
            step = read_long(job.words, 2 * count + word)
            publish(job.words, word, read_long(job.words, count + word) + row * step)
        call(job.code, job.words)


class Code:
    """Machine code that puts `outputs` in the arrays of the same names, which it may read too.

    Attributes:
        is_elementwise: Whether it can be run on any part of the arrays.
    """

    def __init__(self, outputs: tuple[tuple[str, Expression], ...], precision: DType) -> None:
        self._precision, self._function = precision, Function()
        self._write(lower(dict(outputs)))
        self._slots, self._work_size = list(self._function.slots), self._function.work_size
        if WRONG_INDEX in self._slots:
            raise UncompilableError("an index could be out of range")
        self._address = machine_code(str(self._function.function.module), TO_REGISTERS)
        del self._function

    def _buffer(self, name: str, x: Expression) -> Buffer:
        return Buffer(self._function.address(("array", name)), held_as(x.dtype, self._precision))

    def _write(self, outputs: Outputs) -> None:
        function, precision, nodes = self._function, self._precision, in_order(outputs.values())
        shape = outputs["parameter"].shape if "parameter" in outputs else None
        in_pass = {name: x for name, x in outputs.items() if x.shape == shape}
        others = {name: x for name, x in outputs.items() if name not in in_pass}
        ends = {x for x in nodes if x.operation not in operations.ELEMENTWISE or x.shape != shape}
        body = in_order(in_pass.values(), ends)
        read = [*in_pass.values(), *(operand for x in body for operand in x.operands)]
        sources = {x: _source(x, shape) for x in read if x in ends}
        given = {x: self._buffer(x.setting, x) for x in nodes if x.operation == "leaf"}
        self.is_elementwise = not others and not any(
            x.shape != () and x not in given for x in in_order(sources.values())
        )

        def copied(x: Expression) -> Target:
            return Target(x, function.allocate(x.size, held_as(x.dtype, precision), 1))

        wanted = [*(x for x in sources.values() if x not in given), *others.values()]
        before = [copied(x) for x in dict.fromkeys(wanted)]
        Block(function, given, precision, 1).write(before)
        ready = given | {target.value: target.buffer for target in before}
        fixed = {x: function.load(ready[s], ZERO) for x, s in sources.items() if s.shape != shape}
        arrays = {x: ready[s] for x, s in sources.items() if x not in fixed}
        # Branches of the traced code are seldom taken, so a second pass leaves them all out.
        choices = [x for x in body if x.operation == "where" and x.operands[0] in fixed]
        if choices:
            flags = functools.reduce(function.builder.or_, (fixed[x.operands[0]] for x in choices))
            usual = {x: x.operands[2] for x in choices}
            with function.builder.if_else(function.builder.extract_element(flags, WORD(0))) as ways:
                for way, chosen in zip(ways, ({}, usual), strict=True):
                    with way:
                        self._write_pass(in_pass, body, fixed, arrays, chosen)
        elif in_pass:
            self._write_pass(in_pass, body, fixed, arrays, {})
        for name, x in others.items():
            Block(function, ready, precision, 1).write([Target(x, self._buffer(name, x))])
        function.builder.ret_void()

    def _write_pass(
        self,
        outputs: Outputs,
        body: Sequence[Expression],
        fixed: Mapping[Expression, ir.Value],
        arrays: Mapping[Expression, Buffer],
        chosen: Mapping[Expression, Expression],
    ) -> None:
        function, precision = self._function, self._precision
        axis = loops.Axis(SIZE, (), lanes=4 * LANES // precision.itemsize)
        for (index,) in loops.rounds(function, axis, []):
            values = {x: function.load(buffer, index) for x, buffer in arrays.items()} | dict(fixed)
            for x in body:
                operands = [values[operand] for operand in x.operands]
                if x in chosen:
                    values[x] = values[chosen[x]]
                else:
                    values[x] = elements.apply(function.builder, x, operands, precision)
            for name, x in outputs.items():
                function.store(self._buffer(name, x), index, values[x])

    def reads(self, name: str) -> bool:
        """Whether it needs an array."""
        return ("array", name) in self._slots

    def _words(self, arrays: Mapping[str, tl.Array], size: int) -> tuple[list[int], object]:
        work = np.empty(sizes.evaluate(self._work_size, {BATCH: size}), np.uint8)

        def word(slot: Hashable) -> int:
            if isinstance(slot, sizes.Size):
                return int(sizes.evaluate(slot, {BATCH: size}))
            array = arrays[slot[1]] if isinstance(slot, tuple) else work
            return int(array.__array_interface__["data"][0])

        return list(map(word, self._slots)), (arrays, work)

    def bind(self, arrays: Mapping[str, tl.Array], size: int) -> Program:
        """Return the call on contiguous arrays, where the parameter has `size` elements."""
        words, kept = self._words(arrays, size)
        return calling(self._address, np.array(words, np.int64), kept)

    def bind_rows(
        self,
        tables: Mapping[str, tl.Array],
        fixed: Mapping[str, tl.Array],
        ids: tl.Array,
        width: int,
    ) -> Program:
        """Return the calls on each row of `tables` that `ids` name, as often as they name it."""
        words, kept = self._words({**fixed, **tables}, width)
        by_slot: dict[Hashable, int] = {("array", k): width * a.itemsize for k, a in tables.items()}
        steps = [by_slot.get(slot, 0) for slot in self._slots]
        table = np.array([words, words, steps], np.int64)
        job = _Job(self._address, address(table), len(words), address(ids), ids.size)
        return _each_id(job, table, ids, kept)


code_for = functools.lru_cache(256)(Code)


def _source(x: Expression, shape: tl.Shape | None) -> Expression:
    """Return what the pass loads in place of `x`: one number, or an array of the whole shape."""
    while x.operation in ("broadcast", "reshape") and x.operands[0].size == 1:
        x = x.operands[0]
    return x if x.size == 1 or shape is None else operations.broadcast(x, shape)
