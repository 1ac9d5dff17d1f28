"""Rewriting a graph so that rows of different lengths, padded to one, give what they would alone.

Each value's length is a formula of the input's, from its free spec. Up to that length a row holds
what it would alone, and after it anything finite. A layer that reads along time is told the lengths
or is given a neutral value there. If that cannot be done for every layer, the graph is refused.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.formulas.contracts import Recurring, runs_on_our_driver
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.training.masking.following import padding_of

layers = tl.layers
_Kind = Literal["lengths", "booleans", "ones", "shares", "last"]


class UnpaddableError(Exception):
    """Padding might change what a graph gives."""


class Extent(NamedTuple):
    """Where a value has its rows and its time, among `ndim` axes, and how long that time is."""

    ndim: int
    batch_axis: int
    axis: int
    length: sizes.Size


class Feed(NamedTuple):
    """An added input, which says where each row of a value ends.

    Attributes:
        kind: The rows' `lengths`, or else an array that broadcasts against the value and is 0 past
            them. Before, it holds `booleans`, `ones`, or the `shares` that keep a mean as it was.
            `last` is true only at a row's last step.
    """

    extent: Extent
    kind: _Kind

    def array(self, lengths: tl.Array, padded: int) -> tl.Array:
        """Return it for a value of these lengths, (batch,), that is padded to `padded`."""
        if self.kind == "lengths":
            return lengths
        places, ends = np.arange(padded), lengths[:, None]
        flags: tl.Array = places == ends - 1 if self.kind == "last" else places < ends
        if self.kind in ("ones", "shares"):
            flags = flags * (padded / lengths[:, None] if self.kind == "shares" else 1.0)
        flags = flags.reshape(flags.shape + (1,) * (self.extent.ndim - 2))
        return np.moveaxis(flags, (0, 1), (self.extent.batch_axis, self.extent.axis))


class Padder:
    """The rewriter of the nodes of a graph with these free `specs`. It collects the `feeds`."""

    def __init__(self, specs: Mapping[str, tl.Spec], batch: sizes.Size, time: sizes.Size) -> None:
        self._specs, self._batch = specs, batch
        self.feeds: dict[Feed, str] = {}
        self.extents: dict[str | None, Extent] = {}
        for name, spec in specs.items():
            shape: Sequence[sizes.Length] = spec.shape
            free = {at: n for at, n in enumerate(shape) if isinstance(n, sizes.Size)}
            rows = [at for at, size in free.items() if size == batch]
            others = [at for at in free if at not in rows]
            if others and (len(rows), len(others), free[others[0]].axes) != (1, 1, (time,)):
                raise UnpaddableError
            if others:
                self.extents[name] = Extent(spec.ndim, rows[0], others[0], free[others[0]])

    def rewritten(self, node: Node, *, updating: bool) -> list[Node]:
        """Return the nodes that do a node's work. If `updating`, it takes the batch's moments."""
        layer, inputs = node.layer, [self._specs.get(str(name)) for name in node.inputs]
        if any(padding_of(node, 0) + padding_of(node, 1)):
            raise UnpaddableError  # The model has padding of its own.
        if isinstance(layer, layers.Transpose | layers.Unsqueeze):
            return [node]
        mixing = []
        for at, (name, spec) in enumerate(zip(node.inputs, inputs, strict=True)):
            mixed = mixed_axes(layer, inputs, at) if spec else None
            if spec and any(spec.shape[axis] == self._batch for axis in mixed or ()):
                raise UnpaddableError
            if extent := self.extents.get(name):
                if mixed is None or at in (*layer.shape_inputs, *layer.value_inputs):
                    raise UnpaddableError
                mixing += [at] * (extent.axis in mixed)
        if any(use.name in self.extents for use in node.parameters.values()):
            raise UnpaddableError
        if mixing:
            return self._along_time(node, mixing)
        read, made = self._lengths(node.inputs), self._lengths(node.outputs)
        if len(read) > 1 or read != made:
            raise UnpaddableError
        if updating and read:
            if type(layer) is not layers.BatchNorm or any(node.inputs[1:]):
                raise UnpaddableError
            return [self._told(node, 1, node.inputs[0], "booleans")]
        return [node]

    def _along_time(self, node: Node, mixing: Sequence[int]) -> list[Node]:
        """Rewrite a node in which the steps of the inputs at these positions meet."""
        layer, x = node.layer, node.inputs[0]
        if isinstance(layer, layers.MultiHeadAttention):
            if len(self._lengths(node.inputs[1:3])) == 1 and not any(node.inputs[3:]):
                return [self._told(node, 3, node.inputs[1], "lengths")]
        elif isinstance(layer, tl.Cell | Recurring):
            if _obeys_lengths(layer, mixing) and len(self._lengths(node.inputs)) == 1:
                return [self._told(node, 1, x, "lengths")]
        elif mixing != [0] or self._specs[str(x)].dtype.kind != "f":
            pass
        elif isinstance(layer, layers.Conv | layers.MaxPool | layers.AveragePool):
            axis = layer.window(self._specs[str(x)])[self.extents[x].axis - 2]
            overhangs = axis.after != 0 or getattr(layer, "ceil_mode", False)
            if isinstance(axis.before, sizes.Size):
                raise UnpaddableError
            if not overhangs:
                return [node]
            if isinstance(layer, layers.Conv):
                return self._weighted(node, "ones")
            if isinstance(layer, layers.MaxPool):
                *filled, pool = self._filled(node, -np.inf)
                pooled = attrs.evolve(pool, outputs=(f"{node.name}, padded",))
                finite = Node(
                    f"{node.name}, finite", layers.Identity(), pooled.outputs, node.outputs
                )
                self.extents[pooled.outputs[0]] = self.extents[node.outputs[0]]
                return [*filled, pooled, *self._filled(finite, 0.0)]
        elif type(layer) in (layers.ReduceSum, layers.ReduceMean, layers.GlobalAveragePool):
            return self._weighted(node, "ones" if type(layer) is layers.ReduceSum else "shares")
        elif type(layer) in (layers.ReduceMax, layers.ReduceMin, layers.Softmax):
            return self._filled(node, np.inf if type(layer) is layers.ReduceMin else -np.inf)
        elif type(layer) is layers.Gather:
            index = np.asarray(self._specs[str(node.inputs[1])].value)
            if np.array_equal(index, 0):
                return [node]
            if np.array_equal(index, -1):
                total = layers.ReduceSum((self.extents[x].axis,), keepdims=False)
                return self._filled(attrs.evolve(node, layer=total, inputs=(x,)), 0.0, "last")
        raise UnpaddableError

    def _lengths(self, names: Sequence[str | None]) -> set[sizes.Size]:
        return {self.extents[name].length for name in names if name in self.extents}

    def _feed(self, value: str | None, kind: _Kind) -> str:
        extent = self.extents[value]
        if kind == "lengths" and extent[1:3] != (0, 1):
            raise UnpaddableError
        return self.feeds.setdefault(Feed(extent, kind), f"padding {len(self.feeds)}")

    def _told(self, node: Node, position: int, value: str | None, kind: _Kind) -> Node:
        inputs = [*node.inputs, *[None] * (position + 1 - len(node.inputs))]
        inputs[position] = self._feed(value, kind)
        return attrs.evolve(node, inputs=tuple(inputs))

    def _weighted(self, node: Node, kind: _Kind) -> list[Node]:
        return _after(node, layers.Multiply(), node.inputs[0], self._feed(node.inputs[0], kind))

    def _filled(self, node: Node, value: float, kept: _Kind = "booleans") -> list[Node]:
        x, name = node.inputs[0], f"{node.name}, filling"
        filling = Node(name, layers.Constant(value), (), (name,))
        return [filling, *_after(node, layers.Where(), self._feed(x, kept), x, name)]


def _after(node: Node, layer: tl.Layer, *inputs: str | None) -> list[Node]:
    """Return a layer's node, and then `node` with that layer's result as its first input."""
    name = f"{node.name}, without padding"
    return [Node(name, layer, inputs, (name,)), attrs.evolve(node, inputs=(name, *node.inputs[1:]))]


def _obeys_lengths(layer: tl.Cell | Recurring, timed: Sequence[int]) -> bool:
    """Whether `lengths` is all that a recurrence needs, when these inputs of it are padded."""
    if 0 not in timed or layer.padding_inputs != (1,):
        return False
    if isinstance(layer, Recurring):
        return all(layer.free_axes(position) == 2 for position in timed)
    counts_from_the_end = layer.vanishing_threshold or layer.adaptive_depth
    return runs_on_our_driver(layer) and not counts_from_the_end
