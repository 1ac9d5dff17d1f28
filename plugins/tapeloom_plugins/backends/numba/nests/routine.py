"""A formula's two passes as nests of loops."""

import functools
import math
from collections.abc import Collection, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes, sizes
from tapeloom_plugins.backends.numba.blocks.programs import Work, in_turn
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.nests.independence import keeps_rows_apart, terms_of
from tapeloom_plugins.backends.numba.nests.lowering import lower
from tapeloom_plugins.backends.numba.nests.rows import RowFunction, work_in
from tapeloom_plugins.formulas import array_calls, scans
from tapeloom_plugins.formulas.expressions import (
    DType,
    Expression,
    dependents,
    held_as,
    in_order,
    leaf,
    substitute,
)
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.reusing import BATCH, TIME, needs_chunks
from tapeloom_plugins.formulas.routines import backward_of
from tapeloom_plugins.formulas.specialising import assumed_equal, specialise

_FIRST_CACHE = 16 * 1024  # Bytes of one step's state, beyond which it waits for memory.
_LAST_CACHE = 8 * 2**20
_FETCHING = 16  # Operations that take as long as writing a vector to memory and reading it back.
_FEW_OPERATIONS = 100  # A step of no more waits for its own results, so two vectors cost as one.


@attrs.frozen(eq=False)
class RowFormula:
    """The formula of one row.

    Attributes:
        by_row: The leaves that differ from row to row.
        summed: The outputs, such as a loss, to which each row adds its share.
        draws: The random numbers, for all rows, that some of those leaves stand for.
    """

    formula: Formula
    by_row: frozenset[str]
    summed: frozenset[str]
    draws: Mapping[str, Expression]


@functools.lru_cache(256)
def one_row(formula: Formula, batch: sizes.Size | None) -> RowFormula | None:
    """Return the formula of one row, or None if rows meet. With no `batch`, all is one row."""
    found = [x for x in in_order(formula.outputs.values()) if x.operation == "random"]
    draws = {f"draw {at}": x for at, x in enumerate(sorted(found, key=lambda x: x.setting.order))}
    outputs = substitute(formula.outputs, {x: leaf(k, x.shape, x.dtype) for k, x in draws.items()})
    formula = attrs.evolve(formula, outputs=outputs)
    if batch is None:
        return RowFormula(
            formula, frozenset([*formula.leaves, *formula.wanted]), frozenset(), draws
        )
    by_row = {k: x for k, x in formula.leaves.items() if batch in sizes.free_axes(x.shape)}
    summed = {k: terms_of(x, batch) for k, x in outputs.items() if batch not in x.shape[:1]}
    ends = [*by_row.values(), *outputs.values()]
    apart = [term for k, x in outputs.items() for term in summed.get(k, [x]) or ()]
    if any(x.shape[0] != batch for x in by_row.values()) or None in summed.values():
        return None
    if not keeps_rows_apart(apart, batch):
        return None
    free = sizes.free_axes(size for x in (*ends, *formula.leaves.values()) for size in x.shape)
    outputs = specialise(outputs, {**{axis: axis for axis in free}, batch: 1})
    return RowFormula(
        attrs.evolve(formula, outputs=outputs), frozenset(by_row), frozenset(summed), draws
    )


@functools.lru_cache(256)
def _sizes_of(row: RowFormula, precision: DType) -> tuple[int, int, int, int]:
    """Count a row's operations, those as vectors along an axis, its steps, and their states."""
    roots, width = list(lower(row.formula.outputs).values()), 4 * LANES // precision.itemsize
    loops = [node.setting for node in scans.results_in(roots)]
    states = sum(loop.length * x.size for loop in loops for x in loop.states)
    return work_in(roots), work_in(roots, width), sum(loop.length for loop in loops), states


class CompiledPasses:
    """The machine code of a row's two passes.

    The forward one keeps what is costly, unless the backward one `repeats` it for its rows.
    """

    def __init__(self, row: RowFormula, precision: DType, lanes: int, *, repeats: bool) -> None:
        formula, by_row = row.formula, row.by_row
        self.row, self.precision, self.lanes = row, precision, lanes
        used = attrs.evolve(formula, wanted=tuple(k for k in formula.wanted if k in formula.leaves))
        gradients, forward = backward_of(used), set(in_order(formula.outputs.values()))
        moving = dependents(
            gradients.values(), lambda x: x.operation == "leaf" and x.setting in by_row
        )
        costly = {
            x
            for x in (() if repeats else moving)
            if (x.operands[0] if x.operation in scans.RESULTS else x) in forward
            and x.operation in (*scans.RESULTS, "matmul", "sum", "max")
        }
        read = [
            *gradients.values(),
            *(x for y in in_order(gradients.values(), costly) for x in y.operands),
        ]
        self.saved = {
            f"saved {at}": x for at, x in enumerate(dict.fromkeys(x for x in read if x in costly))
        }
        self.unused = [gradient_name(name) for name in formula.wanted if name not in used.wanted]
        self.forward = RowFunction(
            {**formula.outputs, **self.saved},
            by_row,
            precision,
            lanes,
            summed=row.summed,
            packed=self.saved,
        )
        self.backward = None
        if gradients:
            kept = {x: leaf(name, x.shape, x.dtype) for name, x in self.saved.items()}
            summed = [gradient_name(name) for name in used.wanted if name not in by_row]
            seeded = [*by_row, *(gradient_name(k) for k in formula.outputs if k not in row.summed)]
            self.backward = RowFunction(
                substitute(gradients, kept),
                seeded,
                precision,
                lanes,
                summed=summed,
                packed=self.saved,
            )


