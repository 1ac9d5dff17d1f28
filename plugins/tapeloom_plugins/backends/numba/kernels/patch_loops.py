"""Convolution with the channels in the vector lanes, as matrix products over many images' patches.

A *patch* is a part of the images and the part of the responses that it gives. Each side's patch
is turned into a row of one matrix for each of some *points*, and at each point the responses'
matrix is the images' times one of weights. The way back is the adjoint of each step, so one loop
serves both passes of the plain and the transposed layer.
"""

from typing import NamedTuple

from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import clear, read, read_index, write
from tapeloom_plugins.backends.numba.blocks.pixels import transpose
from tapeloom_plugins.backends.numba.blocks.products import PACKED, multiply, pack
from tapeloom_plugins.backends.numba.blocks.programs import kernel


class Side(NamedTuple):
    """The images or the responses. An address of 0 leaves out the work that would need it."""

    channels: int
    plane: int
    size: int  # Floats in a sample's pixels, with padding.
    width: int  # Floats in a row of a matrix.
    places: int  # The offset of each real pixel.
    origins: int  # That of each patch of a group of samples.
    matrices: int
    source: int  # The array to read.
    read_pixels: int
    gather: int  # The formula that fills a patch's rows.
    target: int  # The array to fill.
    written_pixels: int
    scatter: int  # The formula that adds a patch's rows to the pixels.


class Job(NamedTuple):
    """One thread's share of a batch."""

    samples: int
    group: int  # Samples that are turned into pixels at a time.
    patches: int  # In a sample.
    rows: int  # Patches that are multiplied at a time.
    room: int  # Rows from one point's matrix to the next.
    points: int
    images: Side
    responses: Side
    weights: int  # For the product that gives the target's matrices.
    strides: tuple[int, int, int]  # Theirs, by point, row and column.
    error_source: int = 0  # The source that is the gradient of the layer's output.
    bias: int = 0
    finish: int = 0  # This and the following are as in `convolution_loops`.
    outputs: int = 0
    errors: int = 0
    chain: int = 0
    weight_sums: int = 0
    bias_sums: int = 0
    packed: int = 0


@inlined
def _load(job: Job, side: Side, first: int, count: int) -> None:
    channels, plane = side.channels, side.plane
    for sample in range(count if side.source else 0):
        offset = (first + sample) * channels * plane
        planes = side.source + offset
        if side.source == job.error_source:
            for channel in range(channels):
                at, total = channel * plane, job.bias_sums + channel
                output = job.outputs + offset + at
                part = apply(job.chain, plane, planes + at, output, job.errors + at, 0, 0)
                write(total, read(total) + part)
            planes = job.errors
        pixels = side.read_pixels + sample * side.size
        transpose(channels, plane, planes, plane, pixels, side.places, 1)
    if side.target:
        clear(side.written_pixels, count * side.size)


@inlined
def _store(job: Job, side: Side, first: int, count: int) -> None:
    channels, plane = side.channels, side.plane
    for sample in range(count if side.target else 0):
        planes = side.target + (first + sample) * channels * plane
        pixels = side.written_pixels + sample * side.size
        transpose(channels, plane, planes, plane, pixels, side.places, 0)
        for channel in range(channels if job.finish else 0):
            apply(job.finish, plane, planes + channel * plane, job.bias + channel, 0, 0, 0)


@inlined
def _each_patch(side: Side, formula: int, pixels: int, top: int, rows: int) -> None:
    for row in range(rows):
        patch = pixels + read_index(side.origins + top + row)
        apply(formula, side.channels, patch, side.matrices + row * side.width, 0, 0, 0)


@inlined
def _multiply(job: Job, top: int, rows: int) -> None:
    images, responses = job.images, job.responses
    for side in (images, responses):
        _each_patch(side, side.gather, side.read_pixels, top, rows if side.source else 0)
    given, wanted = (responses, images) if images.target else (images, responses)
    depth, filters = images.width, responses.width
    for point in range(job.points):
        row = point * job.room
        if job.weight_sums:
            total = job.weight_sums + point * (depth | 1) * filters
            pack(
                rows,
                filters,
                0,
                filters,
                responses.matrices + row * filters,
                filters,
                1,
                job.packed,
            )
            multiply(
                depth, filters, rows, images.matrices + row * depth, 1, depth,
                job.packed, PACKED, PACKED, total, filters, total, filters,
            )  # fmt: skip
        if wanted.target:
            multiply(
                rows, wanted.width, given.width, given.matrices + row * given.width, given.width, 1,
                job.weights + point * job.strides[0], job.strides[1], job.strides[2],
                wanted.matrices + row * wanted.width, wanted.width, 0, 0,
            )  # fmt: skip
    _each_patch(wanted, wanted.scatter, wanted.written_pixels, top, rows if wanted.target else 0)


@kernel
def run(job: Job) -> None:
    """Fill the one target from the other side's source, and the sums from both sources."""
    sides = job.images, job.responses
    for side in sides:
        clear(side.read_pixels, job.group * side.size if side.source else 0)
        if side.source and side.source == job.error_source:
            clear(job.bias_sums, side.channels)
    if job.weight_sums:
        clear(job.weight_sums, job.points * (job.images.width | 1) * job.responses.width)
    for first in range(0, job.samples, job.group):
        count = min(job.group, job.samples - first)
        for side in sides:
            _load(job, side, first, count)
        for top in range(0, count * job.patches, job.rows):
            _multiply(job, top, min(job.rows, count * job.patches - top))
        for side in sides:
            _store(job, side, first, count)


class Turning(NamedTuple):
    """The arguments of `transpose`, for whole planes."""

    channels: int
    plane: int
    planes: int
    pixels: int
    places: int
    to_pixels: int


@kernel
def turn(job: Turning) -> None:
    """Transpose the weights or their gradients."""
    transpose(job.channels, job.plane, job.planes, job.plane, job.pixels, job.places, job.to_pixels)
