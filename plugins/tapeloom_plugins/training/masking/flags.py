"""Flags, which are above 0 where a value counts, and the nodes that compute them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, sizes


class Span(NamedTuple):
    """One axis of some flags.

    Attributes:
        axis: The value's axis that it covers evenly. After a reshape, two may share one.
        size: How many flags lie along it.
        is_batch: Whether those are the batch's rows.
        is_picked: Whether they only mark fixed steps that are read, as by `x[:, 0]`. That says
            nothing of where a row ends, so it serves only to widen the flags of another reader. Of
            the batch, it means that no row is left out.
    """

    axis: int
    size: int
    is_batch: bool
    is_picked: bool = False


class Flags(NamedTuple):
    """The name of an array of flags, and where each of its axes lies in the value it is about."""

    name: str
    spans: tuple[Span, ...]


class Helpers:
    """The maker of the nodes that compute flags. None stands for flags that are all on."""

    def __init__(self, graph: Graph, specs: Mapping[str, tl.Spec]) -> None:
        self._names: dict[tuple[tl.Layer, tuple[str | None, ...]], str] = {}
        self._waiting: dict[str | None, Node] = {}
        self._specs = specs
        self._free_axes: dict[Any, _Number] = {
            size: _Number(self, self._read_size(source.name, axis))
            for source in reversed(graph.inputs)
            if source.shape and source.name in specs
            for axis, size in enumerate(specs[source.name].shape)
            if isinstance(size, sizes.Size)
        }

    def add(self, layer: tl.Layer, *inputs: str | None) -> str:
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

    def is_known(self, *shape: sizes.Length) -> bool:
        """Whether these sizes follow from the inputs', and so can be had before any node runs."""
        return set(sizes.free_axes(shape)) <= self._free_axes.keys()

    def size(self, value: str, axis: int) -> str:
        """Return the name of the size of an axis."""
        if not self.is_known(size := self._specs[value].shape[axis]):
            return self._read_size(value, axis)
        return _name_of(self, sizes.evaluate(size, self._free_axes))

    def _read_size(self, value: str, axis: int) -> str:
        return self.add(tl.layers.Gather(), self.add(tl.layers.Shape(), value), self.constant(axis))

    def places(self, value: str, axis: int) -> "_Number":
        """Return 0, 1 and so on, for each place of an axis."""
        ends = self.constant(0), self.size(value, axis), self.constant(1)
        return _Number(self, self.add(tl.layers.Range(), *ends))

    def moved(
        self,
        flags: Flags,
        at: int,
        value: str,
        shift: int,
        *,
        times: int = 1,
        by: int = 1,
        end: str = "edge",
    ) -> Flags:
        """Return a value's flags, with that of (i·times + shift) // by at place i of span `at`.

        Past their `end` they are as at the `"edge"`, or `"off"`, or on only if `"all"` are.
        """
        name, spans, layers = flags.name, list(flags.spans), tl.layers
        spans[at] = spans[at]._replace(size=self._specs[value].shape[spans[at].axis])
        if (shift, times, by, spans[at]) == (0, 1, 1, flags.spans[at]):
            return flags
        if end != "edge":
            least = self.add(layers.ReduceMin(keepdims=False), name) if end == "all" else None
            name = self.add(
                layers.Pad((0, 1), (at,)), name, *([None, None, least] if least else [])
            )
        places = (self.places(value, spans[at].axis) * times + shift) // by
        return Flags(self._gathered(name, at, places), tuple(spans))

    def _gathered(self, name: str, at: int, places: "_Number") -> str:
        """Return the name of the flags at these places of one axis, or at the nearest end."""
        last = _Number(self, self._read_size(name, at)) + -1
        within = places.apply(tl.layers.Maximum(), 0).apply(tl.layers.Minimum(), last)
        return self.add(tl.layers.Gather(at), name, within.name)

    def of_array(self, name: str, shape: tl.Shape, batch_axis: int) -> Flags:
        """Return the flags for weights or a mask, which cover a value's leading axes."""
        spans = tuple(Span(axis, size, axis == batch_axis) for axis, size in enumerate(shape))
        return Flags(self.add(tl.layers.Cast("float"), name), spans)

    def every_row(self, value: str, axis: int) -> Flags:
        """Return flags that are on for each row of a value."""
        name = self.add(tl.layers.Cast("float"), (self.places(value, axis) + 1).name)
        return Flags(name, (Span(axis, self._specs[value].shape[axis], True, True),))

    def only(self, flags: Flags, keeps: Callable[[Span], bool]) -> Flags | None:
        """Return flags without some axes, which are on wherever one along those was."""
        dropped = tuple(at for at, span in enumerate(flags.spans) if not keeps(span))
        if len(dropped) == len(flags.spans):
            return None
        if not dropped:
            return flags
        reduced = self.add(tl.layers.ReduceMax(dropped, keepdims=False), flags.name)
        return Flags(reduced, tuple(filter(keeps, flags.spans)))

    def firm(self, flags: Flags | None) -> Flags | None:
        """Return flags without the steps that are only picked, or None if they then say nothing."""
        if flags is None or all(span.is_picked for span in flags.spans):
            return None
        kept = self.only(flags, lambda span: span.is_batch or not span.is_picked)
        return kept and Flags(kept.name, tuple(s._replace(is_picked=False) for s in kept.spans))

    def picking(self, flags: Flags, value: str, axis: int, count: int) -> Flags:
        """Return flags with one more axis, on which the first `count` places are picked."""
        first = self.places(value, axis).apply(tl.layers.Less(), count).name
        rows = self._with_axes(flags.name, [len(flags.spans)])
        name = self.add(tl.layers.Multiply(), rows, self.add(tl.layers.Cast("float"), first))
        return Flags(name, (*flags.spans, Span(axis, self._specs[value].shape[axis], False, True)))

    def either(self, first: Flags | None, second: Flags | None, value: str) -> Flags | None:
        """Return flags that are on wherever either of two of a value's is."""
        if first is None or second is None or first == second:
            return first and second
        if first.spans != second.spans:
            spans = first.spans + second.spans
            picked = {(s.axis, False) for s in spans}
            picked -= {(s.axis, s.is_batch) for s in spans if not s.is_picked}
            picked |= {(s.axis, True) for s in spans if s.is_batch and s.is_picked}
            first, second = (
                Flags(
                    name, tuple(s._replace(is_picked=(s.axis, s.is_batch) in picked) for s in own)
                )
                for name, own in (self.fitted(first, value), self.fitted(second, value))
            )
        shared = (set(first.spans) & set(second.spans)).__contains__
        first, second = self.only(first, shared), self.only(second, shared)
        if first is None or second is None or first.spans != second.spans:
            return None
        return Flags(self.add(tl.layers.Maximum(), first.name, second.name), first.spans)

    def both(self, first: Flags | None, second: Flags | None) -> Flags | None:
        """Return flags that are on where both are, or `second` if their axes do not line up."""
        if first is None or second is None:
            return first or second
        if (first := self.firm(first)) is None:
            return second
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
        name = self.fitted(Flags(name, tuple(spans)), value, rows=True).name
        axes = [span.axis for span in spans]
        if axes != sorted(axes):
            name = self.add(layers.Transpose(tuple(np.argsort(axes).tolist())), name)
        name = self._with_axes(name, [axis for axis in range(len(shape)) if axis not in axes])
        return self.add(layers.Cast("bool"), name)

    def fitted(self, flags: Flags, value: str, *, rows: bool = False) -> Flags:
        """Return flags stretched evenly to a value's size, if asked along its `rows` too."""
        name, spans, axes = flags.name, list(flags.spans), [span.axis for span in flags.spans]
        for at, span in enumerate(spans):
            size = self._specs[value].shape[span.axis]
            if span.size != size and axes.count(span.axis) == 1 and (rows or not span.is_batch):
                scaled = self.places(value, span.axis) * _Number(self, self._read_size(name, at))
                name = self._gathered(
                    name, at, scaled // _Number(self, self.size(value, span.axis))
                )
                spans[at] = span._replace(size=size)
        return Flags(name, tuple(spans))

    def _merged(self, name: str, axis: int, rank: int) -> str:
        """Return an array with `axis` merged into the one before it."""
        parts = [
            self.add(tl.layers.Shape(0, axis - 1), name),
            self.constant([-1]),
            self.add(tl.layers.Shape(axis + 1, rank), name),
        ]
        return self.add(tl.layers.Reshape(), name, self.add(tl.layers.Concatenate(0), *parts))

    def _with_axes(self, name: str, axes: Sequence[int]) -> str:
        return self.add(tl.layers.Unsqueeze(tuple(axes)), name) if axes else name


@attrs.frozen
class _Number:
    """The name of some integers, with the arithmetic that sizes need. Quotients round to zero."""

    helpers: Helpers
    name: str

    def apply(self, layer: tl.Layer, other: "_Number | int") -> "_Number":
        name = self.helpers.add(layer, self.name, _name_of(self.helpers, other))
        return _Number(self.helpers, name)

    def __add__(self, other: "_Number | int") -> "_Number":
        return self.apply(tl.layers.Add(), other)

    def __mul__(self, other: "_Number | int") -> "_Number":
        return self.apply(tl.layers.Multiply(), other)

    def __floordiv__(self, other: "_Number | int") -> "_Number":
        return self.apply(tl.layers.Divide(), other)

    def __array_ufunc__(self, *call: object) -> "_Number":
        """The only one in a size is `np.maximum(self, 0)`."""
        return self.apply(tl.layers.Maximum(), 0)


def _name_of(helpers: Helpers, number: _Number | int) -> str:
    return number.name if isinstance(number, _Number) else helpers.constant(number)
