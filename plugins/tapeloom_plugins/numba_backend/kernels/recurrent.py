"""RNN, LSTM and GRU: the buffers and the products around the loops in `sweeps`."""

import functools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.numba_backend.blocks.formulas import add_to, column_sums, compiled
from tapeloom_plugins.numba_backend.blocks.memory import address, stride
from tapeloom_plugins.numba_backend.blocks.products import PACKED, packed_size, packing, product
from tapeloom_plugins.numba_backend.blocks.threads import Work, at_once, in_turn, split
from tapeloom_plugins.numba_backend.kernels import cells, sweeps
from tapeloom_plugins.numba_backend.kernels.base import Kernel, compiles, rows_of
from tapeloom_plugins.recurrent.driver import checked_lengths

_LINE = 16


def _padded(size: int) -> int:
    """Round up to an odd number of cache lines, so that rows fall in different cache sets."""
    return (-(-size // _LINE) | 1) * _LINE


@attrs.frozen(eq=False)
class Recurrent(Kernel[Any]):
    """A cell. With a parameter `embedding`, its input is token ids.

    Multiplying the embedding by the input weights first gives a table of input products, which
    costs a row for each token in the vocabulary and not for each one in the batch.
    """

    @property
    def recipe(self) -> cells.Recipe:
        """The cell's formulas."""
        raise NotImplementedError

    @property
    def functions(self) -> tuple[tl.Activation, ...]:
        """The cell's activations, as its formulas take them."""
        return self.original.activation, self.original.gate_activation

    def accepts(self, site: tl.Site) -> bool:
        return all(map(compiles, self.functions))

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        cell, (batch, time) = self.original, site.inputs[0].shape[:2]
        units, width, table = cell.units, cell.gates * cell.units, site.parameters.get("embedding")
        blocks = self.recipe.record_blocks if site.wanted else 0 if table else cell.gates
        state = batch, _padded((len(cell.states) + cell.gates + 1) * units)
        spans = [len(stage.gates) * units for stage in self.recipe.stages]
        requests = {
            "states": tl.Scratch(state, "forward"),
            "packed": tl.Scratch(
                (len(spans), packed_size(units, spans[0]) * (time > 1)), "forward"
            ),
            "unused": tl.Scratch((batch, 1, units), "forward"),
            "state_gradients": tl.Scratch(state, "backward"),
            "packed_back": tl.Scratch(
                (len(spans), packed_size(spans[0], units) * (time > 1)), "backward"
            ),
            "no_error": tl.Scratch((1, 1, units), "backward"),
            "sums": tl.Scratch((width + units,), "backward"),
        }
        for suffix in cell.directions:
            requests["records" + suffix] = tl.Scratch((batch, time, _padded(blocks * units)))
        if table:
            requests["table"] = tl.Scratch((table.shape[0], width), "forward")
            requests["table_gradient"] = tl.Scratch((table.shape[0], width), "backward")
        if len(site.inputs) > 1 and site.inputs[1] is not None:
            requests["lengths"] = tl.Scratch((batch,), dtype="int64")
            if not table:
                requests["unpadded"] = tl.Scratch(site.inputs[0].shape, "backward")
        if site.training and cell.noise:
            requests["noise"] = tl.Scratch((cell.gates, time, batch, units), "forward")
        return requests

    def prepare(self, call: tl.Call) -> Passes:
        forward: list[Work] = []
        backward: list[Work] = []
        if "lengths" in call.scratch:
            forward.append(
                lambda: np.copyto(call.scratch["lengths"], checked_lengths(call), "unsafe")
            )  # type: ignore[arg-type]
        if "unpadded" in call.scratch:
            backward.append(functools.partial(_zero_padding, call))
        for index, suffix in enumerate(self.original.directions):
            direction = _Direction(self, call, index, suffix)
            forward += direction.forward()
            if call.site.wanted:
                backward += direction.backward() + direction.recurrent_gradients()
                backward += direction.input_gradients()
        return in_turn(forward), in_turn(backward)


def _zero_padding(call: tl.Call) -> None:
    """Padding may be NaN, which even a gradient of zero would pass on to the input weights."""
    unpadded = call.scratch["unpadded"]
    unpadded[...] = call.input
    unpadded[np.arange(unpadded.shape[1]) >= call.scratch["lengths"][:, None]] = 0


def _copy(target: tl.Array, source: Any) -> Work:
    return functools.partial(target.__setitem__, Ellipsis, source)


class _Direction:
    """Lists the work of one direction of one call."""

    def __init__(self, layer: Recurrent, call: tl.Call, index: int, suffix: str) -> None:
        self.layer, self.cell, self.call, self.index = layer, layer.original, call, index
        self.units, self.threads, self.scratch = self.cell.units, layer.threads, call.scratch
        self.columns = self._span(range(index, index + 1))
        self.reverse, self.records = self.cell.directions[suffix], call.scratch["records" + suffix]
        self.gates = rows_of(self.records)[:, : self.cell.gates * self.units]
        self.weights, self.gradients = (
            {role: arrays[role + suffix] for role in _ROLES if role + suffix in arrays}
            for arrays in (call.parameters, call.parameter_gradients)
        )
        self.embedding = call.parameters.get("embedding")

    def _span(self, blocks: range) -> slice:
        return slice(blocks.start * self.units, blocks.stop * self.units)

    def _state_blocks(self, states: tl.Array) -> list[tl.Array]:
        return [states[:, self._span(range(at, at + 1))] for at in range(len(self.cell.states))]

    def forward(self) -> list[Work]:
        call, cell, states, weights = self.call, self.cell, self.scratch["states"], self.weights
        source, sums = (
            (rows_of(call.input), self.gates)
            if self.embedding is None
            else (self.embedding, self.scratch["table"])
        )
        work = [product(sums, source, weights["weight_ih"].T, weights.get("bias_ih"), self.threads)]
        if "noise" in self.scratch:
            work.append(self._add_noise)
        blocks = self._state_blocks(states)
        initial = [given[:, self.columns] for given in call.inputs[2:]] or list(call.state.values())
        work += map(_copy, blocks, initial) if initial else [_copy(states, 0)]
        stages = []
        for stage, packed in zip(self.layer.recipe.stages, self.scratch["packed"], strict=True):
            span, bias = self._span(stage.gates), weights.get("bias_hh")
            code = stage.forward_code(self.layer.functions, bool(call.site.wanted))
            places = stage.source, len(cell.states) + stage.gates.start
            start = 0 if bias is None else address(bias[span])
            stages.append(
                self._stage(work, code, places, weights["weight_hh"][span].T, packed, start)
            )
        outputs = (
            call.output[..., self.columns] if cell.return_sequences else self.scratch["unused"]
        )
        work.append(
            self._sweep(sweeps.forward, states, outputs, stages, self.reverse, bool(initial))
        )
        finals = [output[:, self.columns] for output in call.outputs[1:]]
        if not cell.return_sequences:
            work.append(_copy(call.output[:, self.columns], blocks[0]))
        return [*work, *map(_copy, finals, blocks), *map(_copy, call.next_state.values(), blocks)]

    def _add_noise(self) -> None:
        noise = self.scratch["noise"]
        self.call.random.standard_normal(dtype=noise.dtype, out=noise)
        noise *= self.cell.noise
        for gate, block in enumerate(noise):
            self.records[..., self._span(range(gate, gate + 1))] += block.swapaxes(0, 1)

    def backward(self) -> list[Work]:
        call, cell, states = self.call, self.cell, self.scratch["state_gradients"]
        blocks, errors = self._state_blocks(states), call.output_gradient[..., self.columns]
        finals = [gradient[:, self.columns] for gradient in call.output_gradients[1:]]
        work = [_copy(states, 0), *map(_copy, blocks, finals)]
        if not cell.return_sequences:
            work.append(functools.partial(np.add, blocks[0], errors, out=blocks[0]))
            work.append(_copy(errors := self.scratch["no_error"], 0))
        stages = []
        for stage, packed in zip(
            self.layer.recipe.stages[::-1], self.scratch["packed_back"], strict=True
        ):
            places = len(cell.states) + stage.gates.start, stage.source
            weights, adding = (
                self.weights["weight_hh"][self._span(stage.gates)],
                int(stage.source == 0),
            )
            stages.append(
                self._stage(work, compiled(stage.backward), places, weights, packed, adding)
            )
        initial = list(zip(call.input_gradients[2:], blocks, strict=False))
        sweep = functools.partial(
            self._sweep, sweeps.backward, states, errors, stages, not self.reverse, bool(initial)
        )
        work.append(
            (lambda: sweep(quiet=self._quiet_steps())()) if cell.vanishing_threshold else sweep()
        )
        return work + [_copy(to[:, self.columns], block) for to, block in initial if to is not None]

    def _quiet_steps(self) -> int:
        """Count the first steps that have no output gradient."""
        if not self.cell.return_sequences:
            return int(self.records.shape[1])
        loud = self.call.output_gradient[..., self.columns].any(axis=(0, 2))[
            :: -1 if self.reverse else 1
        ]
        return int(loud.argmax()) if loud.any() else len(loud)

    def _stage(
        self,
        work: list[Work],
        code: int,
        places: tuple[int, int],
        weights: tl.Array,
        packed: tl.Array,
        start: int,
    ) -> sweeps.Stage:
        """Describe a stage, and add to `work` the packing of weights that several steps will use."""
        (source, target), (depth, columns) = (block * self.units for block in places), weights.shape
        operand = address(weights), stride(weights, 0), stride(weights, 1)
        if packed.size:
            work.append(packing(packed, weights))
            operand = address(packed), PACKED, PACKED
        return sweeps.Stage(code, source, depth, target, columns, *operand, start)

    def _sweep(
        self, loop: Any, states: tl.Array, outputs: tl.Array, stages: list[sweeps.Stage],
        reverse: bool, edge: bool, quiet: int = 0,
    ) -> Work:  # fmt: skip
        (batch, time), lengths = self.records.shape[:2], self.scratch.get("lengths")
        cost = batch * time * self.weights["weight_hh"].size
        output_row, output_step = (
            stride(outputs, axis) * (outputs.shape[axis] > 1) for axis in (0, 1)
        )
        jobs = [
            sweeps.Sweep(
                rows=rows.stop - rows.start,
                time=time,
                units=self.units,
                first=time - 1 if reverse else 0,
                direction=-1 if reverse else 1,
                lengths=0 if lengths is None else address(lengths[rows]),
                states=address(states[rows]),
                state_size=states.shape[1],
                products=len(self.cell.states) * self.units,
                records=address(self.records[rows]),
                record_size=self.records.shape[2],
                outputs=address(outputs) + rows.start * output_row,
                output_row=output_row,
                output_step=output_step,
                tokens=0 if self.embedding is None else address(self.call.input[rows]),
                table=address(self.scratch.get("table")),
                table_size=self.cell.gates * self.units,
                stage_count=len(stages),
                stages=(stages[0], stages[-1]),
                edge=int(edge),
                quiet=quiet,
                threshold=self.cell.vanishing_threshold,
            )
            # Whether the error has vanished is a question about the whole batch.
            for rows in split(batch, cost, 1 if quiet else self.threads)
        ]
        return at_once([loop(job) for job in jobs])

    def recurrent_gradients(self) -> list[Work]:
        records, gradients, sums = rows_of(self.records), self.gradients, self.scratch["sums"]
        runs, work = self.layer.recipe.weight_gradients, []
        if gradients.keys() & {"bias_ih", "bias_hh"}:
            width = max(first + len(gates) for gates, first, _ in runs) * self.units
            work += column_sums(sums[:width], records[:, :width], self.threads)
        if "bias_ih" in gradients:
            work.append(_copy(gradients["bias_ih"], sums[: self.gates.shape[1]]))
        for gates, first, source in runs:
            span, errors = self._span(gates), self._span(range(first, first + len(gates)))
            if "bias_hh" in gradients:
                work.append(_copy(gradients["bias_hh"][span], sums[errors]))
            if "weight_hh" in gradients:
                operands = records[:, errors].T, records[:, self._span(range(source, source + 1))]
                work.append(product(gradients["weight_hh"][span], *operands, None, self.threads))
        return work

    def input_gradients(self) -> list[Work]:
        call, work = self.call, []
        if self.embedding is None:
            errors, source = self.gates, rows_of(self.scratch.get("unpadded", call.input))
            target = call.input_gradient
        else:
            errors, source = self.scratch["table_gradient"], self.embedding
            target = call.parameter_gradients.get("embedding")
            jobs = [
                sweeps.Scatter(
                    compiled(add_to), len(self.gates), part.stop - part.start, address(call.input),
                    address(self.gates[:, part]), stride(self.gates, 0), address(errors[:, part]), errors.shape[1],
                )
                for part in split(errors.shape[1], 8 * self.gates.size, self.threads, _LINE)
            ]  # fmt: skip
            work += [_copy(errors, 0), at_once([sweeps.scatter(job) for job in jobs])]
        if "weight_ih" in self.gradients:
            work.append(product(self.gradients["weight_ih"], errors.T, source, None, self.threads))
        if target is not None:
            start = (
                rows_of(target) if self.index else None
            )  # The second direction adds to the first.
            work.append(
                product(rows_of(target), errors, self.weights["weight_ih"], start, self.threads)
            )
        return work


_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class RNN(Recurrent):
    """The simple cell."""

    recipe = cells.RNN

    @property
    def functions(self) -> tuple[tl.Activation, ...]:
        return (self.original.activation,)


class LSTM(Recurrent):
    """The LSTM cell."""

    recipe = cells.LSTM


class GRU(Recurrent):
    """The GRU cell, in either form."""

    @property
    def recipe(self) -> cells.Recipe:
        return cells.GRU if self.original.reset_after else cells.GRU_RESET_FIRST
