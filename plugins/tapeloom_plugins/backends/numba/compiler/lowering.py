"""Turning a formula on whole arrays into lines and products on a single row.

For each value, an array of integers says where each of a row's elements comes from: the number of
a line, and a position in it. Slicing, joining, reshaping and broadcasting are done on that array,
by NumPy itself, and so cost nothing at run time. An arithmetic operation looks for the runs of
elements that are neighbours in all its operands, and makes a new line for each run.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.compiler.lines import (
    Matrix,
    Place,
    Product,
    Store,
    UncompilableError,
    combined,
    part,
)
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import FLOAT, Expression, constant, in_order, make

_POSITION_BITS = 32
# Code grows with each run and product, so beyond these limits NumPy is the better choice.
_MOST_RUNS = 64
_MOST_PRODUCTS = 32
_MOST_TERMS = 1024
_MIXES_ROWS = "it mixes rows"


@attrs.frozen
class _Value:
    """A value for one row.

    Attributes:
        sources: Each element's line and position. The axes that count rows have size 1.
        row_axes: Those axes. There are none if the value is the same for all rows.
    """

    sources: tl.Array
    row_axes: tuple[int, ...] = ()

    def widened(self, ndim: int) -> "_Value":
        """Return it with more leading axes, as broadcasting adds them."""
        extra = ndim - self.sources.ndim
        return _Value(self.sources[(None,) * extra], tuple(a + extra for a in self.row_axes))

    def with_axis(self, axis: int) -> "_Value":
        """Return it with a new axis of size 1 at this position."""
        row_axes = tuple(each + (each >= axis) for each in self.row_axes)
        return _Value(np.expand_dims(self.sources, axis), row_axes)

    def on_rows(self, row_axes: tuple[int, ...]) -> tl.Array:
        """Return its sources, for an operation whose result has these row axes."""
        if self.row_axes == row_axes:
            return self.sources
        shape, strides = self.sources.shape, self.sources.strides
        if self.row_axes or any(shape[axis] > 1 and strides[axis] for axis in row_axes):
            raise UncompilableError(_MIXES_ROWS)
        return self.sources[tuple(slice(1 if a in row_axes else None) for a in range(len(shape)))]


@attrs.frozen
class _Run:
    """Elements that are neighbours, or all the same, in each operand: a line for each of those."""

    offset: int
    width: int
    lines: list[Expression]


class Lowering:
    """The lines and products that compute a formula's outputs for one row.

    Args:
        outputs: The formula's outputs, in each of which the rows come first.
        row_axes: For each leaf that differs from row to row, the axes that count its rows.
        row_count: How many rows there are.
        grain: Lines are cut at multiples of this, so that a cell's blocks share one loop.

    Attributes:
        stores: For each output, those that fill its row of the buffer of the same name.
        products: In an order in which they can run.
    """

    def __init__(
        self,
        outputs: Mapping[str, Expression],
        row_axes: Mapping[str, tuple[int, ...]],
        row_count: int,
        grain: int,
    ) -> None:
        self._row_axes, self._row_count, self._grain = row_axes, row_count, grain
        self._lines: list[Expression] = []
        self._shared: dict[str, tl.Array] = {}  # The sources of the leaves that all rows share.
        self.products: list[Product] = []
        values: dict[Expression, _Value] = {}
        for node in in_order(outputs.values()):
            values[node] = self._lower(node, [values[operand] for operand in node.operands])
        self.stores = {}
        for name, node in outputs.items():
            sources = values[node].on_rows(self._axes_of_rows(node.shape, 1))
            self.stores[name] = self._stores(name, sources)

    def _new(self, line: Expression, width: int) -> tl.Array:
        """Return the sources of `width` elements that a line gives."""
        self._lines.append(line := operations.unbroadcast(line))
        first = (len(self._lines) - 1) << _POSITION_BITS
        return np.arange(first, first + width) if line.size > 1 else np.full(width, first)

    def _runs(self, operands: Sequence[tl.Array]) -> Iterator[_Run]:
        flat = np.stack([operand.reshape(-1) for operand in operands])
        steps, start = np.diff(flat), 0
        for _ in range(_MOST_RUNS):
            limit = min(flat.shape[1], (start // self._grain + 1) * self._grain)
            ahead = steps[:, start : limit - 1]
            alike = ((ahead == ahead[:, :1]) & (ahead >= 0) & (ahead <= 1)).all(axis=0)
            width = 1 + (len(alike) if alike.all() else int(alike.argmin()))
            lines = []
            for first, last in flat[:, [start, start + width - 1]].tolist():
                number, position = divmod(first, 1 << _POSITION_BITS)
                lines.append(part(self._lines[number], position, last - first + 1))
            yield _Run(start, width, lines)
            if (start := start + width) == flat.shape[1]:
                return
        raise UncompilableError("it reads a row in too many pieces")

    def _stores(self, buffer: str, sources: tl.Array) -> list[Store]:
        return [Store(Place(buffer, r.offset, r.width), r.lines[0]) for r in self._runs([sources])]

    def _axes_of_rows(self, shape: tl.Shape, before: int) -> tuple[int, ...]:
        """Return the axes that count rows, given the product of the sizes of the earlier axes."""
        edges = [1, *itertools.accumulate(shape, lambda a, b: a * b)]
        if self._row_count > 1 and not {before, before * self._row_count} <= set(edges):
            raise UncompilableError(_MIXES_ROWS)
        inside = range(before, before * self._row_count)
        return tuple(a for a, size in enumerate(shape) if size > 1 and edges[a] in inside)

    def _lower(self, node: Expression, operands: list[_Value]) -> _Value:
        if not node.size:
            raise UncompilableError("it has an empty array")
        if node.operation in operations.ELEMENTWISE:
            return self._elementwise(node, operands)
        match node.operation:
            case "leaf" if node.kind == "f":
                return self._leaf(node)
            case "constant" if node.number is not None:
                number = operations.cast(node, FLOAT) if node.kind == "i" else node
                return _Value(self._new(number, 1).reshape(()))
            case "sum" | "max":
                return self._reduce(node, operands[0])
            case "matmul":
                return self._product(node, *operands)
            case "concatenate":
                row_axes = _row_axes_of(operands, node.setting)
                parts = [operand.on_rows(row_axes) for operand in operands]
                return _Value(np.concatenate(parts, node.setting), row_axes)
            case "broadcast" | "reshape" | "transpose" | "slice":
                return self._rearrange(node, operands[0])
        raise UncompilableError(
            f"{'an integer' if node.kind == 'i' else node.operation} cannot be compiled"
        )

    def _leaf(self, node: Expression) -> _Value:
        row_axes = tuple(a for a in self._row_axes.get(node.setting, ()) if node.shape[a] > 1)
        shape = _for_one_row(node.shape, row_axes)
        width = math.prod(shape)
        sources = self._new(Place(node.setting, 0, width).line, width).reshape(shape)
        if node.setting not in self._row_axes:
            self._shared[node.setting] = sources
        return _Value(sources, row_axes)

    def _rearrange(self, node: Expression, value: _Value) -> _Value:
        row_axes = value.row_axes
        match node.operation:
            case "slice":
                return _Value(
                    value.sources[node.setting.index], _row_axes_of([value], node.setting.axis)
                )
            case "broadcast":
                wide = value.widened(node.ndim)
                return _Value(
                    np.broadcast_to(wide.sources, _for_one_row(node.shape, wide.row_axes)),
                    wide.row_axes,
                )
            case "transpose":
                row_axes = tuple(node.setting.index(axis) for axis in row_axes)
                between = range(min(row_axes, default=0), max(row_axes, default=-1) + 1)
                if row_axes != tuple(axis for axis in between if node.shape[axis] > 1):
                    raise UncompilableError(_MIXES_ROWS)
                return _Value(value.sources.transpose(node.setting), row_axes)
        if row_axes:
            before = math.prod(node.operands[0].shape[: row_axes[0]])
            row_axes = self._axes_of_rows(node.shape, before)
        return _Value(value.sources.reshape(_for_one_row(node.shape, row_axes)), row_axes)

    def _elementwise(self, node: Expression, operands: list[_Value]) -> _Value:
        operands = [operand.widened(node.ndim) for operand in operands]
        row_axes = _row_axes_of(operands)
        arrays = np.broadcast_arrays(*(operand.on_rows(row_axes) for operand in operands))
        parts = [self._new(_line(node, run.lines), run.width) for run in self._runs(arrays)]
        return _Value(np.concatenate(parts).reshape(arrays[0].shape), row_axes)

    def _reduce(self, node: Expression, value: _Value) -> _Value:
        axes, sources = node.setting, value.sources
        row_axes = _row_axes_of([value], *axes)
        shape = _for_one_row(node.shape, row_axes)
        order = [axis for axis in range(node.ndim) if axis not in axes] + list(axes)
        table = sources.transpose(order).reshape(math.prod(shape), -1)
        along_lines = math.prod(sources.shape[axes[-1] + 1 :]) == 1
        if (len(table) if along_lines else table.shape[1]) > _MOST_RUNS:
            raise UncompilableError("it reads a row in too many pieces")
        if along_lines:
            parts = [self._new(self._total(node.operation, row), 1) for row in table]
        else:
            parts = [
                self._new(_sharing_ties(node.operation, run.lines, _across), run.width)
                for run in self._runs(list(table.T))
            ]
        return _Value(np.concatenate(parts).reshape(shape), row_axes)

    def _total(self, operation: str, sources: tl.Array) -> Expression:
        """Reduce elements to a number. Lines of one width are combined first, which is cheaper."""
        runs = list(self._runs([sources]))

        def along(operation: str, lines: Sequence[Expression]) -> Expression:
            by_width: dict[int, list[Expression]] = {}
            for run, line in zip(runs, lines, strict=True):
                by_width.setdefault(run.width, []).append(line)
            totals = []
            for width, alike in by_width.items():
                line = _across(operation, alike)
                whole = line if operation == "max" else operations.broadcast(line, (width,))
                totals.append(operations.reduce(operation, whole, range(whole.ndim)))
            return _across(operation, totals)

        return _sharing_ties(operation, [operations.cast(r.lines[0], FLOAT) for r in runs], along)

    def _product(self, node: Expression, left: _Value, right: _Value) -> _Value:
        left, right = left.widened(node.ndim), right.widened(node.ndim)
        first = (0,) * (node.ndim - 2)
        if self._matrix(right.sources[first]) is not None:
            return self._rows_times_matrices(left, right)
        if self._matrix(left.sources[first]) is not None:  # W·x is (xᵀ·Wᵀ)ᵀ.
            return _swapped(self._rows_times_matrices(_swapped(right), _swapped(left)))
        return self._sum_of_terms(node, left, right)

    def _sum_of_terms(self, node: Expression, left: _Value, right: _Value) -> _Value:
        """Lower a product that has no shared matrix, such as a query times a row's own memory.

        Its terms, of shape (..., rows, depth, columns), are multiplied out and then added up.
        """
        depth_axis, depth = node.ndim - 1, node.operands[0].shape[-1]
        shape = (*node.shape[:-1], depth, node.shape[-1])
        factors = [left.with_axis(node.ndim), right.with_axis(node.ndim - 2)]
        row_axes = _row_axes_of(factors, depth_axis)
        if math.prod(_for_one_row(shape, row_axes)) > _MOST_TERMS:
            raise UncompilableError("it has a large product in which neither side is a parameter")
        terms = self._elementwise(make("multiply", (), shape, FLOAT), factors)
        summed = (*node.shape[:-1], 1, node.shape[-1])
        total = self._reduce(make("sum", (), summed, FLOAT, (depth_axis,)), terms)
        row_axes = tuple(axis - (axis > depth_axis) for axis in total.row_axes)
        return _Value(total.sources.squeeze(depth_axis), row_axes)

    def _rows_times_matrices(self, left: _Value, right: _Value) -> _Value:
        ndim = left.sources.ndim
        row_axes = _row_axes_of([left], ndim - 1)
        matrices = right.on_rows(
            () if right.row_axes else tuple(a for a in row_axes if a < ndim - 2)
        )
        stack = np.broadcast_shapes(left.sources.shape[:-2], matrices.shape[:-2])
        rows = np.broadcast_to(left.sources, (*stack, *left.sources.shape[-2:]))
        matrices = np.broadcast_to(matrices, (*stack, *matrices.shape[-2:]))
        result = np.empty((*rows.shape[:-1], matrices.shape[-1]), np.int64)
        for index in np.ndindex(rows.shape[:-1]):
            if (matrix := self._matrix(matrices[index[:-1]])) is None:
                raise UncompilableError("it has a product in which neither side is a parameter")
            if (number := len(self.products)) == _MOST_PRODUCTS:
                raise UncompilableError("it has too many products")
            source = Place(f"source {number}", 0, matrix.depth)
            target = Place(f"product {number}", 0, matrix.columns)
            stores = tuple(self._stores(source.buffer, rows[index]))
            self.products.append(Product(source, matrix, target, stores))
            result[index] = self._new(target.line, target.width)
        return _Value(result, row_axes)

    def _matrix(self, sources: tl.Array) -> Matrix | None:
        """Return the matrix that these elements are, if they are a view of a shared leaf."""
        steps = [
            s // sources.itemsize if n > 1 else 1
            for s, n in zip(sources.strides, sources.shape, strict=True)
        ]
        for name, whole in self._shared.items():
            if np.may_share_memory(sources, whole) and min(steps) == 1:
                depth, columns = sources.shape
                return Matrix(name, int(sources[0, 0] - whole.flat[0]), depth, columns, *steps)
        return None


def _across(operation: str, lines: Sequence[Expression]) -> Expression:
    """Return the `sum` or the `max` of some lines, element by element."""
    return combined({"sum": "add", "max": "maximum"}[operation], lines)


def _sharing_ties(
    operation: str,
    lines: Sequence[Expression],
    reduce: Callable[[str, Sequence[Expression]], Expression],
) -> Expression:
    """Reduce lines. A maximum that is taken in pairs would give later ties a larger share."""
    result = reduce(operation, lines)
    if operation != "max" or len(lines) == 1:
        return result
    chosen = [operations.elementwise("equal", line, result) for line in lines]
    count = reduce("sum", [operations.cast(each, FLOAT) for each in chosen])
    picked = [operations.elementwise("chain", *pair) for pair in zip(chosen, lines, strict=True)]
    mean = operations.elementwise("divide", reduce("sum", picked), count)
    return operations.unbroadcast(operations.elementwise("surrogate", result, mean))


def _for_one_row(shape: tl.Shape, row_axes: tuple[int, ...]) -> tl.Shape:
    return tuple(1 if axis in row_axes else size for axis, size in enumerate(shape))


def _row_axes_of(values: Sequence[_Value], *mixed: int) -> tuple[int, ...]:
    """Return the row axes of an operation's result. It works along the axes `mixed`."""
    row_axes = max((value.row_axes for value in values), key=len)
    if set(mixed) & set(row_axes):
        raise UncompilableError(_MIXES_ROWS)
    return row_axes


def _swapped(value: _Value) -> _Value:
    last = value.sources.ndim - 1
    row_axes = tuple({last: last - 1, last - 1: last}.get(axis, axis) for axis in value.row_axes)
    return _Value(value.sources.swapaxes(-1, -2), row_axes)


def _line(node: Expression, lines: list[Expression]) -> Expression:
    """Apply an element-wise operation to lines. Small integers, such as counts, become floats."""
    if node.operation == "cast":
        return operations.cast(lines[0], FLOAT)
    divisor = lines[-1].number
    if node.operation == "divide" and divisor and abs(math.frexp(divisor)[0]) == 0.5:
        return operations.elementwise("multiply", lines[0], constant(1 / divisor))  # It is exact.
    return operations.elementwise(node.operation, *lines, setting=node.setting)
