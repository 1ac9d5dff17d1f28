"""Convolution as matrix products on a grid, one image at a time so that it stays in cache.

The windows are never copied out into a matrix, as im2col does.
Instead, a table tells each step of a product where its two operands start.

Each group of channels of each image counts as a *sample*, and uses its own group's weights. A
*pointwise* convolution, whose window is one element, needs no grid.
"""

from typing import NamedTuple

from tapeloom_plugins.backends.numba.blocks.compiling import inlined, routine
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import (
    clear,
    copy_alternate,
    copy_run,
    read,
    read_index,
    write,
)
from tapeloom_plugins.backends.numba.blocks.products import PACKED, multiply, pack, tile_rows
from tapeloom_plugins.backends.numba.blocks.programs import kernel
from tapeloom_plugins.backends.numba.blocks.target import PANEL
from tapeloom_plugins.backends.numba.blocks.tiles import listed_sums, tile_of

_listed_tile = tile_of(listed_sums)


class Side(NamedTuple):
    """One side of a convolution: the images that go in, or the responses that come out.

    It gives their array, and the runs of elements to copy between that and a buffer of grids.
    """

    channels: int
    array: int
    plane: int  # Elements in a channel of the array.
    step: int  # Between a run's elements in the array.
    grids: int
    grid: int  # Elements in a channel of the buffer.
    runs: int
    run_count: int


class Job(NamedTuple):
    """One thread's share of a batch. An address of 0 leaves out the work that would need it."""

    samples: int
    first_group: int
    groups: int
    images: Side
    responses: Side  # Or, going back, their gradients.
    is_pointwise: int
    span: int
    taps: int
    weights: int
    table: int
    bias: int = 0
    finish: int = 0  # The formula that adds a bias to a row, and applies the activation.
    outputs: int = 0  # The responses, where the activation's slope is found from them.
    errors: int = 0  # Room for one sample's gradients before the activation.
    chain: int = 0  # The formula that fills a row of those, and returns its sum.
    weight_sums: int = 0  # As (group, tap, channel, filter).
    bias_sums: int = 0
    packed: int = 0
    dot: int = 0  # A formula that sums the products of two rows, to use in place of matrices.
    gradients: int = 0  # Those of the images.
    gradient_grids: int = 0
    has_gaps: int = 0  # Whether there are elements that no window reads.
    steps: int = 0  # The table for the images' gradients.
    phases: int = 0  # Rows of (first place, places, first step in that table, steps).
    phase_count: int = 0


@inlined
def _move(side: Side, array: int, grids: int, onto_grids: bool) -> None:
    step, grid, plane = side.step, side.grid, side.plane
    first, end = side.runs, side.runs + 3 * side.run_count
    for _ in range(side.channels):
        for run in range(first, end, 3):
            on_grid, in_array = grids + read_index(run), array + read_index(run + 1)
            length = read_index(run + 2)
            if step == 1:
                source, target = (in_array, on_grid) if onto_grids else (on_grid, in_array)
                copy_run(source, target, length)
            elif onto_grids and step == 2:
                copy_alternate(in_array, on_grid, length)
            elif onto_grids:
                for at in range(length):
                    write(on_grid + at, read(in_array + at * step))
            else:
                for at in range(length):
                    write(in_array + at * step, read(on_grid + at))
        grids, array = grids + grid, array + plane


@inlined
def _offset(side: Side, sample: int) -> int:
    return sample * side.channels * side.plane


@routine
def multiply_listed(
    rows: int, columns: int, depth: int, a: int, a_row: int, table: int, b: int, c: int, c_row: int
) -> None:
    """Set c = a·b. Up to a vector is read past the end of each row of b."""
    for column in range(0, columns, PANEL):
        row = 0
        while row < rows:
            count, target = tile_rows(rows - row), c + row * c_row + column
            _listed_tile(
                count, min(PANEL, columns - column), depth, a + row * a_row, a_row, table,
                b + column, target, c_row, 0, 0, 0, 0,
            )  # fmt: skip
            row += count


@inlined
def _finish(job: Job, group: int, rows: int, start: int, row_stride: int, width: int) -> None:
    for row in range(rows if job.finish else 0):
        apply(job.finish, width, start + row * row_stride, job.bias + group * rows + row, 0, 0, 0)


