"""Sweeps: the loops over time, for a cell whose step is one or two products and formulas.

Every row of the batch has a *state*, which stays in cache: the cell's state, then a block for
each gate's recurrent product. Every step of every row has a *record*: first the gates' input
products, then what going back needs, and at last the gates' gradients.
Rows never depend on each other, so each thread runs its own rows through the whole sequence.
"""

from typing import NamedTuple

from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import clear, read, read_long
from tapeloom_plugins.backends.numba.blocks.products import multiply
from tapeloom_plugins.backends.numba.blocks.programs import kernel


class Weights(NamedTuple):
    """A (depth, columns) weight matrix: its address, and its strides along those two axes."""

    depth: int
    columns: int
    start: int
    step: int
    column: int


class Stage(NamedTuple):
    """A product within the state, and a formula that follows it or, going back, precedes it."""

    formula: int
    source: int
    target: int
    weights: Weights
    start: int  # Forward, the bias. Backward, whether to add to the target.


class Sweep(NamedTuple):
    """The job of one thread: some rows of a batch, run through time in one direction.

    A field that ends in `_size` is the distance in floats from one such item to the next.
    """

    rows: int
    time: int
    units: int
    first: int
    direction: int
    lengths: int
    states: int
    state_size: int
    products: int  # Where the products begin in a state.
    records: int
    record_size: int
    outputs: int  # Going back, the outputs' gradients.
    output_row: int
    output_step: int
    tokens: int  # Token ids, or 0. With ids, each input product is a row of `table`.
    table: int
    table_size: int
    stage_count: int
    stages: tuple[Stage, Stage]
    edge: int  # Whether the first state is non-zero or, going back, needs a gradient.
    quiet: int  # How many of the last steps of a backward sweep may be skipped.
    threshold: float
    sums: int  # Going back, where the `adder` formula adds up the start of every record.
    sum_size: int
    adder: int


@inlined
def _multiply(job: Sweep, stage: Stage, depth: int, start: int, start_row: int) -> None:
    weights = stage.weights
    multiply(
        job.rows, weights.columns, depth, job.states + stage.source, job.state_size, 1,
        weights.start, weights.step, weights.column,
        job.states + stage.target, job.state_size, start, start_row,
    )  # fmt: skip


@kernel
def forward(job: Sweep) -> None:
    """Fill the outputs and records, and leave the final state."""
    for done in range(job.time):
        time = job.first + done * job.direction
        for index in range(job.stage_count):
            stage = job.stages[index]
            _multiply(job, stage, stage.weights.depth if done or job.edge else 0, stage.start, 0)
            for row in range(job.rows):
                record = inputs = job.records + (row * job.time + time) * job.record_size
                output = job.outputs + row * job.output_row + time * job.output_step
                if job.lengths and time >= read_long(job.lengths, row):
                    clear(record, job.record_size)
                    clear(output, job.units)
                    continue
                if job.tokens:
                    token = read_long(job.tokens, row * job.time + time)
                    inputs = job.table + token * job.table_size
                state = job.states + row * job.state_size
                apply(stage.formula, job.units, inputs, state, record, output, 0)


@inlined
def _vanished(job: Sweep) -> bool:
    for row in range(job.rows):
        for at in range(job.products):
            if not abs(read(job.states + row * job.state_size + at)) < job.threshold:
                return False
    return True


@kernel
def backward(job: Sweep) -> None:
    """Turn the records into the gates' gradients, and leave the initial state's gradient."""
    stopped = False
    clear(job.sums, job.sum_size)
    for done in range(job.time):
        time = job.first + done * job.direction
        if not stopped and job.time - done <= job.quiet and _vanished(job):
            stopped = True
            clear(job.states, job.rows * job.state_size)
        for index in range(job.stage_count):
            stage = job.stages[index]
            for row in range(job.rows):
                record = job.records + (row * job.time + time) * job.record_size
                state = job.states + row * job.state_size
                if stopped:
                    clear(record, job.record_size)
                elif job.lengths and time >= read_long(job.lengths, row):
                    clear(state + job.products, job.state_size - job.products)
                else:
                    error = job.outputs + row * job.output_row + time * job.output_step
                    apply(stage.formula, job.units, state, record, error, 0, 0)
                    if index == job.stage_count - 1:
                        apply(job.adder, job.sum_size, record, job.sums, 0, 0, 0)
            last = done == job.time - 1 and index == job.stage_count - 1
            if not stopped and (job.edge or not last):
                start = job.states + stage.target if stage.start else 0
                _multiply(job, stage, stage.weights.depth, start, job.state_size)
