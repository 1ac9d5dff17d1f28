"""A small graph that is a setting of a layer."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, Use, checked, conditions, infer, sizes

_Names: TypeAlias = tuple[str, ...]
_Uses: TypeAlias = tuple[tuple[str, str, bool], ...]
_Part: TypeAlias = tuple[str, tl.Layer, tuple[str | None, ...], _Names, _Uses]
_UNSHAPED: Any = None


class Body(NamedTuple):
    """Nodes that read only `inputs`. Weights are inputs too, so the outer graph owns them.

    It is made of tuples, so that it is saved as any other setting is.

    Attributes:
        inputs: The names of the values that it is given, in order.
        parts: Each node's name, layer, inputs, outputs and (role, value, transposed) parameters.
        outputs: The names of the values that it gives.
    """

    inputs: _Names
    parts: tuple[_Part, ...]
    outputs: _Names

    @classmethod
    def of(cls, inputs: Iterable[str], nodes: Iterable[Node], outputs: Iterable[str]) -> "Body":
        """Return the body that holds these nodes."""

        def part(node: Node) -> _Part:
            uses = tuple((role, use.name, use.transposed) for role, use in node.parameters.items())
            return node.name, node.layer, node.inputs, node.outputs, uses

        return cls(tuple(inputs), tuple(map(part, nodes)), tuple(outputs))

    def placed(self, prefix: str, given: Sequence[Any]) -> tuple[list[Node], list[str]]:
        """Return the nodes as they read the values `given`, and the names of their results."""
        outer = dict(zip(self.inputs, given, strict=True))

        def value(name: Any) -> Any:
            return name and outer.get(name, prefix + name)

        nodes = [
            Node(
                prefix + name,
                layer,
                tuple(map(value, inputs)),
                tuple(map(value, outputs)),
                {role: Use(value(source), transposed) for role, source, transposed in uses},
            )
            for name, layer, inputs, outputs, uses in self.parts
        ]
        return nodes, list(map(value, self.outputs))

    def graph(self) -> Graph:
        """Return it as a graph that takes any shapes, with outputs named by their positions."""
        sources = tuple(tl.Input(name, _UNSHAPED) for name in self.inputs)
        outputs = {str(at): name for at, name in enumerate(self.outputs)}
        return Graph(sources, (), tuple(self.placed("", self.inputs)[0]), outputs)

    def infer(
        self, inputs: Sequence[tl.Spec], dtype: DTypeLike
    ) -> tuple[list[tl.Site], dict[str, tl.Spec]]:
        """Return the sites that are left after folding, and the spec of every value."""
        with conditions.comparing_formulas():
            return infer(self.graph(), dict(zip(self.inputs, inputs, strict=True)), dtype)

    def output_specs(self, inputs: Sequence[tl.Spec], dtype: DTypeLike) -> tuple[tl.Spec, ...]:
        """Apply the shape rules of the nodes."""
        specs = self.infer(inputs, dtype)[1]
        return tuple(specs[name] for name in self.outputs)

    def draws_noise(self) -> bool:
        """Whether a layer at any depth, such as a dropout, may use random numbers."""
        layers = [part[1] for part in self.parts]
        return any(each.noise if isinstance(each, tl.Cell) else each.stochastic for each in layers)

    def deciding(self, outputs: Iterable[int] = ()) -> set[int]:
        """Return the positions of the inputs that decide a shape, or the `outputs` that do."""
        graph = self.graph()
        readers = [
            Node(f"output {at} decides", tl.layers.Reshape(), (None, self.outputs[at]), ())
            for at in outputs
        ]
        found = attrs.evolve(graph, nodes=(*graph.nodes, *readers)).deciding_values()
        return {at for at, name in enumerate(self.inputs) if name in found}

    def read(self) -> set[int]:
        """Return the positions of the inputs of which more than the shape is read."""
        nodes = self.graph().nodes
        found = {name for node in nodes for name in node.reads(without=node.layer.shape_inputs)}
        return {at for at, name in enumerate(self.inputs) if name in found or name in self.outputs}


def as_body(given: object) -> Body:
    """Convert a setting, as it is saved, and check that its nodes are wired."""
    body = Body(*checked("A body", given, tuple[_Names, tuple[_Part, ...], _Names]))
    body.graph()
    return body


def cache_key(specs: Iterable[tl.Spec]) -> tuple[tuple[tl.Spec, bytes | None], ...]:
    """Return each spec with its value's bytes, since specs are equal whatever their values."""
    return tuple((spec, None if spec.value is None else spec.value.tobytes()) for spec in specs)


def merged(first: tl.Spec, second: tl.Spec) -> tl.Spec:
    """Return what holds of a value that has either spec. Of two ranks, it takes the second."""
    with conditions.comparing_formulas():
        pairs = zip(first.shape, second.shape, strict=False)
        shape = [a if a == b else sizes.Size.unknown() for a, b in pairs]
    return second.with_shape(*(shape if first.ndim == second.ndim else second.shape))


def float_type(specs: Iterable[tl.Spec]) -> np.dtype:
    """Return the dtype of the largest float, which stands for that of the model."""
    floats = [spec for spec in specs if spec.dtype.kind == "f"]
    return (
        max(floats, key=lambda spec: sizes.lowest(spec.size)).dtype
        if floats
        else np.dtype("float32")
    )


class Inlining:
    """The nodes that take the place of one, as they are added."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.nodes: list[Node] = []

    def add_many(
        self, layer: tl.Layer, count: int, *inputs: str | None, **roles: Use
    ) -> tuple[str, ...]:
        """Add a layer that has `count` outputs."""
        name = f"{self._node.name} > {type(layer).__name__.lower()} {len(self.nodes)}"
        outputs = tuple(f"{name}:{at}" for at in range(count))
        self.nodes.append(Node(name, layer, inputs, outputs, roles))
        return outputs

    def add(self, layer: tl.Layer, *inputs: str | None) -> str:
        """Add a layer, and return its output."""
        return self.add_many(layer, 1, *inputs)[0]

    def constant(self, array: tl.Array) -> str:
        """Add a constant that keeps its dtype."""
        dtype: Any = array.dtype.name if array.dtype.kind == "f" else None
        return self.add(tl.layers.Constant(array, dtype))

    def run(self, body: Body, inputs: Sequence[Any], label: str) -> list[str]:
        """Add a body's nodes, and return its results."""
        nodes, results = body.placed(f"{self._node.name} > {label} > ", inputs)
        self.nodes += nodes
        return results

    def giving(self, results: Sequence[Any]) -> list[Node]:
        """Return all the nodes, and views that give `results` the names of the outputs."""
        for result, output in zip(results, self._node.outputs, strict=True):
            self.add(tl.layers.Identity(), result)
            self.nodes[-1] = attrs.evolve(self.nodes[-1], outputs=(output,))
        return self.nodes


@attrs.frozen
class Nesting(tl.Layer):
    """A layer that holds bodies, and that other nodes usually replace at binding."""

    backward_reads = ("inputs",)

    def outlines(self, node: Node) -> list[list[Node]]:
        """Return nodes that use the inputs as this one does: each branch, or one step."""
        return []

    def _alone(self, inputs: int, outputs: int) -> Body:
        """Return a body that holds only this layer, for a caller who does not inline it."""
        given = tuple(f"input {at}" for at in range(inputs))
        results = tuple(f"output {at}" for at in range(outputs))
        return Body.of(given, [Node("body", self, given, results)], results)