@kernel
def forward(job: Job) -> None:
    """Fill the responses."""
    images, responses, span = job.images, job.responses, job.span
    filters, depth = responses.channels, images.channels * job.taps
    if not job.is_pointwise:
        clear(images.grids, images.channels * images.grid)
    for sample in range(job.samples):
        group = (job.first_group + sample) % job.groups
        weights, image = (
            job.weights + group * filters * depth,
            images.array + _offset(images, sample),
        )
        output = responses.array + _offset(responses, sample)
        if job.is_pointwise:
            multiply(filters, span, depth, weights, depth, 1, image, span, 1, output, span, 0, 0)
            _finish(job, group, filters, output, span, span)
            continue
        _move(images, image, images.grids, True)
        multiply_listed(
            filters, span, depth, weights, depth, job.table,
            images.grids, responses.grids, responses.grid,
        )  # fmt: skip
        _finish(job, group, filters, responses.grids, responses.grid, span)
        _move(responses, output, responses.grids, False)


@inlined
def _add_weight_gradients(job: Job, sample: int, group: int, errors: int) -> None:
    images, filters, error_row = job.images, job.responses.channels, job.responses.grid
    image = images.array + _offset(images, sample)
    if not job.is_pointwise:
        _move(images, image, images.grids, True)
        image = images.grids
    if not job.dot:
        pack(job.span, filters, 0, filters, errors, 1, error_row, job.packed)
    for tap in range(job.taps):
        shifted = image + read_index(job.table + 2 * tap + 1)
        total = job.weight_sums + (group * job.taps + tap) * filters * images.channels
        if not job.dot:
            multiply(
                images.channels, filters, job.span, shifted, images.grid, 1,
                job.packed, PACKED, PACKED, total, filters, total, filters,
            )  # fmt: skip
            continue
        for row in range(shifted, shifted + images.channels * images.grid, images.grid):
            for error in range(errors, errors + filters * error_row, error_row):
                write(total, read(total) + apply(job.dot, job.span, row, error, 0, 0, 0))
                total += 1


@inlined
def _fill_image_gradients(job: Job, sample: int, group: int, errors: int) -> None:
    """Fill one sample's gradients, each phase from the taps that read it."""
    images, filters, span = job.images, job.responses.channels, job.span
    channels, gradient = images.channels, job.gradients + _offset(images, sample)
    weights = job.weights + group * filters * channels * job.taps
    if job.is_pointwise:
        multiply(
            channels, span, filters, weights, 1, channels, errors, span, 1, gradient, span, 0, 0
        )
    else:
        for phase in range(job.phases, job.phases + 4 * job.phase_count, 4):
            multiply_listed(
                channels, read_index(phase + 1), read_index(phase + 3),
                weights, job.taps, job.steps + 2 * read_index(phase + 2),
                errors, job.gradient_grids + read_index(phase), images.grid,
            )  # fmt: skip
        if job.has_gaps:
            clear(gradient, channels * images.plane)
        _move(images, gradient, job.gradient_grids, False)
    _finish(job, group, channels, gradient, images.plane, images.plane)


@kernel
def backward(job: Job) -> None:
    """Fill the gradients. That of the images is also the forward pass of a transposed layer."""
    images, responses, filters = job.images, job.responses, job.responses.channels
    if not job.is_pointwise:
        margin = responses.grid - job.span
        clear(images.grids, images.channels * images.grid)
        clear(responses.grids - margin, margin + filters * responses.grid)
    if job.weight_sums:
        clear(job.weight_sums, job.groups * job.taps * images.channels * filters)
    if job.chain:
        clear(job.bias_sums, job.groups * filters)
    for sample in range(job.samples):
        group, offset = (job.first_group + sample) % job.groups, _offset(responses, sample)
        errors = responses.array + offset
        if job.chain:
            for row in range(filters):
                at, total = row * responses.plane, job.bias_sums + group * filters + row
                output, target = job.outputs + offset + at, job.errors + at
                part = apply(job.chain, responses.plane, errors + at, output, target, 0, 0)
                write(total, read(total) + part)
            errors = job.errors
        if not job.is_pointwise:
            _move(responses, errors, responses.grids, True)
            errors = responses.grids
        if job.weight_sums:
            _add_weight_gradients(job, sample, group, errors)
        if job.gradients:
            _fill_image_gradients(job, sample, group, errors)
