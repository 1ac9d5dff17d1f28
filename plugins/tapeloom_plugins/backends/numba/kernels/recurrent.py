"""Kernels for RNN, LSTM and GRU. They request the buffers, and `directions` fills them."""

import functools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.products import packed_size
from tapeloom_plugins.backends.numba.blocks.programs import Work, in_turn
from tapeloom_plugins.backends.numba.kernels import cells
from tapeloom_plugins.backends.numba.kernels.base import Kernel, compiles
from tapeloom_plugins.backends.numba.kernels.directions import Direction, row_parts
from tapeloom_plugins.layers.recurrent.driver import checked_lengths

_LINE = 16  # Floats in a cache line.


def _padded(size: int) -> int:
    """Round up to an odd number of cache lines, so that rows fall in different cache sets."""
    return (-(-size // _LINE) | 1) * _LINE


@attrs.frozen(eq=False)
class Recurrent(Kernel[Any]):
    """The kernel of a cell. If fusion gave it a parameter `embedding`, its input is token ids.

    Multiplying the embedding by the input weights first gives a table of input products, which
    costs a row for each token in the vocabulary and not for each one in the batch.
    """

    @property
    def step(self) -> cells.CellStep:
        """The formulas of one time step."""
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
        blocks = self.step.record_blocks if site.wanted else 0 if table else cell.gates
        state = batch, _padded((len(cell.states) + cell.gates + 1) * units)
        widest = len(self.step.stages[0].gates) * units
        packs = len(self.step.stages) if time > 1 else 0  # One step does not repay packing.
        parts = len(row_parts(cell, batch, time, self.threads))
        requests = {
            "states": tl.Scratch(state, "forward"),
            "packed": tl.Scratch((packs, packed_size(units, widest)), "forward"),
            "unused": tl.Scratch((batch, 1, units), "forward"),
            "state_gradients": tl.Scratch(state, "backward"),
            "packed_back": tl.Scratch((packs, packed_size(widest, units)), "backward"),
            "no_error": tl.Scratch((1, 1, units), "backward"),
            "sums": tl.Scratch((parts, _padded(self.step.summed_blocks * units)), "backward"),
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
            forward.append(functools.partial(_take_lengths, call))
        if "unpadded" in call.scratch:
            backward.append(functools.partial(_zero_padding, call))
        for suffix in self.original.directions:
            direction = Direction(self.original, self.step, call, suffix, self.threads)
            forward += direction.forward(self.functions)
            if call.site.wanted:
                backward += direction.backward()
        return in_turn(forward), in_turn(backward)


def _take_lengths(call: tl.Call) -> None:
    call.scratch["lengths"][...] = checked_lengths(call)


def _zero_padding(call: tl.Call) -> None:
    """Copy the input, with zeros past the end of each sequence.

    Padding may be NaN, which even a gradient of zero would pass on to the input weights.
    """
    unpadded = call.scratch["unpadded"]
    unpadded[...] = call.input
    unpadded[np.arange(unpadded.shape[1]) >= call.scratch["lengths"][:, None]] = 0


class RNN(Recurrent):
    """The simple cell."""

    step = cells.RNN

    @property
    def functions(self) -> tuple[tl.Activation, ...]:
        return (self.original.activation,)


class LSTM(Recurrent):
    """The LSTM cell."""

    step = cells.LSTM


class GRU(Recurrent):
    """The GRU cell, in either form."""

    @property
    def step(self) -> cells.CellStep:
        return cells.GRU if self.original.reset_after else cells.GRU_RESET_FIRST
