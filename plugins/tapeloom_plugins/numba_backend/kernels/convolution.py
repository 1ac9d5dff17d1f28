"""Convolution, one image at a time, so that its unfolded windows stay in cache.

The unfolded matrix has a last row of ones, which makes the bias one more column of the weights.
"""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.convolution import layers
from tapeloom_plugins.convolution.window import Window, overlaps
from tapeloom_plugins.numba_backend.blocks.compiling import inlined
from tapeloom_plugins.numba_backend.blocks.memory import (
    add_run,
    address,
    clear,
    copy_run,
    read,
    read_index,
    write,
)
from tapeloom_plugins.numba_backend.blocks.products import multiply
from tapeloom_plugins.numba_backend.blocks.programs import at_once, in_turn, kernel
from tapeloom_plugins.numba_backend.blocks.threads import split
from tapeloom_plugins.numba_backend.kernels.base import Kernel

# Past these, one image is too little work for each pass over the weights, and BLAS wins.
_FEWEST_POSITIONS = 32
_MOST_WEIGHTS = 1 << 18


@functools.lru_cache(maxsize=64)
def _runs(window: Window) -> tl.Array:
    """List, along the last axis, (place among a channel's windows, place in the image, length)."""
    image, positions = (
        np.arange(math.prod(shape)).reshape(shape)
        for shape in ([axis.size for axis in window], [axis.positions for axis in window])
    )
    runs = [np.empty((0, 3))]
    for tap, (targets, sources) in enumerate(overlaps(window)):
        if (places := positions[targets]).size:
            columns = (
                places[..., 0] + tap * positions.size,
                image[sources][..., 0],
                places.shape[-1],
            )
            runs.append(np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, 3))
    return np.concatenate(runs).astype(np.int32)


class _Job(NamedTuple):
    images: int
    channels: int
    filters: int
    plane: int  # Elements in a channel of the image.
    positions: int
    taps: int
    step: int
    runs: int
    run_count: int
    inputs: int
    responses: int  # The output, or its gradient.
    weights: int
    unfolded: int
    spread: int = 0
    input_gradients: int = 0
    weight_gradients: int = 0  # Transposed, with the bias's as a last row.


@inlined
def _start_unfolding(job: _Job) -> None:
    """Write what is the same for every image: zeros for padding, and the row of ones."""
    size = job.channels * job.taps * job.positions
    clear(job.unfolded, size)
    for position in range(job.positions):
        write(job.unfolded + size + position, 1.0)


@inlined
def _unfold(job: _Job, image: int) -> None:
    for run in range(job.runs, job.runs + 3 * job.run_count, 3):
        target, length = job.unfolded + read_index(run), read_index(run + 2)
        source = job.inputs + image * job.channels * job.plane + read_index(run + 1)
        for _ in range(job.channels):
            if job.step == 1:
                copy_run(source, target, length)
            else:
                for at in range(length):
                    write(target + at, read(source + at * job.step))
            source, target = source + job.plane, target + job.taps * job.positions


@inlined
def _fold(job: _Job, image: int) -> None:
    gradient = job.input_gradients + image * job.channels * job.plane
    clear(gradient, job.channels * job.plane)
    # Channels are innermost so that no sum waits for the store before it.
    for run in range(job.runs, job.runs + 3 * job.run_count, 3):
        source, target = job.spread + read_index(run), gradient + read_index(run + 1)
        length = read_index(run + 2)
        for _ in range(job.channels):
            if job.step == 1:
                add_run(source, target, length)
            else:
                for at in range(length):
                    write(target + at * job.step, read(target + at * job.step) + read(source + at))
            source, target = source + job.taps * job.positions, target + job.plane


@kernel
def _forward(job: _Job) -> None:
    depth, width = job.channels * job.taps + 1, job.positions
    _start_unfolding(job)
    for image in range(job.images):
        _unfold(job, image)
        response = job.responses + image * job.filters * width
        multiply(
            job.filters,
            width,
            depth,
            job.weights,
            depth,
            1,
            job.unfolded,
            width,
            1,
            response,
            width,
            0,
            0,
        )


