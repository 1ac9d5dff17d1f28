"""A graph's specs at all sizes, whose formulas show where time and the batch are in each value."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, conditions, infer, sizes, with_unknown_value
from tapeloom_plugins.streaming.timing import TIME, RefusalError

TimeAxes: TypeAlias = tuple[int | None, ...]
"""For each input, the axis that is time, if it has one."""

ROWS = sizes.Size.axis(None, "batch")
_LONG = 2**32  # Beyond any bound of a slice, so that nothing is clamped.
_MOVING = "Expand Reshape Squeeze Unsqueeze Transpose Slice Split Gather Identity Cast RepeatRows"
_Result = TypeVar("_Result")


class Specs:
    """The spec of each value, by name, when the inputs have `steps` on their time axes."""

    def __init__(
        self, graph: Graph, dtype: DTypeLike, time_axes: TimeAxes, steps: sizes.Length = TIME
    ) -> None:
        self.graph, self.dtype, self.input_axes = graph, dtype, time_axes
        inputs, deciding = {}, graph.deciding_values()
        for source, time in zip(graph.inputs, time_axes, strict=True):
            shape: list[sizes.Length] = list(source.spec(dtype).shape)
            batch = batch_axis_of(source, time)
            if sizes.free_axes(shape[batch : batch + 1]):
                shape[batch] = 1 if graph.one_at_a_time else ROWS
            if time is not None:
                shape[time] = steps
            spec = source.spec(dtype).with_shape(*shape)
            inputs[source.name] = with_unknown_value(spec) if source.name in deciding else spec
        self._specs = infer(graph, inputs, dtype)[1]
        self._timely = {TIME}
        known = self._unknowns(inputs)
        for node in graph.nodes:  # A size that has no formula may follow whatever went into it.
            new = self._unknowns(node.outputs) - known
            known |= new
            declares = node.layer.shape_inputs and node.layer.mixed_axes(0, *self.inputs_of(node))
            unread = node.layer.shape_inputs if declares == () else ()
            if self._timely & self._unknowns(node.reads(without=unread)):
                self._timely |= new

    def _unknowns(self, names: Iterable[str]) -> set[sizes.Size]:
        return set(sizes.free_axes(size for name in names for size in self[name].sizes))

    def __getitem__(self, name: str | None) -> tl.Spec:
        return self._specs[str(name)]

    def inputs_of(self, node: Node) -> list[Any]:
        """Return a node's input specs, with None for one that is omitted."""
        return [self[name] if name else None for name in node.inputs]

    def site(self, node: Node) -> tl.Site:
        """Return a node with its specs."""
        return tl.Site(node, tuple(self.inputs_of(node)), tuple(self[n] for n in node.outputs))

    def follows_time(self, size: object) -> bool:
        """Whether a size changes with the sequence's length."""
        return not self._timely.isdisjoint(sizes.free_axes([size]))

    def axes_of_time(self, name: str | None) -> list[int]:
        """Return the axes of a value whose sizes follow the sequence's length."""
        return [axis for axis, size in enumerate(self[name].shape) if self.follows_time(size)]

    def follows_length(self, name: str | None) -> bool:
        """Whether a value is known before running, and follows the sequence's length."""
        return bool(name) and any(map(self.follows_time, self[name].sizes[self[name].ndim :]))

    def batch_axis(self, name: str | None) -> int | None:
        """Return the axis of a value whose size follows the batch, if there is one."""
        found = (at for at, size in enumerate(self[name].shape) if ROWS in sizes.free_axes([size]))
        return next(found, None)

    def rows_axis(self, name: str, time_axis: int) -> int:
        """Return where a value that follows time has its rows, even if their number is fixed."""
        if self[name].ndim < 2:
            raise RefusalError("needs earlier steps of a value that has no batch axis. Give it one")
        batch = self.batch_axis(name)
        return int(time_axis == 0) if batch is None else batch

    def is_zero(self, name: str | None) -> bool:
        """Whether a value is known to be zeros, in a shape that may be free."""
        layers, value = tl.layers, self[name].value
        if value is None or value.dtype != object:
            return value is not None and not np.any(value)
        node = next((node for node in self.graph.nodes if name in node.outputs), None)
        if node and isinstance(node.layer, layers.Concatenate):
            return all(map(self.is_zero, node.inputs))
        is_moved = node and any(type(node.layer) is getattr(layers, k) for k in _MOVING.split())
        return bool(node and is_moved and self.is_zero(node.inputs[0]))

    @functools.cached_property
    def leading(self) -> tuple[tl.Input, int | None]:
        """The input that tells the batch size, and its time axis."""
        pairs = zip(self.graph.inputs, self.input_axes, strict=True)
        return max(pairs, key=lambda pair: (pair[1] is not None, len(pair[0].shape)))

    @property
    def rows(self) -> sizes.Length:
        """The batch size."""
        source, time = self.leading
        batch = batch_axis_of(source, time)
        return math.prod(self[source.name].shape[batch : batch + 1])

    @functools.cached_property
    def _period(self) -> int:
        """A number of steps that every stride divides, read off the sizes' slopes."""
        every = {size for spec in self._specs.values() for size in spec.sizes}
        timed = (size for size in every if TIME in sizes.free_axes([size]))
        slopes = (Fraction(alone(size, _LONG**3), _LONG**3) for size in timed)
        return math.lcm(*(s.limit_denominator(_LONG).denominator for s in slopes if abs(s) < _LONG))

    def long(self, size: sizes.Length) -> Any:
        """Return a size for long sequences that every stride divides, where nothing is rounded."""
        return at_length(size, self._period * (TIME + _LONG))

    def rate(self, size: sizes.Length) -> Fraction:
        """Return how much a size grows with each step, for one row."""
        first, second = (alone(self.long(size), count) for count in (0, 1))
        return Fraction(second - first, self._period)

    def surplus(self, size: sizes.Length, rate: Fraction) -> int | None:
        """Return by how much a size exceeds `rate` times the steps, if that is fixed."""
        scaled = self.long(size * rate.denominator - TIME * rate.numerator)
        return scaled // rate.denominator if isinstance(scaled, int) else None


