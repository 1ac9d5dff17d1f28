"""The max pooling kernel."""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, clear, read, read_index, write
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, kernel
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels.base import Kernel
from tapeloom_plugins.layers.convolution.window import Window, overlaps
from tapeloom_plugins.layers.pooling import layers

_MOST_TAPS = 64  # The formula is unrolled over them.


@functools.lru_cache(maxsize=16)
def _places(window: Window) -> tl.Array:
    """Return the index within one channel that each tap of each window reads.

    A tap is one position within a window. One that falls in the padding gets the index of a real
    element of its window, which cannot change the maximum.
    """
    shape, taps = [axis.size for axis in window], overlaps(window)
    image = np.arange(math.prod(shape)).reshape(shape)
    places = np.full((len(taps), *(axis.positions for axis in window)), image.size, np.int32)
    for tap, (targets, sources) in zip(places, taps, strict=True):
        tap[targets] = image[sources]
    return np.where(places < image.size, places, places.min(axis=0)).reshape(len(taps), -1)


def _largest(taps: int, image: Row, places: Row, pooled: Row, winners: Row) -> None:
    winner = places[0]
    best = image.at(winner)
    for tap in range(1, taps):
        value = image.at(places[tap])
        wins = (value > best) | (value != value)
        best, winner = np.where(wins, value, best), np.where(wins, places[tap], winner)
    pooled[0], winners[0] = best, winner


class Job(NamedTuple):
    """One thread's planes. A plane is one channel of one sample."""

    planes: int = 0
    plane: int = 0
    positions: int = 0
    formula: int = 0
    places: int = 0
    images: int = 0  # The input, or its gradient.
    pooled: int = 0  # The output, or its gradient.
    winners: int = 0


@inlined
def pool_plane(job: Job, index: int, image: int) -> None:
    """Fill one plane of the output from `image`."""
    at = index * job.positions
    apply(job.formula, job.positions, image, job.places, job.pooled + at, job.winners + at, 0)


@inlined
def spread_plane(job: Job, index: int, image: int) -> None:
    """Fill `image` with the gradient that one plane of the output passes back."""
    pooled, winners = job.pooled, job.winners
    clear(image, job.plane)
    for at in range(index * job.positions, (index + 1) * job.positions):
        target = image + read_index(winners + at)
        write(target, read(target) + read(pooled + at))


@kernel
def _forward(job: Job) -> None:
    for index in range(job.planes):
        pool_plane(job, index, job.images + index * job.plane)


@kernel
def _backward(job: Job) -> None:
    for index in range(job.planes):
        spread_plane(job, index, job.images + index * job.plane)


@attrs.frozen(eq=False)
class MaxPool(Kernel[layers.MaxPool]):
    """Max pooling that records where each maximum was, so the backward pass needs no input."""

    backward_reads = ()

    def accepts(self, site: tl.Site) -> bool:
        window, plane = self.original.window(site.inputs[0]), math.prod(site.inputs[0].shape[2:])
        few = math.prod(axis.kernel for axis in window) <= _MOST_TAPS
        return few and bool(_places(window).max() < plane)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"winners": tl.Scratch(site.outputs[0].shape, dtype="int32")}

    def job(self, call: tl.Call, rows: slice, images: tl.Array, pooled: tl.Array) -> Job:
        """Return the job for some samples. `images` starts at the first of them."""
        # As scratch, the table outlives its cache.
        window = self.original.window(call.site.inputs[0])
        places = call.scratch.setdefault("places", _places(window))
        return Job(
            planes=(rows.stop - rows.start) * call.input.shape[1],
            plane=call.input[0, 0].size,
            positions=places.shape[1],
            formula=compiled(_largest, len(places)),
            places=address(places),
            images=address(images),
            pooled=address(pooled[rows]),
            winners=address(call.scratch["winners"][rows]),
        )

    def prepare(self, call: tl.Call) -> Passes:
        taps = math.prod(axis.kernel for axis in self.original.window(call.site.inputs[0]))
        parts = split(len(call.input), ELEMENT_COST * call.output.size * taps, self.threads)

        def run(loop: Any, images: tl.Array, pooled: tl.Array) -> Program:
            return at_once(loop(self.job(call, rows, images[rows], pooled)) for rows in parts)

        forward = run(_forward, call.input, call.output)
        if call.input_gradient is None:
            return forward, forward
        return forward, run(_backward, call.input_gradient, call.output_gradient)
