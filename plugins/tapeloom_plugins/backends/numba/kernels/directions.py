"""The work of one direction of a cell: the products and copies around the loops in `sweeps`."""

import functools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import compiled
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.products import (
    PACKED,
    Mixed,
    packed_size,
    packing,
    product,
)
from tapeloom_plugins.backends.numba.blocks.programs import Program, Work, at_once
from tapeloom_plugins.backends.numba.blocks.rows import add_to, copy, each_row, zero
from tapeloom_plugins.backends.numba.blocks.single_rows import single_row_product
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.compiler.binding import SharedArrays, locate, table_for
from tapeloom_plugins.backends.numba.compiler.lines import Product
from tapeloom_plugins.backends.numba.compiler.machine_code import Code
from tapeloom_plugins.backends.numba.compiler.planning import RECORD, SUMS, Pass
from tapeloom_plugins.backends.numba.compiler.scheduling import SPARE, WORK
from tapeloom_plugins.backends.numba.kernels import sweeps
from tapeloom_plugins.backends.numba.kernels.base import rows_of
from tapeloom_plugins.backends.numba.kernels.cells import CompiledCell
from tapeloom_plugins.backends.numba.kernels.embedding import sums_by_id
from tapeloom_plugins.formulas.cells import STEP_INPUTS, direction_arrays
from tapeloom_plugins.formulas.formula import gradient_name
from tapeloom_plugins.layers.recurrent.depth import Depth, Limit
from tapeloom_plugins.layers.recurrent.driver import find_resets


def row_parts(cell: tl.Cell, batch: int, time: int, threads: int) -> list[slice]:
    """Share a batch's rows among threads."""
    # Whether the error has vanished is a question about the whole batch.
    threads = 1 if cell.vanishing_threshold else threads
    return split(batch, batch * time * cell.gates * cell.units**2, threads)


@attrs.frozen
class _Job:
    """One thread's sweep, and the code and arrays outside the arena that it has addresses of."""

    sweep: sweeps.Sweep
    kept: tuple[object, ...]


