"""Max pooling."""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.convolution.window import Window, overlaps
from tapeloom_plugins.numba_backend.blocks.memory import (
    address,
    clear,
    read,
    read_index,
    write,
    write_index,
)
from tapeloom_plugins.numba_backend.blocks.programs import Work, at_once, kernel
from tapeloom_plugins.numba_backend.blocks.threads import split
from tapeloom_plugins.numba_backend.kernels.base import Kernel
from tapeloom_plugins.pooling import layers


@functools.lru_cache(maxsize=16)
def _places(window: Window) -> tl.Array:
    """List where in a plane each position's taps read. One in the padding repeats a real one."""
    image = np.arange(math.prod(axis.size for axis in window)).reshape(
        [axis.size for axis in window]
    )
    taps = overlaps(window)
    places = np.full((len(taps), *(axis.positions for axis in window)), image.size, np.int32)
    for tap, (targets, sources) in zip(places, taps, strict=True):
        tap[targets] = image[sources]
    places = np.where(places < image.size, places, places.min(axis=0))
    return np.ascontiguousarray(places.reshape(len(taps), -1).T)


class _Job(NamedTuple):
    planes: int
    plane: int
    positions: int
    taps: int
    places: int
    images: int  # The input, or its gradient.
    pooled: int  # The output, or its gradient.
    winners: int


@kernel
def _forward(job: _Job) -> None:
    for plane in range(job.planes):
        image = job.images + plane * job.plane
        for position in range(job.positions):
            places = job.places + position * job.taps
            winner = read_index(places)
            best = read(image + winner)
            for tap in range(1, job.taps):
                place = read_index(places + tap)
                value = read(image + place)
                wins = (value > best) | (value != value)
                winner += (place - winner) * wins  # A branch here would often be mispredicted.
                best = read(image + winner)
            write(job.pooled + plane * job.positions + position, best)
            write_index(job.winners + plane * job.positions + position, winner)


@kernel
def _backward(job: _Job) -> None:
    for plane in range(job.planes):
        image = job.images + plane * job.plane
        clear(image, job.plane)
        for at in range(plane * job.positions, (plane + 1) * job.positions):
            target = image + read_index(job.winners + at)
            write(target, read(target) + read(job.pooled + at))


@attrs.frozen(eq=False)
class MaxPool(Kernel[layers.MaxPool]):
    """Notes each window's winner, so that the input need not be kept."""

    backward_reads = ()

    def accepts(self, site: tl.Site) -> bool:
        places = _places(self.original.window(site.inputs[0]))
        return bool(places.max() < math.prod(site.inputs[0].shape[2:]))

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"winners": tl.Scratch(site.outputs[0].shape, dtype="int32")}

    def prepare(self, call: tl.Call) -> Passes:
        places = _places(self.original.window(call.site.inputs[0]))
        batch, channels = call.input.shape[:2]

        def run(loop: Any, images: tl.Array, pooled: tl.Array) -> Work:
            arrays = images, pooled, call.scratch["winners"]
            jobs = [
                _Job(
                    len(images[rows]) * channels, images[0, 0].size, *places.shape,
                    address(places), *(address(array[rows]) for array in arrays),
                )
                for rows in split(batch, 32 * pooled.size * places.shape[1], self.threads)
            ]  # fmt: skip
            return at_once(loop(job, places) for job in jobs)

        forward = run(_forward, call.input, call.output)
        if call.input_gradient is None:
            return forward, forward
        return forward, run(_backward, call.input_gradient, call.output_gradient)
