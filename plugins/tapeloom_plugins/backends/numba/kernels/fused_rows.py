"""The routine of a forward-only layer or loss: fused loops and products over its rows."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.products import product
from tapeloom_plugins.backends.numba.blocks.programs import Work, at_once, in_turn, kernel
from tapeloom_plugins.backends.numba.blocks.rows import zero
from tapeloom_plugins.backends.numba.blocks.threads import split as share
from tapeloom_plugins.backends.numba.compiler.binding import SharedArrays, padded, split, table_for
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.compiler.machine_code import Code
from tapeloom_plugins.backends.numba.compiler.planning import (
    RECORD,
    SUMS,
    Pass,
    RowInput,
    Rows,
    plan,
)
from tapeloom_plugins.backends.numba.compiler.scheduling import SPARE, WORK
from tapeloom_plugins.formulas.expressions import Expression, dependents, in_order, make
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.hoisting import Prelude
from tapeloom_plugins.formulas.operations import ELEMENTWISE

_NARROWEST_ROW = 16  # Narrower rows are joined, where every element is treated alike.
_WIDEST_JOINED_ROW = 256
_OPERATION_COST = 3  # In multiply-adds of a matrix product.


class _Job(NamedTuple):
    code: int
    table: int
    first: int
    end: int


@kernel
def _each_row(job: _Job) -> None:
    for row in range(job.first, job.end):
        apply(job.code, 0, job.table, row, 0, 0, 0)


class FusedRoutine:
    """A formula whose leading axes, of shape `rows`, count rows that are independent.

    The leaves `shared` are the same for all rows, whatever their shapes.
    """

    def __init__(
        self, formula: Formula, rows: tl.Shape, shared: Collection[str], threads: int
    ) -> None:
        self._threads, self._wanted = threads, formula.wanted
        count, axes = math.prod(rows), tuple(range(len(rows)))
        if any(n.shape[: len(rows)] != rows or n.kind != "f" for n in formula.outputs.values()):
            raise UncompilableError("its outputs are not all rows of floats")

        def has_rows(node: Expression) -> bool:
            given = node.operation == "leaf" and node.setting not in shared
            return (given or node.operation == "random") and node.shape[: len(rows)] == rows

        varying = [name for name, n in formula.leaves.items() if has_rows(n) and n.kind == "f"]
        self._halves = split(formula, varying)
        body, invariants = self._halves.body, self._halves.prelude.outputs
        by_row = dependents(invariants.values(), has_rows)
        varying += [
            k for k, n in invariants.items() if n in by_row and n.shape[: len(rows)] == rows
        ]
        widths = {name: body.leaves[name].size // count for name in varying if name in body.leaves}
        if (joined := _with_joined_rows(body, widths.keys())) is not None:
            body, (count, width), axes = joined, next(iter(joined.outputs.values())).shape, (0,)
            widths = dict.fromkeys(widths, width)
        self._rows = Rows(count, tuple(RowInput(name, axes, size) for name, size in widths.items()))
        self._by_row = {*widths, *body.outputs}
        self._prelude = Prelude(self._halves.prelude, np.float32, "prelude")
        self._plan = plan(body, self._rows)
        steps = [step for step in self._plan.forward.steps if isinstance(step, Code)]
        self._parts = share(
            count, count * _OPERATION_COST * sum(s.operations for s in steps), threads
        )

    @classmethod
    def of(
        cls, formula: Formula, shared: Collection[str], threads: int, least: int = 1
    ) -> "FusedRoutine":
        """Return the routine with the most leading axes as rows, and at `least` so many."""
        shape = next(iter(formula.outputs.values())).shape
        inputs = [node.ndim for name, node in formula.leaves.items() if name not in shared]
        # An output with fewer axes than its input is a number for each row.
        most = max(len(shape) if len(shape) < max(inputs, default=0) else len(shape) - 1, 1)
        reasons = []
        for axes in range(most, min(least, most) - 1, -1):
            try:
                return cls(formula, shape[:axes], shared, threads)
            except UncompilableError as reason:
                reasons.append(reason)
        raise reasons[0]

    def scratch(self) -> dict[str, tl.Scratch]:
        plan, count, parts = self._plan, self._rows.count, len(self._parts)
        return self._prelude.scratch() | {
            RECORD: tl.Scratch((count, plan.record_size), "saved", np.float32),
            SUMS: tl.Scratch((parts, padded(plan.sums_size)), "backward", np.float32),
            f"forward {WORK}": tl.Scratch((count, plan.forward.work_size), "forward", np.float32),
            f"backward {WORK}": tl.Scratch(
                (count, plan.backward.work_size), "backward", np.float32
            ),
            f"forward {SPARE}": tl.Scratch(
                (parts, padded(plan.forward.spare_size)), "forward", np.float32
            ),
            f"backward {SPARE}": tl.Scratch(
                (parts, padded(plan.backward.spare_size)), "backward", np.float32
            ),
        }

    def prepare(self, call: tl.Call, arrays: Mapping[str, tl.Array]) -> Passes:
        shared = SharedArrays(self._halves, self._prelude, call, arrays, self._threads)
        by_row = self._by_row | set(map(gradient_name, self._by_row))
        buffers = {
            name: array.reshape((self._rows.count, -1) if name in by_row else -1)
            for name, array in shared.arrays.items()
            if array.flags.c_contiguous
        }
        buffers[RECORD] = call.scratch[RECORD]
        forward = in_turn(
            [*shared.setup, *self._steps(self._plan.forward, "forward", call, buffers)]
        )
        if not self._wanted:
            return forward, in_turn([])
        sums = call.scratch[SUMS]
        names = [
            n for n in dict.fromkeys((*self._wanted, *self._halves.body.wanted)) if n not in by_row
        ]
        return forward, in_turn(
            [
                *([zero(sums)] if sums.size else []),
                *self._steps(self._plan.backward, "backward", call, buffers),
                *shared.gradients(self._plan, names, buffers[RECORD], sums),
            ]
        )

    def _steps(
        self, steps: Pass, name: str, call: tl.Call, buffers: dict[str, tl.Array]
    ) -> list[Work]:
        buffers = buffers | {WORK: call.scratch[f"{name} {WORK}"]}
        work: list[Work] = []
        for step in steps.steps:
            if isinstance(step, Code):
                jobs = []
                for part, rows in enumerate(self._parts):
                    own = {SPARE: call.scratch[f"{name} {SPARE}"][part]}
                    own |= {SUMS: call.scratch[SUMS][part]} if SUMS in step.buffers else {}
                    table = table_for(step, buffers | own)
                    job = _Job(step.address, address(table), rows.start, rows.stop)
                    jobs.append(_each_row(job, table, *buffers.values()))
                work.append(at_once(jobs))
            else:
                source, target = (buffers[p.buffer][:, p.span] for p in (step.source, step.target))
                matrix = step.matrix.within(buffers[step.matrix.buffer])
                work.append(
                    product(target, source, matrix, target if step.adds else None, self._threads)
                )
        return work


def _with_joined_rows(formula: Formula, by_row: Collection[str]) -> Formula | None:
    """Return an element-wise formula on wider rows, if its own are too narrow to fill a vector."""
    nodes, whole = in_order(formula.outputs.values()), next(iter(formula.outputs.values()))
    if whole.ndim > 1 and whole.shape[-1] >= _NARROWEST_ROW:
        return None
    for node in nodes:
        full = node.setting in by_row if node.operation == "leaf" else node.size > 1
        plain = node.operation in ELEMENTWISE or node.operation in ("leaf", "constant", "broadcast")
        if not plain or (node.shape != whole.shape if full else node.size > 1):
            return None
    widths = [width for width in range(1, _WIDEST_JOINED_ROW + 1) if whole.size % width == 0]
    width = max(widths, key=lambda width: (width % _NARROWEST_ROW == 0, width))
    if width < min(whole.size, _NARROWEST_ROW // 4):
        raise UncompilableError("its rows are too narrow")
    new: dict[Expression, Expression] = {}
    for node in nodes:
        shape = (whole.size // width, width) if node.shape == whole.shape else ()
        new[node] = make(
            node.operation, map(new.__getitem__, node.operands), shape, node.dtype, node.setting
        )
    return attrs.evolve(
        formula, outputs={name: new[node] for name, node in formula.outputs.items()}
    )
