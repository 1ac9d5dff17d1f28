"""Flags, which are above 0 where a value counts, and the nodes that compute them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import Node


class Span(NamedTuple):
    """One axis of some flags.

    Attributes:
        axis: The value's axis that it covers evenly. After a reshape, two may share one.
        size: How many flags lie along it.
        is_batch: Whether those are the batch's rows.
    """

    axis: int
    size: int
    is_batch: bool


class Flags(NamedTuple):
    """The name of an array of flags, and where each of its axes lies in the value it is about."""

    name: str
    spans: tuple[Span, ...]


class Helpers:
    """The maker of the nodes that compute flags. None stands for flags that are all on."""

    def __init__(self) -> None:
        self._names: dict[tuple[tl.Layer, tuple[str, ...]], str] = {}
        self._waiting: dict[str | None, Node] = {}

    def add(self, layer: tl.Layer, *inputs: str) -> str:
        """Return the name of a layer's result. Asking twice makes one node."""
        if (layer, inputs) not in self._names:
            name = self._names[layer, inputs] = f"what counts {len(self._names)}"
            self._waiting[name] = Node(name, layer, inputs, (name,))
        return self._names[layer, inputs]

    def with_needs(self, node: Node) -> list[Node]:
        """Return a node, after those of the helpers that it needs and no earlier node did."""
        needs = (self._waiting.pop(name) for name in node.inputs if name in self._waiting)
        return [*(each for need in needs for each in self.with_needs(need)), node]

    def constant(self, value: object) -> str:
        """Return the name of a number or an array."""
        return self.add(tl.layers.Constant(value))

    def size(self, value: str, axis: int) -> str:
        """Return the name of the size of an axis."""
        return self.add(tl.layers.Gather(), self.add(tl.layers.Shape(), value), self.constant(axis))

    def count_to(self, size: str) -> str:
        """Return the name of 0, 1 and so on, below `size`."""
        return self.add(tl.layers.Range(), self.constant(0), size, self.constant(1))

    def of_array(self, name: str, shape: tl.Shape, batch_axis: int) -> Flags:
        """Return the flags for weights or a mask, which cover a value's leading axes."""
        spans = tuple(Span(axis, size, axis == batch_axis) for axis, size in enumerate(shape))
        return Flags(self.add(tl.layers.Cast("float"), name), spans)

    def only(self, flags: Flags, keeps: Callable[[Span], bool]) -> Flags | None:
        """Return flags without some axes, which are on wherever one along those was."""
        dropped = tuple(at for at, span in enumerate(flags.spans) if not keeps(span))
        if len(dropped) == len(flags.spans):
            return None
        if not dropped:
            return flags
        reduced = self.add(tl.layers.ReduceMax(dropped, keepdims=False), flags.name)
        return Flags(reduced, tuple(filter(keeps, flags.spans)))

    def either(self, first: Flags | None, second: Flags | None) -> Flags | None:
        """Return flags that are on wherever either of two is."""
        if first is None or second is None or first == second:
            return first and second
        shared = (set(first.spans) & set(second.spans)).__contains__
        first, second = self.only(first, shared), self.only(second, shared)
        if first is None or second is None or first.spans != second.spans:
            return None
        return Flags(self.add(tl.layers.Maximum(), first.name, second.name), first.spans)

    def both(self, first: Flags | None, second: Flags | None) -> Flags | None:
        """Return flags that are on where both are, or `second` if their axes do not line up."""
        if first is None or second is None:
            return first or second
        short, long = sorted((first, second), key=lambda flags: len(flags.spans))
        if short.spans != long.spans[: len(short.spans)]:
            return second
        return Flags(self.joined(tl.layers.Minimum(), short, long), long.spans)

    def joined(self, layer: tl.Layer, first: Flags, second: Flags) -> str:
        """Return the name of a layer's result on two arrays whose leading axes line up."""
        rank = max(len(first.spans), len(second.spans))
        both = (
            self._with_axes(each.name, range(len(each.spans), rank)) for each in (first, second)
        )
        return self.add(layer, *both)

    def over(self, flags: Flags, value: str, shape: tl.Shape) -> str:
        """Return the name of booleans that broadcast against a value of this shape."""
        name, spans, layers = flags.name, list(flags.spans), tl.layers
        for at in reversed(range(1, len(spans))):
            if spans[at].axis == spans[at - 1].axis:
                name = self._merged(name, at, len(spans))
                spans[at - 1] = spans[at - 1]._replace(size=spans[at - 1].size * spans.pop(at).size)
        for at, span in enumerate(spans):
            if span.size != shape[span.axis]:  # As after a stride, or where rows are repeated.
                size = self.size(value, span.axis)
                scaled = self.add(layers.Multiply(), self.count_to(size), self.size(name, at))
                name = self.add(layers.Gather(at), name, self.add(layers.Divide(), scaled, size))
        axes = [span.axis for span in spans]
        if axes != sorted(axes):
            name = self.add(layers.Transpose(tuple(np.argsort(axes).tolist())), name)
        name = self._with_axes(name, [axis for axis in range(len(shape)) if axis not in axes])
        return self.add(layers.Cast("bool"), name)

    def _merged(self, name: str, axis: int, rank: int) -> str:
        """Return an array with `axis` merged into the one before it."""
        sizes = [
            self.add(tl.layers.Shape(0, axis - 1), name),
            self.constant([-1]),
            self.add(tl.layers.Shape(axis + 1, rank), name),
        ]
        return self.add(tl.layers.Reshape(), name, self.add(tl.layers.Concatenate(0), *sizes))

    def _with_axes(self, name: str, axes: Sequence[int]) -> str:
        return self.add(tl.layers.Unsqueeze(tuple(axes)), name) if axes else name
