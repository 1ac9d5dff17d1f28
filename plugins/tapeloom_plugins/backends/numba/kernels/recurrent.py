"""The kernel of any forward-only cell. It requests the buffers, and `directions` fills them."""

import functools

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.products import packed_size
from tapeloom_plugins.backends.numba.blocks.programs import Work, in_turn
from tapeloom_plugins.backends.numba.blocks.rows import zero
from tapeloom_plugins.backends.numba.compiler.binding import padded
from tapeloom_plugins.backends.numba.compiler.lines import Product
from tapeloom_plugins.backends.numba.kernels.base import Kernel, rows_of
from tapeloom_plugins.backends.numba.kernels.cells import CompiledCell
from tapeloom_plugins.backends.numba.kernels.directions import Direction, row_parts
from tapeloom_plugins.formulas.contracts import checked_lengths


@attrs.frozen(eq=False)
class Recurrent(Kernel[tl.Cell]):
    """The kernel of a cell. If fusion gave it a parameter `embedding`, its input is token ids.

    Multiplying the embedding by the input weights first gives a table of input products, which
    costs a row for each token in the vocabulary and not for each one in the batch.
    """

    compiled: CompiledCell

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        cell, plan, (batch, time) = self.original, self.compiled.plan, site.inputs[0].shape[:2]
        units, width, table = cell.units, cell.gates * cell.units, site.parameters.get("embedding")
        record_size = plan.record_size if site.wanted else 0 if table else width
        parts = len(row_parts(cell, batch, time, self.threads))
        requests = {
            "unused": tl.Scratch((batch, 1, units), "forward"),
            "no_error": tl.Scratch((1, 1, units), "backward"),
            "skipped": tl.Scratch((1,), "backward"),
            "sums": tl.Scratch((parts, padded(plan.sums_size)), "backward"),
        }
        for name, each in (("forward", plan.forward), ("backward", plan.backward)):
            matrices = [step.matrix for step in each.steps if isinstance(step, Product)]
            packed = sum(packed_size(matrix.depth, matrix.columns) for matrix in matrices)
            for buffer, shape in (
                ("work", (batch, padded(each.work_size))),
                ("spare", (parts, padded(each.spare_size))),
                ("packed", (packed * (time > 1),)),  # One step does not repay packing.
            ):
                requests[f"{name} {buffer}"] = tl.Scratch(shape, name)  # type: ignore[arg-type]
        for suffix in cell.directions:
            requests["records" + suffix] = tl.Scratch((batch, time, padded(record_size)))
            requests |= self.compiled.preludes[suffix].scratch()
        if table:
            requests["table"] = tl.Scratch((table.shape[0], width), "forward")
            requests["table_gradient"] = tl.Scratch((table.shape[0], width), "backward")
        if len(site.inputs) > 1 and site.inputs[1] is not None:
            requests["lengths"] = tl.Scratch((batch,), dtype="int64")
            if not table:
                requests["unpadded"] = tl.Scratch(site.inputs[0].shape, "backward")
        if cell.by_role(site.inputs).resets is not None:
            requests["restart"] = tl.Scratch((batch, len(cell.states) * units))
            for suffix in cell.directions:
                requests["resets" + suffix] = tl.Scratch((batch, time), dtype="int64")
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
        if self.compiled.reads_input and call.input_gradient is not None:
            backward.append(zero(rows_of(call.input_gradient)))
        for suffix in self.original.directions:
            direction = Direction(
                self.original, self.compiled, call, suffix, self.threads, self.mixed
            )
            forward += direction.forward()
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
