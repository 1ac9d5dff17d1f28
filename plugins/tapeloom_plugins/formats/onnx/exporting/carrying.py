"""Exporters of the layers that carry state between chunks, for `state=True`."""

from collections.abc import Callable

import attrs
import onnx

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.exporting.nodes import NodeWriter
from tapeloom_plugins.formats.onnx.exporting.writing import END, Draft, Export, sources_in
from tapeloom_plugins.streaming.carriers import Keep, Resume
from tapeloom_plugins.streaming.counting import CLOCK
from tapeloom_plugins.streaming.plan import StreamingPlan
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

    def open(self, key: str, shape: tl.Shape) -> Port:
        """Add a block. One that grows tells the file its size."""
        name, spec = self._draft.fresh(key), tl.Spec(shape, "float32")
        for size, source in sources_in({name: spec}).items():
            self._draft.sources.setdefault(size, source)
        self.by_key[key] = Port(name, spec.axes)
        return self.by_key[key]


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


def _resume(node: Export, ports: Ports) -> list[str]:
    """A learned state is stored as the difference from it, so that zeros stand for the start."""
    layer: Resume = node.layer
    shape = node.specs[0].shape
    blocks = [ports.open(f"{layer.owner}.{block}", shape) for block in layer.blocks]
    pairs = list(zip(blocks, node.inputs, strict=True))
    if not layer.learned:
        flags = ports.open(f"{layer.owner}.started", (shape[0], 1))
        started = node.add("Greater", flags.name, 0)
        return [node.add("Where", started, port.name, initial) for port, initial in pairs]
    for port, initial in pairs:
        port.offset = initial
    return [node.add("Add", port.name, initial) for port, initial in pairs]


def _keep(node: Export, ports: Ports) -> list[str]:
    layer: Keep = node.layer
    y, lengths, *finals = node.inputs
    for block, final in zip(layer.blocks, finals, strict=True):
        port = ports.by_key[f"{layer.owner}.{block}"]
        port.following = node.add("Sub", final, port.offset) if port.offset else final
    if flags := ports.by_key.get(f"{layer.owner}.started"):
        steps = node.add("Unsqueeze", node.cast(1, "bool"), node.integers(1)) if lengths else 1
        flags.following = node.add("Max", flags.name, node.add("CastLike", steps, flags.name))
    return [y, *finals][: layer.count]


CARRIERS: dict[type, Callable[[Export, Ports], list[str]]] = {
    Resume: _resume,
    Keep: _keep,
}
