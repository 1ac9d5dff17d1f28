"""Sweeps: the loops over time that run a compiled cell.

Each row of the batch has its *work*, which stays in cache and begins with the cell's state. Each
step of each row has a *record*: first the gates' input products, then what going back needs, and
at last the gates' gradients. Rows never depend on each other, so each thread runs its own rows
through the whole sequence.
"""

from typing import NamedTuple

from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import clear, copy_run, read, read_long, write
from tapeloom_plugins.backends.numba.blocks.products import multiply_with
from tapeloom_plugins.backends.numba.blocks.programs import kernel


class Instruction(NamedTuple):
    """A part of a time step: compiled code with its table or, if `code` is 0, a product."""

    code: int = 0
    table: int = 0
    routine: int = 0  # For `multiply_with`.
    depth: int = 0
    columns: int = 0
    weights: int = 0
    weights_step: int = 0
    weights_column: int = 0
    source: int = 0
    source_row: int = 0
    source_time: int = 0
    target: int = 0
    target_row: int = 0
    target_time: int = 0
    adds: int = 0
    on_state: int = 0  # Whether it reads the state or, going back, gives the state's gradient.


_FIELDS = len(Instruction._fields)
(
    _CODE, _TABLE, _ROUTINE, _DEPTH, _COLUMNS, _WEIGHTS, _WEIGHTS_STEP, _WEIGHTS_COLUMN,
    _SOURCE, _SOURCE_ROW, _SOURCE_TIME, _TARGET, _TARGET_ROW, _TARGET_TIME, _ADDS, _ON_STATE,
) = range(_FIELDS)  # fmt: skip


class Sweep(NamedTuple):
    """The job of one thread: some rows of a batch, run through time in one direction.

    Addresses are those of the thread's first row. A field that ends in `_size` is the distance in
    floats from one such item to the next.
    """

    rows: int
    time: int
    first: int
    direction: int
    instructions: int  # An array of int64, with a row for each `Instruction`.
    instruction_count: int
    lengths: int
    work: int
    work_size: int
    state: int  # The floats at the start of the work that are the state.
    records: int
    record_size: int
    edge: int  # Whether the first state is non-zero or, going back, needs a gradient.
    resets: int = 0  # Flags of int64, (rows, time), or 0. The state is reset before such a step.
    restart: int = 0  # The state after a reset or, going back, the sum of its gradients.
    outputs: int = 0
    output_row: int = 0
    output_step: int = 0
    units: int = 0
    tokens: int = 0  # Token ids, or 0. With ids, each input product is a row of `table`.
    table: int = 0
    table_size: int = 0
    quiet: int = 0  # How many of the last steps of a backward sweep may be skipped.
    skipped: int = 0  # A float, to which a backward sweep that stops writes how many it skipped.
    threshold: float = 0.0


@inlined
def _multiply(job: Sweep, entry: int, time: int, depth: int) -> None:
    source = read_long(entry, _SOURCE) + time * read_long(entry, _SOURCE_TIME)
    target = read_long(entry, _TARGET) + time * read_long(entry, _TARGET_TIME)
    target_row = read_long(entry, _TARGET_ROW)
    multiply_with(
        read_long(entry, _ROUTINE), job.rows, read_long(entry, _COLUMNS), depth,
        source, read_long(entry, _SOURCE_ROW), 1,
        read_long(entry, _WEIGHTS), read_long(entry, _WEIGHTS_STEP),
        read_long(entry, _WEIGHTS_COLUMN),
        target, target_row, target * read_long(entry, _ADDS), target_row,
    )  # fmt: skip


@inlined
def _reset(job: Sweep, time: int) -> None:
    for row in range(job.rows):
        if read_long(job.resets, row * job.time + time):
            copy_run(job.restart + row * job.state, job.work + row * job.work_size, job.state)


@inlined
def _stop_at_resets(job: Sweep, time: int) -> None:
    """Move the state's gradient to that of the restart, in the rows that this step began anew."""
    for row in range(job.rows):
        if read_long(job.resets, row * job.time + time):
            gradient, total = job.work + row * job.work_size, job.restart + row * job.state
            for at in range(job.state):
                write(total + at, read(total + at) + read(gradient + at))
            clear(gradient, job.state)


@kernel
def forward(job: Sweep) -> None:
    """Fill the outputs and records, and leave the final state."""
    for done in range(job.time):
        time = job.first + done * job.direction
        if job.resets:
            _reset(job, time)
        for index in range(job.instruction_count):
            entry = job.instructions + 2 * _FIELDS * index
            code, table = read_long(entry, _CODE), read_long(entry, _TABLE)
            if not code:
                of_zeros = read_long(entry, _ON_STATE) and not done and not job.edge
                _multiply(job, entry, time, 0 if of_zeros else read_long(entry, _DEPTH))
                continue
            for row in range(job.rows):
                gates = job.records + (row * job.time + time) * job.record_size
                if job.lengths and time >= read_long(job.lengths, row):
                    clear(gates, job.record_size)
                    clear(job.outputs + row * job.output_row + time * job.output_step, job.units)
                    continue
                if job.tokens:
                    gates = (
                        job.table + read_long(job.tokens, row * job.time + time) * job.table_size
                    )
                apply(code, 0, table, row, time, gates, 0)


@inlined
def _vanished(job: Sweep) -> bool:
    for row in range(job.rows):
        for at in range(job.state):
            if not abs(read(job.work + row * job.work_size + at)) < job.threshold:
                return False
    return True


@kernel
def backward(job: Sweep) -> None:
    """Turn the records into the gates' gradients, and leave the initial state's gradient."""
    stopped = False
    for done in range(job.time):
        time = job.first + done * job.direction
        if not stopped and job.time - done <= job.quiet and _vanished(job):
            stopped = True
            write(job.skipped, job.time - done)
            clear(job.work, job.rows * job.work_size)
        if stopped:
            for row in range(job.rows):
                clear(job.records + (row * job.time + time) * job.record_size, job.record_size)
            continue
        for index in range(job.instruction_count):
            entry = job.instructions + 2 * _FIELDS * index
            code, table = read_long(entry, _CODE), read_long(entry, _TABLE)
            if not code:
                if job.edge or done < job.time - 1 or not read_long(entry, _ON_STATE):
                    _multiply(job, entry, time, read_long(entry, _DEPTH))
                continue
            for row in range(job.rows):
                if job.lengths and time >= read_long(job.lengths, row):
                    clear(job.work + row * job.work_size + job.state, job.work_size - job.state)
                else:
                    apply(code, 0, table, row, time, 0, 0)
        if job.resets:
            _stop_at_resets(job, time)