def origins(graph: Graph, *, by_shape: bool = False) -> dict[str | None, set[str]]:
    """Return the inputs from whose contents each value comes, or `by_shape` also from whose sizes.

    The latter leaves out lengths, so it tells which sequences a value runs along.
    """
    found = collections.defaultdict[str | None, set[str]](set)
    found.update({source.name: {source.name} for source in graph.inputs})
    for node in graph.nodes:
        reads = node.reads(
            without=node.layer.padding_inputs if by_shape else node.layer.shape_inputs
        )
        for output in node.outputs:
            found[output] = {origin for name in reads for origin in found[name]}
    return found


def at_length(size: sizes.Length, steps: sizes.Length) -> Any:
    """Return a size for a sequence of so many steps."""
    return sizes.evaluate(size, {axis: axis for axis in sizes.free_axes([size])} | {TIME: steps})


def fixed(size: sizes.Length) -> int | None:
    """Return the number that a size comes to in every long sequence, if there is one."""
    size = at_length(size, TIME + _LONG)
    low, high = sizes.lowest(size), -sizes.lowest(-size)
    return int(low) if low == high else None


def settled(code: Callable[[], _Result]) -> _Result:
    """Return what some code gives on free sizes, which must be one thing wherever it runs."""
    first, *others = (case.result for case in conditions.cases(code))
    if any(other != first for other in others):
        raise RefusalError("has settings that follow the input's size. Make them fixed")
    return first


def batch_axis_of(source: tl.Input, time_axis: int | None) -> int:
    """Return an input's axis that is named "batch", or else its first that is not time."""
    return source.shape.index("batch") if "batch" in source.shape else int(time_axis == 0)


def alone(size: sizes.Length, steps: sizes.Length) -> Any:
    """Return a size for so many steps, with every other free axis at 1."""
    return sizes.evaluate(size, dict.fromkeys(sizes.free_axes([size]), 1) | {TIME: steps})
