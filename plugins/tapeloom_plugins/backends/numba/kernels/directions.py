"""The work of one direction of a cell: the products and copies around the loops in `sweeps`."""

from collections.abc import Callable
from typing import Any

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, stride
from tapeloom_plugins.backends.numba.blocks.products import PACKED, packing, product
from tapeloom_plugins.backends.numba.blocks.programs import Program, Work, at_once
from tapeloom_plugins.backends.numba.blocks.rows import add_to, copy, each_row, zero
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels import sweeps
from tapeloom_plugins.backends.numba.kernels.base import rows_of
from tapeloom_plugins.backends.numba.kernels.cells import CellStep
from tapeloom_plugins.backends.numba.kernels.embedding import sums_by_id

_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def row_parts(cell: tl.Cell, batch: int, time: int, threads: int) -> list[slice]:
    """Share a batch's rows among threads."""
    # Whether the error has vanished is a question about the whole batch.
    threads = 1 if cell.vanishing_threshold else threads
    return split(batch, batch * time * cell.gates * cell.units**2, threads)


class Direction:
    """One direction in time of one cell, which lists the steps of its forward and backward pass.

    Its parameters are those whose roles end in `suffix`.
    """

    def __init__(
        self, cell: tl.Cell, step: CellStep, call: tl.Call, suffix: str, threads: int
    ) -> None:
        self.cell, self.step, self.call, self.threads = cell, step, call, threads
        self.index, self.reverse = list(cell.directions).index(suffix), cell.directions[suffix]
        self.columns, self.scratch = self._blocks(self.index), call.scratch
        self.records = call.scratch["records" + suffix]
        self.gates = rows_of(self.records)[:, self._blocks(0, cell.gates)]
        self.weights, self.gradients = (
            {role: arrays[role + suffix] for role in _ROLES if role + suffix in arrays}
            for arrays in (call.parameters, call.parameter_gradients)
        )
        self.embedding = call.parameters.get("embedding")

    def forward(self, functions: tuple[tl.Activation, ...]) -> list[Work]:
        """Project the inputs, sweep, and hand out the final state."""
        call, cell, states, weights = self.call, self.cell, self.scratch["states"], self.weights
        source, sums = rows_of(call.input), self.gates
        if self.embedding is not None:
            source, sums = self.embedding, self.scratch["table"]
        work: list[Work] = [
            product(sums, source, weights["weight_ih"].T, weights.get("bias_ih"), self.threads)
        ]
        if "noise" in self.scratch:
            work.append(self._add_noise)
        blocks = self._state_blocks(states)
        initial = [given[:, self.columns] for given in call.inputs[2:]] or list(call.state.values())
        work += map(copy, initial, blocks) if initial else [zero(states)]

        stages = []
        for number, stage in enumerate(self.step.stages):
            span, bias = self._blocks(stage.gates.start, len(stage.gates)), weights.get("bias_hh")
            described = sweeps.Stage(
                formula=stage.forward_code(functions, bool(call.site.wanted)),
                source=stage.source_block * cell.units,
                target=(len(cell.states) + stage.gates.start) * cell.units,
                start=0 if bias is None else address(bias[span]),
                weights=self._operand(weights["weight_hh"][span].T, "packed", number, work),
            )
            stages.append(described)
        kept = call.output[..., self.columns] if cell.return_sequences else self.scratch["unused"]
        work.append(self._sweep(sweeps.forward, states, kept, stages, bool(initial)))

        if not cell.return_sequences:
            work.append(copy(blocks[0], call.output[:, self.columns]))
        work += map(copy, blocks, [final[:, self.columns] for final in call.outputs[1:]])
        return [*work, *map(copy, blocks, call.next_state.values())]

    def backward(self) -> list[Work]:
        """Sweep back, then take the gradients of the weights and the input from the records."""
        call, cell, states = self.call, self.cell, self.scratch["state_gradients"]
        blocks, errors = self._state_blocks(states), call.output_gradient[..., self.columns]
        finals = [gradient[:, self.columns] for gradient in call.output_gradients[1:]]
        work: list[Work] = [zero(states), *map(copy, finals, blocks)]
        if not cell.return_sequences:
            work.append(each_row(compiled(add_to), errors, blocks[0]))
            errors = self.scratch["no_error"]
            work.append(zero(errors[0]))

        stages = []
        for number, stage in enumerate(reversed(self.step.stages)):
            weights = self.weights["weight_hh"][self._blocks(stage.gates.start, len(stage.gates))]
            described = sweeps.Stage(
                formula=compiled(stage.backward),
                source=(len(cell.states) + stage.gates.start) * cell.units,
                target=stage.source_block * cell.units,
                start=int(stage.source_block == 0),
                weights=self._operand(weights, "packed_back", number, work),
            )
            stages.append(described)
        initial = list(zip(blocks, call.input_gradients[2:], strict=False))

        def sweep(quiet: int = 0) -> Program:
            return self._sweep(sweeps.backward, states, errors, stages, bool(initial), quiet)

        work.append((lambda: sweep(self._quiet_steps())()) if cell.vanishing_threshold else sweep())
        work += [copy(block, to[:, self.columns]) for block, to in initial if to is not None]
        return [*work, *self._recurrent_gradients(), *self._input_gradients()]

    def _blocks(self, first: int, count: int = 1) -> slice:
        return slice(first * self.cell.units, (first + count) * self.cell.units)

    def _state_blocks(self, states: tl.Array) -> list[tl.Array]:
        return [states[:, self._blocks(at)] for at in range(len(self.cell.states))]

    def _add_noise(self) -> None:
        noise = self.scratch["noise"]
        self.call.random.standard_normal(dtype=noise.dtype, out=noise)
        noise *= self.cell.noise
        for gate, block in enumerate(noise):
            self.records[..., self._blocks(gate)] += block.swapaxes(0, 1)

    def _quiet_steps(self) -> int:
        """Count the time steps, from the first on, that get no gradient from the output."""
        if not self.cell.return_sequences:
            return int(self.records.shape[1])
        loud: Any = self.call.output_gradient[..., self.columns].any(axis=(0, 2))
        loud = loud[::-1] if self.reverse else loud
        return int(loud.argmax()) if loud.any() else len(loud)

    def _operand(
        self, weights: tl.Array, buffer: str, number: int, work: list[Work]
    ) -> sweeps.Weights:
        """Return `weights` as an operand of a sweep's product.

        If the scratch `buffer` has room, the operand is a packed copy in its row `number`, and
        the step that packs it is appended to `work`.
        """
        depth, columns = weights.shape
        if not self.scratch[buffer].size:
            steps = stride(weights, 0), stride(weights, 1)
            return sweeps.Weights(depth, columns, address(weights), *steps)
        packed = self.scratch[buffer][number]
        work.append(packing(packed, weights, self.threads))
        return sweeps.Weights(depth, columns, address(packed), PACKED, PACKED)

    def _sweep(
        self,
        loop: Callable[[sweeps.Sweep], Program],
        states: tl.Array,
        outputs: tl.Array,
        stages: list[sweeps.Stage],
        edge: bool,
        quiet: int = 0,
    ) -> Program:
        (batch, time), lengths = self.records.shape[:2], self.scratch.get("lengths")
        from_end = self.reverse != (loop is sweeps.backward)
        output_row, output_step = (stride(outputs, at) * (outputs.shape[at] > 1) for at in (0, 1))
        jobs = (
            sweeps.Sweep(
                rows=rows.stop - rows.start,
                time=time,
                units=self.cell.units,
                first=time - 1 if from_end else 0,
                direction=-1 if from_end else 1,
                lengths=0 if lengths is None else address(lengths[rows]),
                states=address(states[rows]),
                state_size=states.shape[1],
                products=len(self.cell.states) * self.cell.units,
                records=address(self.records[rows]),
                record_size=self.records.shape[2],
                outputs=address(outputs) + rows.start * output_row,
                output_row=output_row,
                output_step=output_step,
                tokens=0 if self.embedding is None else address(self.call.input[rows]),
                table=address(self.scratch.get("table")),
                table_size=self.cell.gates * self.cell.units,
                stage_count=len(stages),
                stages=(stages[0], stages[-1]),
                edge=int(edge),
                quiet=quiet,
                threshold=self.cell.vanishing_threshold,
                sums=address(self.scratch["sums"][part]) if loop is sweeps.backward else 0,
                sum_size=self.step.summed_blocks * self.cell.units,
                adder=compiled(add_to),
            )
            for part, rows in enumerate(row_parts(self.cell, batch, time, self.threads))
        )
        return at_once(map(loop, jobs))

    def _recurrent_gradients(self) -> list[Program]:
        records, gradients = rows_of(self.records), self.gradients
        sums, others = self.scratch["sums"][0], self.scratch["sums"][1:]
        work = [each_row(compiled(add_to), others, sums)]
        if "bias_ih" in gradients:
            work.append(copy(sums[: self.gates.shape[1]], gradients["bias_ih"]))
        for part in self.step.weight_gradients:
            span = self._blocks(part.gates.start, len(part.gates))
            errors = self._blocks(part.error_block, len(part.gates))
            if "bias_hh" in gradients:
                work.append(copy(sums[errors], gradients["bias_hh"][span]))
            if "weight_hh" in gradients:
                operands = records[:, errors].T, records[:, self._blocks(part.source_block)]
                work.append(product(gradients["weight_hh"][span], *operands, None, self.threads))
        return work

    def _input_gradients(self) -> list[Program]:
        call, threads, work = self.call, self.threads, []
        if self.embedding is None:
            errors, source = self.gates, rows_of(self.scratch.get("unpadded", call.input))
            target = None if call.input_gradient is None else rows_of(call.input_gradient)
        else:
            errors, source = self.scratch["table_gradient"], self.embedding
            target = call.parameter_gradients.get("embedding")
            work += sums_by_id(errors, call.input, self.gates, threads)
        if "weight_ih" in self.gradients:
            work.append(product(self.gradients["weight_ih"], errors.T, source, None, threads))
        if target is not None:
            start = target if self.index else None  # The second direction adds to the first.
            work.append(product(target, errors, self.weights["weight_ih"], start, threads))
        return work