class Direction:
    """One direction in time of one cell, which lists the steps of its forward and backward pass.

    Its parameters are those whose roles end in `suffix`.
    """

    def __init__(
        self,
        cell: tl.Cell,
        code: CompiledCell,
        call: tl.Call,
        suffix: str,
        threads: int,
        mixed: Mixed | None,
    ) -> None:
        self.cell, self.code, self.call, self.threads = cell, code, call, threads
        self.mixed, self.product = mixed, functools.partial(product, threads=threads, mixed=mixed)
        self.index, self.reverse = list(cell.directions).index(suffix), cell.directions[suffix]
        self.columns, self.scratch = self._blocks(self.index), call.scratch
        self.records = call.scratch["records" + suffix]
        self.gates = rows_of(self.records)[:, self._blocks(0, cell.gates)]
        self.given = direction_arrays(cell, call, suffix, code.features)
        self.shared = SharedArrays(
            code.halves, code.preludes[suffix], call, self.given, threads, mixed
        )
        self.embedding = call.parameters.get("embedding")
        self.depth = Depth(cell, call, suffix, self.columns)
        self.resets = call.scratch.get("resets" + suffix)
        self.parts = row_parts(cell, len(self.records), self.records.shape[1], threads)

    def forward(self) -> list[Work]:
        """Project the inputs, sweep, and hand out the final state."""
        call, cell = self.call, self.cell
        source, sums = rows_of(call.input), self.gates
        if self.embedding is not None:
            source, sums = self.embedding, self.scratch["table"]
        weight, bias = self.given["parameter weight_ih"], self.given.get("parameter bias_ih")
        careful = self.mixed and self.mixed.for_inputs()
        work: list[Work] = [
            *self.shared.setup,
            self.product(sums, source, weight.T, bias, mixed=careful),
        ]
        if "noise" in self.scratch:
            work.append(self._add_noise)
        blocks = self._state_blocks("forward")
        given = [block[:, self.columns] for block in cell.by_role(call.inputs).initial_state]
        if self.resets is not None:
            restart = self._restart_blocks()
            work += [
                self._take_resets,
                *(map(copy, given, restart) if given else map(zero, restart)),
            ]
        initial = list(call.state.values()) or given
        work += map(copy, initial, blocks) if initial else map(zero, blocks)

        outputs = (
            call.output[..., self.columns] if cell.return_sequences else self.scratch["unused"]
        )
        packing_work, jobs = self._jobs("forward", {"output": outputs}, bool(initial))
        sweep = at_once(
            sweeps.forward(
                job.sweep._replace(
                    outputs=address(outputs[rows]),
                    output_row=locate(outputs).row,
                    output_step=locate(outputs).time,
                    units=cell.units,
                    tokens=0 if self.embedding is None else address(call.input[rows]),
                    table=address(self.scratch.get("table")),
                    table_size=cell.gates * cell.units,
                ),
                *job.kept,
            )
            for job, rows in zip(jobs, self.parts, strict=True)
        )
        work += [*packing_work, sweep]
        if cell.adaptive_depth:
            work.append(self.depth.keep)
        if not cell.return_sequences:
            work.append(copy(blocks[0], call.output[:, self.columns]))
        work += map(copy, blocks, [final[:, self.columns] for final in call.outputs[1:]])
        return [*work, *map(copy, blocks, call.next_state.values())]

    def backward(self) -> list[Work]:
        """Sweep back, then take the gradients of the weights and the input from the records."""
        call, cell, sums = self.call, self.cell, self.scratch["sums"]
        blocks, errors = self._state_blocks("backward"), call.output_gradient[..., self.columns]
        finals = [gradient[:, self.columns] for gradient in call.output_gradients[1:]]
        work: list[Work] = [
            zero(sums),
            *(map(copy, finals, blocks) if finals else map(zero, blocks)),
        ]
        if not cell.return_sequences:
            work.append(each_row(compiled(add_to), errors, blocks[0]))
            errors = self.scratch["no_error"]
            work.append(zero(errors[0]))

        targets = cell.by_role(call.input_gradients).initial_state
        initial = list(zip(blocks, targets, strict=False))
        work += map(zero, self._restart_blocks())
        buffers = {gradient_name("output"): errors}
        if call.input_gradient is not None:
            buffers[gradient_name("input")] = call.input_gradient
        packing_work, jobs = self._jobs("backward", buffers, bool(initial) or cell.adaptive_depth)
        skipped = self.scratch["skipped"]

        def sweep(limit: Limit) -> Program:
            settings: Any = {
                "quiet": limit.quiet,
                "skipped": address(skipped),
                "threshold": limit.threshold,
            }
            return at_once(
                sweeps.backward(job.sweep._replace(**settings), *job.kept) for job in jobs
            )

        def sweep_until_vanished() -> None:
            limit, skipped[0] = self.depth.limit(), 0
            sweep(limit)()
            left = self.scratch["backward work"][:, self._blocks(0, len(cell.states))]
            self.depth.adapt(limit, int(skipped[0]), left)

        work += [
            *packing_work,
            sweep_until_vanished if cell.vanishing_threshold else sweep(Limit()),
        ]
        if call.state:  # The sweep began from that, so only resets reach the initial state.
            work += map(zero, blocks)
        work += [copy(block, to[:, self.columns]) for block, to in initial if to is not None]
        work += [
            each_row(compiled(add_to), block, to[:, self.columns])
            for block, to in zip(self._restart_blocks(), targets, strict=False)
            if to is not None
        ]
        work += self._input_gradients()
        parameters = [name for name in self.given if gradient_name(name) in self.given]
        names = [*parameters, *(n for n in self.code.halves.body.wanted if n not in STEP_INPUTS)]
        return [*work, *self.shared.gradients(self.code.plan, names, rows_of(self.records), sums)]

    def _blocks(self, first: int, count: int = 1) -> slice:
        return slice(first * self.cell.units, (first + count) * self.cell.units)

    def _state_blocks(self, phase: str) -> list[tl.Array]:
        work = self.scratch[f"{phase} work"]
        return [work[:, self._blocks(at)] for at in range(len(self.cell.states))]

    def _restart_blocks(self) -> list[tl.Array]:
        """Return the state after a reset or, going back, its gradient. Without resets, nothing."""
        count = 0 if self.resets is None else len(self.cell.states)
        return [self.scratch["restart"][:, self._blocks(at)] for at in range(count)]

    def _take_resets(self) -> None:
        assert self.resets is not None
        self.resets[...] = find_resets(self.cell, self.call, backward=self.reverse)[..., 0].T

    def _add_noise(self) -> None:
        noise = self.scratch["noise"]
        self.call.random.standard_normal(dtype=noise.dtype, out=noise)
        noise *= self.cell.noise
        for gate, block in enumerate(noise):
            self.records[..., self._blocks(gate)] += block.swapaxes(0, 1)

    def _jobs(
        self, phase: str, by_row: dict[str, tl.Array], edge: bool
    ) -> tuple[list[Work], list[_Job]]:
        """Return the packing of the weights of a pass, and each thread's job in its sweep."""
        steps: Pass = getattr(self.code.plan, phase)
        work, time = self.scratch[f"{phase} work"], self.records.shape[1]
        by_row = by_row | {WORK: work, RECORD: self.records, "input": self.call.input}
        shared = {
            name: array.reshape(-1)
            for name, array in self.shared.arrays.items()
            if name in self.code.halves.body.leaves
        }
        packing_work, products = self._products(steps, phase, shared)
        from_end, lengths = self.reverse != (phase == "backward"), self.scratch.get("lengths")
        jobs = []
        for part, rows in enumerate(self.parts):
            buffers = shared | {name: a[rows] if len(a) > 1 else a for name, a in by_row.items()}
            buffers[SPARE] = self.scratch[f"{phase} spare"][part]
            if phase == "backward":
                buffers[SUMS] = self.scratch["sums"][part]
            tables = {s: table_for(s, buffers) for s in steps.steps if isinstance(s, Code)}
            instructions = np.array(
                [
                    sweeps.Instruction(step.address, address(tables[step]))
                    if isinstance(step, Code)
                    else _located(products[step], step, buffers)
                    for step in steps.steps
                ],
                np.int64,
            )
            sweep = sweeps.Sweep(
                rows=rows.stop - rows.start,
                time=time,
                first=time - 1 if from_end else 0,
                direction=-1 if from_end else 1,
                instructions=address(instructions),
                instruction_count=len(instructions),
                lengths=0 if lengths is None else address(lengths[rows]),
                work=address(work[rows]),
                work_size=work.shape[1],
                state=len(self.cell.states) * self.cell.units,
                records=address(self.records[rows]),
                record_size=self.records.shape[2],
                edge=int(edge),
            )
            if self.resets is not None:
                restart = address(self.scratch["restart"][rows])
                sweep = sweep._replace(resets=address(self.resets[rows]), restart=restart)
            jobs.append(_Job(sweep, (instructions, tables, products, *shared.values())))
        return packing_work, jobs

    def _products(
        self, steps: Pass, phase: str, shared: dict[str, tl.Array]
    ) -> tuple[list[Work], dict[Product, sweeps.Instruction]]:
        """Return the packing of each product's weights, and its instruction as far as those go."""
        free, state = self.scratch[f"{phase} packed"], len(self.cell.states) * self.cell.units
        work: list[Work] = []
        instructions = {}
        for step in (step for step in steps.steps if isinstance(step, Product)):
            matrix, end = step.matrix, step.target if step.adds else step.source
            weights = matrix.within(shared[matrix.buffer])
            strides = matrix.depth_stride, matrix.column_stride
            routine = 0
            if free.size:
                sizes = len(self.gates), matrix.columns, matrix.depth
                mixed = self.mixed if self.mixed and self.mixed.repays(*sizes) else None
                if len(self.parts) == len(self.records):
                    routine = single_row_product(matrix.depth, matrix.columns, step.adds)
                    mixed = None if routine else mixed
                routine = mixed.multiply if mixed else routine
                work.append(packing(free, weights, self.threads, mixed))
                weights, strides = free, (PACKED, PACKED)
                free = free[packed_size(matrix.depth, matrix.columns) :]
            instructions[step] = sweeps.Instruction(
                routine=routine,
                depth=matrix.depth,
                columns=matrix.columns,
                weights=address(weights),
                weights_step=strides[0],
                weights_column=strides[1],
                adds=int(step.adds),
                on_state=int(end.buffer == WORK and end.offset < state),
            )
        return work, instructions

    def _input_gradients(self) -> list[Program]:
        call, threads, work = self.call, self.threads, []
        if self.embedding is None:
            errors, source = self.gates, rows_of(self.scratch.get("unpadded", call.input))
            target = None if call.input_gradient is None else rows_of(call.input_gradient)
        else:
            errors, source = self.scratch["table_gradient"], self.embedding
            target = call.parameter_gradients.get("embedding")
            work += sums_by_id(errors, call.input, self.gates, threads)
        if (gradient := self.given.get(gradient_name("parameter weight_ih"))) is not None:
            self.shared.add_product("parameter weight_ih", gradient, errors.T, source)
        if target is not None:
            # The second direction adds to the first, and either to what the step has added.
            start = target if self.index or self.code.reads_input else None
            work.append(self.product(target, errors, self.given["parameter weight_ih"], start))
        return work


def _located(
    instruction: sweeps.Instruction, step: Product, buffers: dict[str, tl.Array]
) -> sweeps.Instruction:
    """Return a product's instruction with the addresses of one thread's rows."""
    source, target = (locate(buffers[p.buffer][..., p.span]) for p in (step.source, step.target))
    return instruction._replace(
        source=source.address,
        source_row=source.row,
        source_time=source.time,
        target=target.address,
        target_row=target.row,
        target_time=target.time,
    )
