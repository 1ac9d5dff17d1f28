"""Convolution as matrix products on a grid, one image at a time so that it stays in cache.

The windows are never copied out into a matrix, as im2col does.
Instead, a table tells each step of a product where its two operands start.

Each group of channels of each image counts as a *sample*, and uses its own group's weights.
"""

from typing import NamedTuple

from tapeloom_plugins.backends.numba.blocks.compiling import inlined, routine
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import clear, copy_run, read, read_index, write
from tapeloom_plugins.backends.numba.blocks.products import PACKED, multiply, pack, tile_rows
from tapeloom_plugins.backends.numba.blocks.programs import kernel
from tapeloom_plugins.backends.numba.blocks.target import PANEL
from tapeloom_plugins.backends.numba.blocks.tiles import listed_tile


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
    """One thread's share of a batch. Each of the three loops reads only the fields it needs."""

    samples: int
    first_group: int
    groups: int
    images: Side  # Or the images' gradients.
    responses: Side  # Or the responses' gradients.
    span: int
    taps: int
    weights: int
    bias: int
    formula: int
    table: int
    phases: int = 0  # Rows of (first place, places, first step in the table, steps).
    phase_count: int = 0
    packed: int = 0
    dot: int = 0  # A formula that sums the products of two rows, to use in place of matrices.


@inlined
def _move(side: Side, sample: int, onto_grids: bool) -> None:
    step, grid, plane = side.step, side.grid, side.plane
    for run in range(side.runs, side.runs + 3 * side.run_count, 3):
        on_grid, length = side.grids + read_index(run), read_index(run + 2)
        in_array = side.array + sample * side.channels * plane + read_index(run + 1)
        for _ in range(side.channels):
            if step == 1:
                source, target = (in_array, on_grid) if onto_grids else (on_grid, in_array)
                copy_run(source, target, length)
            elif onto_grids:
                for at in range(length):
                    write(on_grid + at, read(in_array + at * step))
            else:
                for at in range(length):
                    write(in_array + at * step, read(on_grid + at))
            on_grid, in_array = on_grid + grid, in_array + plane


@inlined
def _filters_before(job: Job, sample: int) -> int:
    """Return how many filters belong to the groups before a sample's."""
    return (job.first_group + sample) % job.groups * job.responses.channels


@routine
def multiply_listed(
    rows: int, columns: int, depth: int, a: int, a_row: int, table: int,
    b: int, c: int, c_row: int, adding: int,
) -> None:  # fmt: skip
    """Set c to a·b or add that to it. Up to a vector is read past the end of each row of b."""
    for column in range(0, columns, PANEL):
        row = 0
        while row < rows:
            count, target = tile_rows(rows - row), c + row * c_row + column
            listed_tile(
                count, min(PANEL, columns - column), depth, a + row * a_row, a_row, table,
                b + column, target, c_row, target if adding else 0, c_row, target, 0,
            )  # fmt: skip
            row += count


@kernel
def forward(job: Job) -> None:
    """Fill the responses. The formula fills a row with a bias."""
    images, responses, depth = job.images, job.responses, job.images.channels * job.taps
    clear(images.grids, images.channels * images.grid)
    for sample in range(job.samples):
        _move(images, sample, True)
        first = _filters_before(job, sample)
        for channel in range(responses.channels if job.bias else 0):
            row = responses.grids + channel * responses.grid
            apply(job.formula, job.span, job.bias + first + channel, row, 0, 0, 0)
        multiply_listed(
            responses.channels, job.span, depth, job.weights + first * depth, depth, job.table,
            images.grids, responses.grids, responses.grid, job.bias,
        )  # fmt: skip
        _move(responses, sample, False)


@kernel
def weight_gradients(job: Job) -> None:
    """Fill `weights`, as (group, tap, channel, filter), and `bias`. The formula sums a row."""
    images, errors, filters = job.images, job.responses, job.responses.channels
    clear(images.grids, images.channels * images.grid)
    clear(errors.grids, filters * errors.grid)
    clear(job.weights, job.groups * job.taps * images.channels * filters)
    clear(job.bias, job.groups * filters)
    for sample in range(job.samples):
        _move(images, sample, True)
        _move(errors, sample, True)
        first = _filters_before(job, sample)
        if not job.dot:
            pack(job.span, filters, 0, filters, errors.grids, 1, errors.grid, job.packed)
        for tap in range(job.taps):
            shifted = images.grids + read_index(job.table + 2 * tap + 1)
            total = job.weights + (first * job.taps + tap * filters) * images.channels
            if job.dot:
                for pair in range(images.channels * filters):
                    image = shifted + pair // filters * images.grid
                    error = errors.grids + pair % filters * errors.grid
                    part = apply(job.dot, job.span, image, error, 0, 0, 0)
                    write(total + pair, read(total + pair) + part)
            else:
                multiply(
                    images.channels, filters, job.span, shifted, images.grid, 1,
                    job.packed, PACKED, PACKED, total, filters, total, filters,
                )  # fmt: skip
        for channel in range(filters):
            row = errors.grids + channel * errors.grid
            bias = job.bias + first + channel
            write(bias, read(bias) + apply(job.formula, job.span, row, 0, 0, 0, 0))


@kernel
def image_gradients(job: Job) -> None:
    """Fill the images' gradients, each phase from the taps that read it."""
    gradients, errors = job.images, job.responses
    margin, size = errors.grid - job.span, gradients.channels * gradients.plane
    clear(errors.grids - margin, margin + errors.channels * errors.grid)
    for sample in range(job.samples):
        _move(errors, sample, True)
        weights = job.weights + _filters_before(job, sample) * gradients.channels * job.taps
        for phase in range(job.phases, job.phases + 4 * job.phase_count, 4):
            multiply_listed(
                gradients.channels, read_index(phase + 1), read_index(phase + 3),
                weights, job.taps, job.table + 2 * read_index(phase + 2),
                errors.grids, gradients.grids + read_index(phase), gradients.grid, 0,
            )  # fmt: skip
        clear(gradients.array + sample * size, size)  # For elements that no window reads.
        _move(gradients, sample, False)