compiled_passes = functools.lru_cache(256)(CompiledPasses)


@functools.lru_cache(16)
def _at(formula: Formula, time: int, *, in_chunks: bool = False) -> Formula:
    try:
        outputs = specialise(formula.outputs, {BATCH: BATCH, TIME: time})
    except (ValueError, IndexError) as error:
        raise UncompilableError(f"it fails at this length: {error}") from error
    return attrs.evolve(formula, outputs=scans.in_chunks(outputs) if in_chunks else outputs)


@functools.lru_cache(256)
def _assumptions(formula: Formula) -> set[tuple[int, int]]:
    return assumed_equal(list(formula.outputs.values()))


@attrs.frozen
class NestRoutine:
    """Compiled passes for so many `rows`, at these sizes of the formula's free `axes`."""

    code: CompiledPasses
    rows: int
    axes: Mapping[sizes.Size, int]
    threads: int

    @classmethod
    def of(
        cls,
        formula: Formula,
        precision: DType,
        axes: Mapping[sizes.Size, int],
        threads: int,
        *,
        by_rows: bool,
    ) -> "NestRoutine":
        """Compile a formula, either for each row of `BATCH` or as a whole."""
        if any(sizes.evaluate(a - b, axes) for a, b in _assumptions(formula)):
            formula = _at(formula, axes.get(TIME, 1))
        if any(sizes.evaluate(a - b, axes) for a, b in _assumptions(formula)):
            raise UncompilableError("its shapes do not agree at this size of batch")
        if needs_chunks(formula, axes):
            formula = _at(formula, axes.get(TIME, 1), in_chunks=True)
        rows = axes.get(BATCH, 1) if by_rows else 1
        if (row := one_row(formula, BATCH if rows > 1 else None)) is None:
            raise UncompilableError("its rows meet")
        whole, along, steps, states = (sizes.evaluate(n, axes) for n in _sizes_of(row, precision))
        width = 4 * LANES // precision.itemsize
        waiting = 1 + math.log2(max(1, states / max(steps, 1) * 4 * LANES / _FIRST_CACHE)) / 2
        lanes = 2 * width if rows > width and whole <= _FEW_OPERATIONS * steps else width
        if rows == 1 or 1.5 * rows * along < -(-rows // width) * whole * waiting:
            lanes = 1
        # Once the states of all rows outgrow the cache, a cheap step is faster done again.
        is_large = rows > lanes and rows * states * precision.itemsize > _LAST_CACHE
        repeats = is_large and whole < _FETCHING * states
        return cls(compiled_passes(row, precision, lanes, repeats=repeats), rows, axes, threads)

    def _request(self, x: Expression, rows: int = 1) -> tl.Scratch:
        shape = [sizes.evaluate(size, self.axes) for size in x.shape]
        return tl.Scratch((rows, *shape), dtype=held_as(x.dtype, self.code.precision))

    def scratch(self) -> dict[str, tl.Scratch]:
        code, padded = self.code, -(-self.rows // self.code.lanes) * self.code.lanes
        requests = {name: self._request(x, padded) for name, x in code.saved.items()}
        requests |= {name: self._request(x) for name, x in code.row.draws.items()}
        for phase, function in (("forward", code.forward), ("backward", code.backward)):
            if function:
                shape = function.work_shape(self.rows, self.threads, self.axes)
                requests[f"{phase} work"] = tl.Scratch(shape, phase, "uint8")  # type: ignore[arg-type]
        return requests

    def prepare(self, call: tl.Call, arrays: Mapping[str, tl.Array]) -> Passes:
        code, arrays = self.code, {**call.scratch, **arrays}
        before, after = (
            list[Work](),
            list[Work](functools.partial(arrays[k].fill, 0) for k in code.unused),
        )
        for name, x in code.row.draws.items():
            drawn = attrs.evolve(x, shape=arrays[name].shape[1:])
            before += array_calls.calls(drawn, np, [], arrays[name][0], call)
        for name in _scattered(arrays, code.row.formula):
            given, arrays[name] = arrays[name], np.empty(arrays[name].shape, arrays[name].dtype)
            if name in code.row.formula.leaves:
                before.append(array_calls.copying(given, arrays[name]))
            else:
                after.append(array_calls.copying(arrays[name], given))
        forward, *backward = (
            function.bind(arrays, self.rows, self.threads, self.axes, arrays[f"{phase} work"])
            for phase, function in (("forward", code.forward), ("backward", code.backward))
            if function
        )
        return in_turn([*before, forward]), in_turn([*backward, *after])


def _scattered(arrays: Mapping[str, tl.Array], formula: Formula) -> Collection[str]:
    """Return the arrays that are not contiguous: parameters that are used transposed."""
    names = [*formula.leaves, *map(gradient_name, formula.wanted)]
    return [name for name in names if not arrays[name].flags.c_contiguous]
