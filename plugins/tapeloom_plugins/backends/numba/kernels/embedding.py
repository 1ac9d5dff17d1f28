"""Looking up rows of a table by token id, and adding gradients back into them."""

from typing import NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks import rows
from tapeloom_plugins.backends.numba.blocks.formulas import apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, copy_run, read_long, stride
from tapeloom_plugins.backends.numba.blocks.programs import Check, Program, at_once, in_turn, kernel
from tapeloom_plugins.backends.numba.kernels.base import Kernel, rows_of
from tapeloom_plugins.layers.basic import embedding


class _Job(NamedTuple):
    formula: int
    rows: int
    width: int
    ids: int
    sources: int
    source_row: int
    table: int
    table_row: int


@kernel
def _scatter(job: _Job) -> None:
    for row in range(job.rows):
        target = job.table + read_long(job.ids, row) * job.table_row
        apply(job.formula, job.width, job.sources + row * job.source_row, target, 0, 0, 0)


@kernel
def _look_up(job: _Job) -> None:
    for row in range(job.rows):
        source = job.table + read_long(job.ids, row) * job.table_row
        copy_run(source, job.sources + row * job.source_row, job.width)


class RowSums(Program):
    """The program that clears a table's `gradient`, and then has `add` fill the rows of `ids`."""

    def __init__(self, gradient: tl.Array, ids: tl.Array, clear: Program, add: Program) -> None:
        super().__init__([*clear.stages, *add.stages])
        self.gradient, self.ids, self.add = gradient, ids, add


def sums_by_id(table: tl.Array, ids: tl.Array, sources: tl.Array, threads: int) -> list[Program]:
    """Set each row of `table` to the sum, in order, of the rows of `sources` that have its id."""
    jobs = (
        _Job(
            formula=compiled(rows.add_to),
            rows=len(sources),
            width=part.stop - part.start,
            ids=address(ids),
            sources=address(sources[:, part]),
            source_row=stride(sources, 0),
            table=address(table[:, part]),
            table_row=stride(table, 0),
        )
        for part in rows.spans(table.shape[1], threads, len(sources) * rows.ELEMENT_COST / 4)
    )
    return [rows.zero(table), at_once(map(_scatter, jobs))]


@attrs.frozen(eq=False)
class Embedding(Kernel[embedding.Embedding]):
    """The embedding kernel."""

    def accepts(self, site: tl.Site) -> bool:
        return bool(site.inputs[0].dtype == np.int64)

    def prepare(self, call: tl.Call) -> Passes:
        ids, table, found = call.input, call.parameters["weight"], rows_of(call.output)
        sizes = address(found), stride(found, 0), address(table), stride(table, 0)
        look_up = _look_up(_Job(0, len(found), table.shape[1], address(ids), *sizes))
        forward = in_turn([Check(self.original.check_ids, ids), look_up])
        if not call.site.wanted:
            return forward, forward
        gradient, errors = call.parameter_gradients["weight"], rows_of(call.output_gradient)
        return forward, RowSums(gradient, ids, *sums_by_id(gradient, ids, errors, self.threads))


@attrs.frozen(eq=False)
class CheckedIds(Kernel[embedding.Embedding]):
    """A range check on token ids, which stands in for an embedding that is fused into a cell."""

    def prepare(self, call: tl.Call) -> Passes:
        check = Check(self.original.check_ids, call.input)
        return check, check
