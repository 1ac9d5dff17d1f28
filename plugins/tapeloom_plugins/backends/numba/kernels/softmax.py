"""The kernel for Softmax along the last axis."""

from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, write
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, in_turn, kernel
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels.base import Kernel, rows_of
from tapeloom_plugins.layers.normalization import softmax

_ROWS_AT_ONCE = 16  # Each formula waits for the one before, but rows can overlap.


def _largest(x: Row, y: Row) -> Any:
    return x[0]


def _exponential(x: Row, y: Row, result: Row, largest: Row) -> Any:
    y[0] = value = np.exp(x[0] - largest.scalars(1)[0])
    return value


def _normalised(x: Row, y: Row, result: Row, total: Row) -> None:
    y[0] /= total.scalars(1)[0]


def _weighted(error: Row, y: Row) -> Any:
    return error[0] * y[0]


def _gradient(error: Row, y: Row, gradient: Row, total: Row) -> None:
    gradient[0] = y[0] * (error[0] - total.scalars(1)[0])


class _Job(NamedTuple):
    rows: int
    width: int
    formulas: tuple[int, int, int]
    arrays: tuple[int, int, int]
    totals: int


@kernel
def _each_row(job: _Job) -> None:
    """Run up to three formulas on each row. Each is given what the one before returned."""
    a, b, c = job.arrays
    for first in range(0, job.rows, _ROWS_AT_ONCE):
        for code in job.formulas:
            for row in range(first, min(job.rows, first + _ROWS_AT_ONCE) if code else first):
                at, total = row * job.width, job.totals + row
                write(total, apply(code, job.width, a + at, b + at, c + at, total, 0))


@attrs.frozen(eq=False)
class Softmax(Kernel[softmax.Softmax]):
    """Softmax, a few rows at a time so that they stay in cache."""

    backward_reads = ("outputs",)

    def accepts(self, site: tl.Site) -> bool:
        return self.original.axis in (-1, site.inputs[0].ndim - 1)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"totals": tl.Scratch(site.inputs[0].shape[:-1])}

    def prepare(self, call: tl.Call) -> Passes:
        (count, width), y = rows_of(call.output).shape, call.output

        def run(formulas: tuple[int, int, int], *arrays: tl.Array) -> Program:
            jobs = []
            for part in split(count, 2 * ELEMENT_COST * y.size, self.threads):
                starts: Any = tuple(address(array) + part.start * width for array in arrays)
                totals = address(call.scratch["totals"]) + part.start
                job = _Job(part.stop - part.start, width, formulas, starts, totals)
                jobs.append(_each_row(job))
            return at_once(jobs)

        formulas = compiled(_largest, reduce="max"), compiled(_exponential), compiled(_normalised)
        forward = run(formulas, call.input, y, y)
        if call.input_gradient is None:
            return forward, in_turn([])
        slopes = compiled(_weighted), compiled(_gradient), 0
        return forward, run(slopes, call.output_gradient, y, call.input_gradient)