@kernel
def _backward(job: _Job) -> None:
    rows, width, filters = (
        job.channels * job.taps,
        job.positions,
        job.filters,
    )
    if job.weight_gradients:
        _start_unfolding(job)
    for image in range(job.images):
        error, total = job.responses + image * filters * width, job.weight_gradients
        if total:
            _unfold(job, image)
            start = total if image else 0
            multiply(
                rows + 1,
                filters,
                width,
                job.unfolded,
                width,
                1,
                error,
                1,
                width,
                total,
                filters,
                start,
                filters,
            )
        if job.input_gradients:
            multiply(
                rows,
                width,
                filters,
                job.weights,
                1,
                rows + 1,
                error,
                width,
                1,
                job.spread,
                width,
                0,
                0,
            )
            _fold(job, image)


@attrs.frozen(eq=False)
class Conv(Kernel[layers.Conv]):
    """Ungrouped convolution over any number of axes."""

    def accepts(self, site: tl.Site) -> bool:
        wide = math.prod(site.outputs[0].shape[2:]) >= _FEWEST_POSITIONS
        return (
            self.original.groups == 1 and wide and site.parameters["weight"].size <= _MOST_WEIGHTS
        )

    def _parts(self, site: tl.Site) -> list[slice]:
        depth = math.prod(site.parameters["weight"].shape[1:])
        # Unfolding and storing cost about as much as a depth of 16.
        return split(site.inputs[0].shape[0], site.outputs[0].size * (depth + 16), self.threads)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        filters, *rest = site.parameters["weight"].shape
        parts, rows = len(self._parts(site)), math.prod(rest) + 1
        unfolded = parts, rows, math.prod(site.outputs[0].shape[2:])
        return {
            "weights": tl.Scratch((filters, rows)),
            "unfolded": tl.Scratch(unfolded, "forward"),
            "unfolded_again": tl.Scratch(unfolded, "backward"),
            "spread": tl.Scratch(unfolded, "backward"),
            "sums": tl.Scratch((parts, rows, filters), "backward"),
        }

    def prepare(self, call: tl.Call) -> Passes:
        window, scratch = self.original.window(call.site.inputs[0]), call.scratch
        weights, gradients, runs = scratch["weights"], call.parameter_gradients, _runs(window)
        parts, x = list(enumerate(self._parts(call.site))), call.input

        def job(
            part: int, rows: slice, responses: tl.Array, unfolded: tl.Array, **others: Any
        ) -> _Job:
            return _Job(
                len(x[rows]), x.shape[1], len(weights), x[0, 0].size, unfolded.shape[2],
                call.parameters["weight"][0, 0].size, window[-1].stride, address(runs), len(runs),
                address(x[rows]), address(responses[rows]), address(weights), address(unfolded[part]), **others,
            )  # fmt: skip

        def gather_weights() -> None:
            weights[:, :-1] = call.parameters["weight"].reshape(len(weights), -1)
            weights[:, -1] = call.parameters.get("bias", 0)

        def scatter_gradients() -> None:
            total = scratch["sums"].sum(axis=0)
            for role, gradient in gradients.items():
                gradient[...] = (
                    total[-1] if role == "bias" else total[:-1].T.reshape(gradient.shape)
                )

        jobs = [job(part, rows, call.output, scratch["unfolded"]) for part, rows in parts]
        forward = in_turn([gather_weights, at_once(_forward(job, runs) for job in jobs)])
        if not call.site.wanted:
            return forward, forward
        jobs = [
            job(
                part, rows, call.output_gradient, scratch["unfolded_again"],
                spread=address(scratch["spread"][part]),
                input_gradients=0 if call.input_gradient is None else address(call.input_gradient[rows]),
                weight_gradients=address(scratch["sums"][part]) if gradients else 0,
            )
            for part, rows in parts
        ]  # fmt: skip
        return forward, in_turn([at_once(list(map(_backward, jobs))), scatter_gradients])
