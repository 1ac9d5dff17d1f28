"""Lines, which are runs of neighbouring floats in one row, and what a program does with them.

A line is an expression with one axis. One of size 1 is a number, and broadcasts against any other.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.expressions import Expression, constant, in_order, leaf, make
from tapeloom_plugins.formulas.operations import elementwise, unbroadcast


class UncompilableError(Exception):
    """A formula does something that has no compiled form. It then runs on NumPy."""


@attrs.frozen
class Place:
    """`width` floats that lie `offset` floats into a row of a buffer."""

    buffer: str
    offset: int
    width: int

    @property
    def end(self) -> int:
        """The offset of the first float after it."""
        return self.offset + self.width

    @property
    def span(self) -> slice:
        """Its columns in the buffer."""
        return slice(self.offset, self.end)

    @property
    def line(self) -> Expression:
        """The line that reads it."""
        return leaf(self, (self.width,))

    def part(self, offset: int, width: int) -> "Place":
        """Return `width` of its floats, from the `offset`th on."""
        return Place(self.buffer, self.offset + offset, width)

    def overlaps(self, other: "Place") -> bool:
        """Whether the two share a float."""
        return self.buffer == other.buffer and self.offset < other.end and other.offset < self.end


@attrs.frozen
class Store:
    """The writing of a line to a place, or with `adds` its addition to what is there."""

    target: Place
    value: Expression
    adds: bool = False


@attrs.frozen
class Matrix:
    """A (depth, columns) matrix within a buffer that all rows share. Strides count floats."""

    buffer: str
    offset: int
    depth: int
    columns: int
    depth_stride: int
    column_stride: int

    @property
    def transposed(self) -> "Matrix":
        """The same floats, as (columns, depth)."""
        sizes = self.columns, self.depth, self.column_stride, self.depth_stride
        return Matrix(self.buffer, self.offset, *sizes)

    def some_columns(self, first: int, count: int) -> "Matrix":
        """Return `count` of its columns, from the `first` on."""
        return attrs.evolve(self, offset=self.offset + first * self.column_stride, columns=count)

    def within(self, array: tl.Array) -> tl.Array:
        """Return it as a view of its buffer's contiguous array."""
        strides = self.depth_stride * array.itemsize, self.column_stride * array.itemsize
        start = array.reshape(-1)[self.offset :]
        return np.lib.stride_tricks.as_strided(start, (self.depth, self.columns), strides)


@attrs.frozen
class Product:
    """target = source · matrix, for each row; with `adds`, it is added to the target.

    Attributes:
        stores: Those that fill `source`. There are none if it is an input as it stands.
    """

    source: Place
    matrix: Matrix
    target: Place
    stores: tuple[Store, ...] = ()
    adds: bool = False


def part(line: Expression, offset: int, width: int) -> Expression:
    """Return some of a line's floats, by computing them from the same part of each operand."""
    if line.size in (1, width):
        return line
    parts: dict[Expression, Expression] = {}
    for node in in_order([line], _Numbers()):
        if node.operation == "leaf":
            parts[node] = node.setting.part(offset, width).line
        else:
            operands = [parts.get(operand, operand) for operand in node.operands]
            parts[node] = make(node.operation, operands, (width,), node.dtype, node.setting)
    return parts[line]


class _Numbers:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Expression) and node.size == 1


def combined(operation: str, lines: Iterable[Expression]) -> Expression:
    """Return the `add` or the `maximum` of some lines."""
    return unbroadcast(functools.reduce(functools.partial(elementwise, operation), lines))


def added_up(stores: Sequence[Store], whole: Place | None = None) -> list[Store]:
    """Return stores to places that do not overlap, each with the sum of what `stores` put there.

    With `whole`, they cover all of that place, with zeros where nothing is put.
    """
    places = [store.target for store in stores] + ([whole] if whole else [])
    edges = sorted({edge for place in places for edge in (place.offset, place.end)})
    results = []
    for start, end in itertools.pairwise(edges):
        target = Place(places[0].buffer, start, end - start)
        lines = [
            part(store.value, start - store.target.offset, target.width)
            for store in stores
            if store.target.overlaps(target)
        ]
        if lines or whole:
            results.append(Store(target, combined("add", lines or [constant(0.0)])))
    return results
