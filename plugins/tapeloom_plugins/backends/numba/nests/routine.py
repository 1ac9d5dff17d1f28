"""A formula's two passes as nests of loops."""

import functools
from collections.abc import Collection, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes, sizes
from tapeloom_plugins.backends.numba.blocks.programs import Work, in_turn
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.nests.independence import keeps_rows_apart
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
from tapeloom_plugins.formulas.routines import backward_of
from tapeloom_plugins.formulas.specialising import specialise

_CACHE = 32 * 1024  # Bytes of state beyond which a step waits for memory.
_FEW_OPERATIONS = 48  # A step of no more waits for its own results, so two vectors cost as one.


@attrs.frozen(eq=False)
class RowFormula:
    """The formula of one row.

    Attributes:
        by_row: The leaves that differ from row to row.
        draws: The random numbers, for all rows, that some of those leaves stand for.
    """

    formula: Formula
    by_row: frozenset[str]
    draws: Mapping[str, Expression]


@functools.lru_cache(256)
def one_row(formula: Formula, batch: sizes.Size | None) -> RowFormula | None:
    """Return the formula of one row, or None if rows meet. With no `batch`, all is one row."""
    found = [x for x in in_order(formula.outputs.values()) if x.operation == "random"]
    draws = {f"draw {at}": x for at, x in enumerate(sorted(found, key=lambda x: x.setting.order))}
    outputs = substitute(formula.outputs, {x: leaf(k, x.shape, x.dtype) for k, x in draws.items()})
    formula = attrs.evolve(formula, outputs=outputs)
    if batch is None:
        return RowFormula(formula, frozenset([*formula.leaves, *formula.wanted]), draws)
    by_row = {k: x for k, x in formula.leaves.items() if batch in sizes.free_axes(x.shape)}
    ends = [*by_row.values(), *outputs.values()]
    if any(x.shape[:1] != (batch,) for x in ends) or not keeps_rows_apart(
        [*outputs.values()], batch
    ):
        return None
    free = sizes.free_axes(size for x in (*ends, *formula.leaves.values()) for size in x.shape)
    outputs = specialise(outputs, {**{axis: axis for axis in free}, batch: 1})
    return RowFormula(attrs.evolve(formula, outputs=outputs), frozenset(by_row), draws)


@functools.lru_cache(256)
def _sizes_of(row: RowFormula, width: int) -> tuple[int, int, int, int]:
    """Return a row's operations, those as vectors along an axis, its steps and its states' size."""
    roots = list(lower(row.formula.outputs).values())
    loops = [node.setting for node in scans.results_in(roots)]
    state = sum(x.size for loop in loops for x in loop.states)
    return work_in(roots), work_in(roots, width), sum(loop.length for loop in loops), state


def lanes_for(row: RowFormula, rows: int, precision: DType, axes: Mapping[sizes.Size, int]) -> int:
    """Return how many rows to run side by side: whichever takes the fewest vector operations."""
    width = 4 * LANES // precision.itemsize
    whole, along, steps, state = (sizes.evaluate(n, axes) for n in _sizes_of(row, width))
    waiting = 1 + np.log2(max(1, state * 4 * LANES / _CACHE * 4)) / 2
    if rows == 1 or 1.5 * rows * along < -(-rows // width) * whole * waiting:
        return 1
    return 2 * width if rows > width and whole <= _FEW_OPERATIONS * steps else width


class CompiledPasses:
    """The machine code of a row's two passes. The forward one keeps what is costly to repeat."""

    def __init__(self, row: RowFormula, precision: DType, lanes: int) -> None:
        formula, by_row = row.formula, row.by_row
        self.row, self.precision, self.lanes = row, precision, lanes
        used = attrs.evolve(formula, wanted=tuple(k for k in formula.wanted if k in formula.leaves))
        gradients, forward = backward_of(used), set(in_order(formula.outputs.values()))
        moving = dependents(
            gradients.values(), lambda x: x.operation == "leaf" and x.setting in by_row
        )
        costly = {
            x
            for x in moving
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
            {**formula.outputs, **self.saved}, by_row, precision, lanes, packed=self.saved
        )
        self.backward = None
        if gradients:
            kept = {x: leaf(name, x.shape, x.dtype) for name, x in self.saved.items()}
            summed = [gradient_name(name) for name in used.wanted if name not in by_row]
            seeded = [*by_row, *map(gradient_name, formula.differentiated)]
            self.backward = RowFunction(
                substitute(gradients, kept),
                seeded,
                precision,
                lanes,
                summed=summed,
                packed=self.saved,
            )


compiled_passes = functools.lru_cache(256)(CompiledPasses)


@attrs.frozen
class NestRoutine:
    """Compiled passes for so many `rows`, at these sizes of the formula's free `axes`."""

    code: CompiledPasses
    rows: int
    axes: Mapping[sizes.Size, int]
    threads: int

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
        before, after = list[Work](), [functools.partial(arrays[k].fill, 0) for k in code.unused]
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
