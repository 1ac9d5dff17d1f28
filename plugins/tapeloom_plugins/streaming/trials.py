"""A graph's specs at a few sizes, which show where time and the batch are in each value."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer

Specs: TypeAlias = Mapping[str, tl.Spec]
TimeAxes: TypeAlias = tuple[int | None, ...]
"""For each input, the axis that is time, if it has one."""


class _Sizes(NamedTuple):
    """The two lengths of time, and the size of any free axis that is neither time nor the batch."""

    short: int
    long: int
    other: int


# The second set suits a graph that needs multiples, or room for a wide window.
_SIZES = (_Sizes(37, 43, 16), _Sizes(960, 1920, 240))
_ROWS, _MORE_ROWS = 2, 3


class Trials:
    """A graph at two lengths of time and, if it allows that, at other sizes of its other axes.

    Attributes:
        graph: What is tried.
        short: The specs at the shorter of `lengths`.
        long: Those at the longer.
        wider: Those at the shorter, with more rows.
    """

    def __init__(self, graph: Graph, dtype: Any, time_axes: TimeAxes) -> None:
        self.graph, self._dtype, self._time_axes = graph, dtype, time_axes
        self._deciding = graph.deciding_values()
        self._rows = 1 if graph.one_at_a_time else _ROWS
        self._known: dict[int, Specs] = {}
        errors = []
        for *self.lengths, self._other in _SIZES:
            try:
                self.short, self.long = (self._infer(n, self._rows, 0) for n in self.lengths)
                break
            except tl.UsageError as error:
                errors.append(error)
        else:
            raise errors[0]
        for source, axis in zip(graph.inputs, time_axes, strict=True):
            if axis is not None and isinstance(size := source.shape[axis], int):
                self.at(size + 1)  # Fail if the graph is made for multiples of this one size.
        self.wider = self.short
        for growth in () if graph.one_at_a_time else (0, 3):
            with contextlib.suppress(tl.UsageError):
                self.wider = self._infer(self.lengths[0], _MORE_ROWS, growth)

    def at(self, length: int) -> Specs:
        """Return the specs at any length of time."""
        if length not in self._known:
            self._known[length] = self._infer(length, self._rows, 0)
        return self._known[length]

    def inputs_of(self, node: Node) -> list[list[Any]]:
        """Return a node's input specs in the short, the long and the wider trial."""
        trials = self.short, self.long, self.wider
        return [[specs[name] if name else None for name in node.inputs] for specs in trials]

    def site(self, node: Node) -> tl.Site:
        """Return a node with its specs in the short trial."""
        outputs = tuple(self.short[name] for name in node.outputs)
        return tl.Site(node, tuple(self.inputs_of(node)[0]), outputs)

    def axes_of_time(self, name: str) -> list[int]:
        """Return the axes of a value whose sizes follow the length of time."""
        pairs = zip(self.short[name].shape, self.long[name].shape, strict=False)
        return [axis for axis, (short, long) in enumerate(pairs) if short != long]

    def batch_axis(self, name: str) -> int | None:
        """Return the axis of a value whose size follows the batch, if there is one."""
        pairs = enumerate(zip(self.short[name].shape, self.wider[name].shape, strict=False))
        found = (axis for axis, (few, many) in pairs if few * _MORE_ROWS == many * _ROWS)
        return next(found, None)

    def rows(self, specs: Specs) -> int:
        """Return the batch size of one of the trials."""
        inputs = self.graph.inputs
        for source, time in zip(inputs, self._time_axes, strict=True):
            if time is not None and len(source.shape) > 1:
                return specs[source.name].shape[batch_axis_of(source, time)]
        largest = max(inputs, key=lambda source: len(source.shape))
        return math.prod(specs[largest.name].shape[:1])

    def follows_length(self, name: str) -> bool:
        """Whether a value is known before running, and differs between the two lengths."""
        short, long = self.short[name].value, self.long[name].value
        return short is not None and long is not None and not np.array_equal(short, long, True)

    def _infer(self, length: int, rows: int, growth: int) -> Specs:
        inputs = {}
        for source, time in zip(self.graph.inputs, self._time_axes, strict=True):
            batch = batch_axis_of(source, time)
            sizes = [
                size if isinstance(size, int) else rows if axis == batch else self._other + growth
                for axis, size in enumerate(source.shape)
            ]
            shape = tuple(length if axis == time else size for axis, size in enumerate(sizes))
            dtype = source.dtype or self._dtype
            value = np.ones(shape, dtype) if source.name in self._deciding else None
            inputs[source.name] = tl.Spec(shape, dtype, value)
        return infer(self.graph, inputs, self._dtype)[1]


def batch_axis_of(source: tl.Input, time_axis: int | None) -> int:
    """Return an input's axis that is named "batch", or else its first that is not time."""
    return source.shape.index("batch") if "batch" in source.shape else int(time_axis == 0)
