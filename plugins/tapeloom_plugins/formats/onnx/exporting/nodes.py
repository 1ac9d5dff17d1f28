"""What every writer of a graph's nodes shares, which includes writing branches and loops."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from numpy.typing import DTypeLike
from onnx import GraphProto, helper

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.formats.onnx.exporting.bodies import WRITE_BACK, Inner, bodies_of
from tapeloom_plugins.formats.onnx.exporting.free_axes import sources_in
from tapeloom_plugins.formats.onnx.exporting.sizes import Specs
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export, declare
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.formulas.tracer import has_exporter
from tapeloom_plugins.layers.control.branch import If
from tapeloom_plugins.layers.control.counter import LoopCounter
from tapeloom_plugins.layers.control.loop import Loop


class NodeWriter:
    """The writer of a graph's nodes, or of a body's.

    Attributes:
        draft: The operators so far.
        specs: Those of the graph's values.
        dtype: That of the model's floats.
        names: Each value's ONNX name.
        is_inner: Whether it writes a body.
    """

    def __init__(self, draft: Draft, specs: Specs, dtype: DTypeLike) -> None:
        self.draft, self.specs, self.dtype = draft, specs, dtype
        self.names: dict[str, str] = {}
        self.is_inner = False

    def write_layer(self, node: Node, export: Export) -> list[str]:
        """Write a node that has no body, and return its outputs."""
        raise NotImplementedError

    def bind(self, value: str, name: str) -> None:
        """Note a value's ONNX name."""
        self.names[value] = name
        spec, sources = self.specs[value], self.draft.sources
        sources |= {k: source for k, source in sources_in({name: spec}).items() if k not in sources}

    def inside(self, draft: Draft) -> Self:
        """Return the writer of a body."""
        writer = copy.copy(self)
        writer.draft, writer.is_inner = draft, True
        return writer

    def export_of(self, node: Node) -> Export:
        """Return a node as its exporter sees it."""
        specs = self.specs
        export = Export(
            self.draft,
            node.name,
            node.layer,
            inputs=tuple(self.names[name] if name else "" for name in node.inputs),
            parameters={},
            specs=tuple(specs[name] if name else None for name in node.inputs),
            shapes=tuple(specs[name].axes if name else None for name in node.inputs),
            outputs=tuple(specs[name] for name in node.outputs),
        )
        for role, use in node.parameters.items():
            name = self.names[use.name]
            export.parameters[role] = export.add("Transpose", name) if use.transposed else name
        return export

    def write_node(self, node: Node) -> list[str]:
        """Write a node, and return its outputs."""
        export, layer = self.export_of(node), node.layer
        if not (bodies := bodies_of(node)):
            token = has_exporter.set(lambda each: bool(self.draft.exporter("activations", each)))
            try:
                return self.write_layer(node, export)
            finally:
                has_exporter.reset(token)
        self.check_bodies(node, bodies)
        if isinstance(layer, Loop):
            return self._scan(export, *bodies)
        if isinstance(layer, LoopCounter):
            return self._counter(export, *bodies)
        then, otherwise = (self._graph_of(export, each, 0, each.results) for each in bodies)
        count = len(node.outputs)
        return export.add_many("If", count, export.input, then_branch=then, else_branch=otherwise)

    def check_bodies(self, node: Node, bodies: Sequence[Inner]) -> None:
        """Later nodes and steps are written for one rank and the fixed sizes, so keep to those."""
        layer, specs = node.layer, self.specs
        for inner in bodies if isinstance(layer, If) else ():
            for output, result in zip(node.outputs, inner.results, strict=True):
                if sizes.differ(wanted := specs[output].shape, own := specs[result].shape):
                    raise tl.UsageError(
                        f"gives {own} in one branch and {wanted} in the other. {WRITE_BACK}"
                    )
        states = bodies[0].inputs[: layer.states] if isinstance(layer, Loop) else []
        pairs = zip(states, bodies[0].results, strict=False)
        if any(sizes.differ(*(specs[name].shape for name in pair)) for pair in pairs):
            raise tl.UsageError(f"has a state whose shape changes from step to step. {WRITE_BACK}")

    def _scan(self, export: Export, inner: Inner) -> list[str]:
        states, sequences = export.layer.states, export.layer.sequences
        body = self._graph_of(export, inner, states + sequences, inner.results)
        moving, count = export.inputs[: states + sequences], len(inner.results)
        return export.add_many("Scan", count, *moving, body=body, num_scan_inputs=sequences)

    def _counter(self, export: Export, inner: Inner) -> list[str]:
        """ONNX's Loop also hands its body the condition, and gives the steps' numbers last."""
        count, scalar = export.layer.counters, export.integers()
        body = self._graph_of(export, inner, 1 + count, [*inner.results, inner.inputs[0]])
        body.input[0].CopyFrom(declare(body.input[0].name, "int64", ()))
        body.input.insert(1, declare(self.draft.fresh(f"{export.name}/going"), bool, ()))
        bounds = (
            export.add("Reshape", v, scalar) for v in (export.cast(0, "int64"), export.inputs[1])
        )
        given = export.inputs[2 : 2 + count]
        *others, steps = export.add_many("Loop", len(inner.results), *bounds, *given, body=body)
        return [steps, *others]

    def _graph_of(
        self, export: Export, inner: Inner, own: int, results: Sequence[str]
    ) -> GraphProto:
        """Write a body. Only its first `own` values are inputs; it reads the rest from outside."""
        inside, draft = export.inside()
        writer = self.inside(draft)
        for at, (value, source) in enumerate(zip(inner.inputs, inner.sources, strict=True)):
            writer.bind(value, draft.fresh(value) if at < own else export.inputs[source])
        for node in inner.nodes:
            try:
                names = writer.write_node(node)
            except tl.UsageError as error:
                raise tl.UsageError(f"holds {node}, which {reason_for(error)}") from error
            for value, name in zip(node.outputs, names, strict=True):
                writer.bind(value, name)
        inputs = {self.names[value]: value for value in inner.inputs[:own]}
        outputs = {inside.add("Identity", self.names[value]): value for value in results}

        def declared(values: Mapping[str, str]) -> list[Any]:
            specs = self.specs  # ONNX Runtime's Scan needs ranks, and may not infer them.
            return [declare(k, specs[v].dtype, [None] * specs[v].ndim) for k, v in values.items()]

        return helper.make_graph(
            draft.nodes, draft.fresh(f"{export.name}/body"), declared(inputs), declared(outputs)
        )


def reason_for(error: tl.UsageError) -> str:
    """Return why a node cannot be written, as words that follow its name."""
    if isinstance(error, TraceError):
        return f"needs {error.method} to be traced, which fails. {error.cause}"
    return str(error)
