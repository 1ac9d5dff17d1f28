"""The max pooling kernel."""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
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


class _Job(NamedTuple):
    planes: int
    plane: int
    positions: int
    formula: int
    places: int
    images: int  # The input, or its gradient.
    pooled: int  # The output, or its gradient.
    winners: int


@kernel
def _forward(job: _Job) -> None:
    for plane in range(job.planes):
        image, at = job.images + plane * job.plane, plane * job.positions
        apply(job.formula, job.positions, image, job.places, job.pooled + at, job.winners + at, 0)


@kernel
def _backward(job: _Job) -> None:
    pooled, winners = job.pooled, job.winners
    for plane in range(job.planes):
        image = job.images + plane * job.plane
        clear(image, job.plane)
        for at in range(plane * job.positions, (plane + 1) * job.positions):
            target = image + read_index(winners + at)
            write(target, read(target) + read(pooled + at))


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

    def prepare(self, call: tl.Call) -> Passes:
        places = _places(self.original.window(call.site.inputs[0]))
        (batch, channels), (taps, positions) = call.input.shape[:2], places.shape

        def run(loop: Any, images: tl.Array, pooled: tl.Array) -> Program:
            jobs = (
                _Job(
                    planes=(rows.stop - rows.start) * channels,
                    plane=images[0, 0].size,
                    positions=positions,
                    formula=compiled(_largest, taps),
                    places=address(places),
                    images=address(images[rows]),
                    pooled=address(pooled[rows]),
                    winners=address(call.scratch["winners"][rows]),
                )
                for rows in split(batch, ELEMENT_COST * pooled.size * taps, self.threads)
            )
            return at_once(loop(job, places) for job in jobs)

        forward = run(_forward, call.input, call.output)
        if call.input_gradient is None:
            return forward, forward
        return forward, run(_backward, call.input_gradient, call.output_gradient)
