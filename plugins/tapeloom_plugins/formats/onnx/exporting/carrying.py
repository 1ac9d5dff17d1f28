"""Exporters of the layers that carry state between chunks, for `state=True`."""

from collections.abc import Callable

import attrs
import onnx

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.formats.onnx.exporting.nodes import NodeWriter
from tapeloom_plugins.formats.onnx.exporting.writing import END, Draft, Export, Source
from tapeloom_plugins.streaming.carriers import Begin, History, Keep, Resume
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.rewriting import CLOCK
from tapeloom_plugins.streaming.timing import Steps


@attrs.define
class Port:
    """A block of state as the file has it.

    Attributes:
        name: That of the input. The output adds `.next`.
        axes: The shape of both.
        following: The value behind the output.
        offset: A value that the file adds to the input, and takes off the output.
    """

    name: str
    axes: tuple[int | str | None, ...]
    following: str = ""
    offset: str = ""


@attrs.define
class Ports:
    """A file's state, by the keys that a stream's has."""

    _draft: Draft
    by_key: dict[str, Port] = attrs.Factory(dict)

    def open(self, key: str, axes: tuple[int | str | None, ...]) -> Port:
        """Add a block."""
        port = self.by_key[key] = Port(self._draft.fresh(key), axes)
        return port

    def note_size(self, size: sizes.Size, port: Port, axis: int) -> None:
        """Let the file find a free size on an axis of a block."""
        self._draft.sources.setdefault(size, Source(port.name, axis))


def note_hop(proto: onnx.ModelProto, hop: int) -> None:
    """Let a file say that it takes only whole hops."""
    if hop > 1:
        proto.doc_string = f"Feed whole hops: each chunk must be a multiple of {hop} steps."
        proto.metadata_props.add(key="hop", value=str(hop))


def require_whole_hops(writer: NodeWriter, plan: StreamingPlan) -> None:
    """Pass each input through an operator, named after the rule, that fails on part of a hop."""
    for source, axis in zip(plan.graph.inputs, plan.input_axes, strict=True):
        if axis is not None and plan.hop > 1:
            node = _about(writer, source.name, f"must be whole hops of {plan.hop} steps")
            hops = node.integers(*(plan.hop if at == axis else 1 for at in range(source.ndim)))
            shape = node.add("Shape", node.input)
            shape = node.add("Sub", shape, node.add("Mod", shape, hops))
            writer.names[source.name] = node.add("Reshape", node.input, shape, allowzero=1)


def without_blanks(writer: NodeWriter, output: str, steps: Steps) -> str:
    """Return an output without the places that come before every row's first result."""
    node = _about(writer, output, "without blanks").with_dtype("int64")
    places = node.add("Mul", node.add("ReduceMax", writer.names[CLOCK]), steps.rate.numerator)
    first = node.add("Sub", steps.lag, node.add("Div", places, steps.rate.denominator))
    bounds = node.add("Max", first, 0), node.integers(END), node.integers(steps.axis)
    return node.add("Slice", node.input, *bounds)


def _about(writer: NodeWriter, value: str, purpose: str) -> Export:
    return writer.export_of(Node(f"{value} {purpose}", tl.layers.Identity(), (value,), (value,)))


