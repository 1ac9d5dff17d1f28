"""The kernel that fills its outputs with elements of its inputs, from a table of runs."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import (
    address,
    clear,
    copy_run,
    read,
    read_long,
    write,
)
from tapeloom_plugins.backends.numba.blocks.programs import Program, in_turn, kernel
from tapeloom_plugins.backends.numba.blocks.rows import add_to, zero
from tapeloom_plugins.backends.numba.kernels.base import Kernel

ZEROS = -1
"""In place of an input's position, marks a run of zeros."""


@attrs.frozen(eq=False)
class Runs:
    """Where one output's elements come from, as runs that follow each other in the output.

    Attributes:
        step: The distance between a run's elements in its input.
        inputs: Each run's input, by position.
        starts: Where each run starts in its input.
        lengths: The elements in each run.
    """

    step: int
    inputs: tl.Array
    starts: tl.Array
    lengths: tl.Array


class _Job(NamedTuple):
    runs: int  # Rows of int64: source, target and length. A source of 0 gives zeros.
    run_count: int
    source_step: int
    target_step: int
    adding: int  # 0 to copy, or else the formula that adds one row to another.


@kernel
def _copy(job: _Job) -> None:
    is_plain = job.source_step == 1 and job.target_step == 1
    for run in range(job.runs, job.runs + 6 * job.run_count, 6):
        source, target, length = read_long(run, 0), read_long(run, 1), read_long(run, 2)
        if not source:
            clear(target, length)
        elif is_plain and job.adding:
            apply(job.adding, length, source, target, 0, 0, 0)
        elif is_plain:
            copy_run(source, target, length)
        else:
            for _ in range(length):
                write(target, read(source) + read(target) if job.adding else read(source))
                source, target = source + job.source_step, target + job.target_step


def _table(runs: Runs, inputs: Sequence[tl.Array | None], output: tl.Array) -> tl.Array:
    """Return each run's address in its input or 0 for none, that in the output, and its length."""
    bases = np.array([*map(address, inputs), 0])[runs.inputs]
    targets = address(output) + np.cumsum(runs.lengths) - runs.lengths
    return np.stack([np.where(bases, bases + runs.starts, 0), targets, runs.lengths], axis=1)


def _program(table: tl.Array, source_step: int, target_step: int, adding: int = 0) -> Program:
    table = np.ascontiguousarray(table, np.int64)
    return _copy(_Job(address(table), len(table), source_step, target_step, adding), table)


@attrs.frozen(eq=False)
class Copy(Kernel[tl.Layer]):
    """Any number of layers that only move elements, of which `original` is the last.

    Attributes:
        outputs: The runs of each output.
        is_one_to_one: Whether each element of the inputs goes to exactly one place.
    """

    outputs: tuple[Runs, ...]
    is_one_to_one: bool

    backward_reads = ()

    def prepare(self, call: tl.Call) -> Passes:
        forward = [
            _program(_table(runs, call.inputs, output), runs.step, 1)
            for runs, output in zip(self.outputs, call.outputs, strict=True)
        ]
        gradients, backward, adding = call.input_gradients, [], 0
        if call.site.wanted and not self.is_one_to_one:
            backward = [zero(each.reshape(-1)) for each in gradients if each is not None]
            adding = compiled(add_to)
        for runs, error in zip(self.outputs, call.output_gradients, strict=False):
            table = _table(runs, gradients, error)
            backward.append(_program(table[table[:, 0] != 0][:, [1, 0, 2]], 1, runs.step, adding))
        return in_turn(forward), in_turn(backward)
