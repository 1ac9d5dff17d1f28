"""Laying an image out so that each tap of a window is one shift along flat memory.

A *tap* is one position within a window. The padded image is split into *phases*, each of the
elements whose indices are equal modulo the strides. Every phase is stored as a *grid*, and all the
grids have one shape.

Position q of the output, counted on that grid, then reads element
q + shift of one phase for each tap. The grid's rows are a little longer than the output's.
"""

import functools
import itertools
import math

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.convolution.window import Window


@attrs.frozen(eq=False)
class Grid:
    """Where a window's input and output lie on grids.

    A run is a stretch of elements to copy: (place on the grid, place in the array, length).

    Attributes:
        size: Elements in a phase.
        span: Elements from the first position of the output to the last.
        phases: Each tap's phase.
        shifts: Each tap's shift.
        image_runs: Where an image's channel lies in the phases, which follow one another.
        output_runs: Where an output's channel lies.
    """

    size: int
    span: int
    phases: tl.Array
    shifts: tl.Array
    image_runs: tl.Array
    output_runs: tl.Array

    @property
    def channel(self) -> int:
        """Elements in all the phases of a channel."""
        return self.size * (int(self.phases.max()) + 1)

    @property
    def offsets(self) -> tl.Array:
        """Where each tap starts to read within a channel."""
        return np.asarray(self.phases * self.size + self.shifts)


def _runs(places: tl.Array) -> tl.Array:
    """Describe the rows of a grid of places in an array, in which -1 marks padding."""
    rows = places.reshape(-1, places.shape[-1])
    numbers, firsts, lengths = np.arange(len(rows)), (rows >= 0).argmax(1), (rows >= 0).sum(1)
    runs = np.stack([numbers * rows.shape[1] + firsts, rows[numbers, firsts], lengths], axis=1)
    return np.array(runs[lengths > 0], np.int32)


def _places(shape: list[int], indices: list[tl.Array]) -> tl.Array:
    """Return the flat place in `shape` of each combination of indices, or -1 outside it."""
    mesh = np.meshgrid(*indices, indexing="ij")
    inside = np.all([(at >= 0) & (at < size) for at, size in zip(mesh, shape, strict=True)], axis=0)
    return np.where(inside, np.ravel_multi_index(mesh, shape, mode="clip"), -1)


@functools.lru_cache(maxsize=64)
def lay_out(window: Window) -> Grid:
    """Return the grid of a window."""
    shape = [axis.positions + (axis.span - 1) // axis.stride for axis in window]
    reaches = [range(0, axis.span, axis.dilation) for axis in window]
    shifts, remainders = np.divmod(list(itertools.product(*reaches)), [a.stride for a in window])
    kinds, phases = np.unique(remainders, axis=0, return_inverse=True)

    def phase(kind: tl.Array) -> tl.Array:
        axes = zip(window, shape, kind, strict=True)
        indices = [np.arange(size) * a.stride + first - a.before for a, size, first in axes]
        return _places([axis.size for axis in window], indices)

    flat_shifts = np.ravel_multi_index(tuple(shifts.T), shape)
    outputs = _places([axis.positions for axis in window], [np.arange(size) for size in shape])
    return Grid(
        size=math.prod(shape),
        span=math.prod(shape) - int(flat_shifts.max()),
        phases=phases.reshape(-1),
        shifts=np.asarray(flat_shifts),
        image_runs=_runs(np.stack([phase(kind) for kind in kinds])),
        output_runs=_runs(outputs),
    )