def _history(node: Export, ports: Ports) -> list[str]:
    layer: History = node.layer
    add, integers, rank = node.add, node.integers, node.specs[0].ndim
    shape = list(node.specs[0].shape)
    shape[layer.axis] = layer.length
    order = [layer.batch_axis, *(axis for axis in range(rank) if axis != layer.batch_axis)]
    axes = tl.Spec((), "float32").with_shape(*(shape[axis] for axis in order)).axes
    port = ports.open(f"{layer.owner}.history", axes)
    if grows := not isinstance(layer.length, int):
        ports.note_size(layer.length, port, 1)

    def steps(value: str, start: int, stop: int) -> str:
        return add("Slice", value, integers(start), integers(stop), integers(layer.axis))

    front = add("Transpose", port.name, perm=[order.index(axis) for axis in range(rank)])
    front = add("CastLike", front, node.input)
    by_row = [-1 if axis == layer.batch_axis else 1 for axis in range(rank)]
    if layer.fill != 0:
        started = add("Reshape", _started(node, ports, port.axes[0]), integers(*by_row))
        first = steps(node.input, 0, 1) if layer.fill == "edge" else layer.fill
        if layer.fill == "given":
            first = add("CastLike", node.inputs[1], node.input)
        front = add("Where", started, front, first)
    joined = add("Concat", front, node.input, axis=layer.axis)
    if len(node.inputs) > 2:  # Each row's history ends at its own length.
        whole = node.with_dtype("int64")
        along = [-1 if axis == layer.axis else 1 for axis in range(rank)]
        held = add("Shape", joined if grows else front)
        count = whole.add("Gather", held, layer.axis)
        offsets = add("Reshape", whole.add("Range", 0, count, 1), integers(*along))
        ends = add("Reshape", node.cast(2, "int64"), integers(*by_row))
        if grows:  # It gains the whole chunk, so what a row has not had goes in front.
            ends = whole.add("Sub", ends, whole.add("Gather", add("Shape", node.input), layer.axis))
        places = whole.add("Expand", whole.add("Max", whole.add("Add", ends, offsets), 0), held)
        kept = add("GatherElements", joined, places, axis=layer.axis)
    elif grows:
        kept = joined
    else:
        kept = steps(joined, -layer.length - layer.overlap, -layer.overlap or END)
    port.following = add("CastLike", add("Transpose", kept, perm=order), port.name)
    return [joined]


def _resume(node: Export, ports: Ports) -> list[str]:
    """A learned state is stored as the difference from it, so that zeros stand for the start."""
    layer: Resume = node.layer
    axes = (node.shapes[0][0], node.specs[0].shape[1])
    blocks = [ports.open(f"{layer.owner}.{block}", axes) for block in layer.blocks]
    pairs = list(zip(blocks, node.inputs, strict=True))
    if not layer.learned:
        started = _started(node, ports, axes[0])
        return [node.add("Where", started, port.name, initial) for port, initial in pairs]
    for port, initial in pairs:
        port.offset = initial
    return [node.add("Add", port.name, initial) for port, initial in pairs]


def _keep(node: Export, ports: Ports) -> list[str]:
    layer: Keep = node.layer
    for block, final in zip(layer.blocks, node.inputs[1:], strict=True):
        port = ports.by_key[f"{layer.owner}.{block}"]
        port.following = node.add("Sub", final, port.offset) if port.offset else final
    return list(node.inputs[: layer.count])


def _begin(node: Export, ports: Ports) -> list[str]:
    add, integers, flags = node.add, node.integers, node.cast(0, "bool")
    first, later = (
        add("Slice", flags, integers(start), integers(stop), integers(1))
        for start, stop in ((0, 1), (1, END))
    )
    first = add("Or", first, add("Not", _started(node, ports, node.shapes[0][0])))
    return [add("CastLike", add("Concat", first, later, axis=1), node.input)]


def _started(node: Export, ports: Ports, rows: int | str | None) -> str:
    """Add the block that is 0 only before a row's first chunk, and return it as booleans."""
    port = ports.open(f"{node.layer.owner}.started", (rows, 1))
    one = node.add("CastLike", 1, port.name)
    port.following = node.add("Expand", one, node.add("Shape", port.name))
    for position in (at for at in node.layer.padding_inputs if at < len(node.inputs)):
        lengths = node.add("Unsqueeze", node.cast(position, "bool"), node.integers(1))
        port.following = node.add("Where", lengths, port.following, port.name)
    return node.add("Equal", port.name, one)


CARRIERS: dict[type, Callable[[Export, Ports], list[str]]] = {
    Begin: _begin,
    History: _history,
    Resume: _resume,
    Keep: _keep,
}
