"""What the writers of a model and of a training step share, which includes branches and loops."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Names, Node, sizes
from tapeloom_plugins.formats.onnx.exporting.specs import WRITE_BACK, Inner, Specs, bodies_of
from tapeloom_plugins.formats.onnx.exporting.traced import traced_activation
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export, declare, sources_in
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.layers.control.branch import If
from tapeloom_plugins.layers.control.counter import LoopCounter
from tapeloom_plugins.layers.control.loop import Loop


class NodeWriter:
    """The writer of a graph's nodes, or of a body's. A node that fails does not hide later ones.

    Attributes:
        draft: The operators so far.
        specs: Those of the graph's values.
        dtype: That of the model's floats.
        inputs: The declarations of the inputs that must be fed.
        names: Each value's ONNX name.
        problems: What cannot be written, by where it is.
        is_inner: Whether it writes a body.
    """

    if_untraceable = ""
    """Advice that follows the reason why some code cannot be traced."""

    def __init__(self, graph: Graph, dtype: DTypeLike) -> None:
        sources = [source.name for source in graph.inputs] + [str(p.name) for p in graph.parameters]
        self.draft = Draft(Names(sources), traced_activation)
        self.specs, self.dtype = (specs := Specs.of(graph, dtype)), np.dtype(dtype)
        self.inputs = [
            declare(s.name, specs[s.name].dtype, specs[s.name].axes) for s in graph.inputs
        ]
        self.names: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        self.is_inner = False
        for name in sources:
            self.bind(name, name)

    def write_layer(self, node: Node, export: Export) -> Sequence[str]:
        """Write a node that has no body, and return its outputs."""
        raise NotImplementedError

    def bind(self, value: str, name: str) -> None:
        """Note a value's ONNX name."""
        self.names[value] = name
        for size, source in sources_in({name: self.specs[value]}).items():
            self.draft.sources.setdefault(size, source)

    @contextlib.contextmanager
    def noting(self, place: object) -> Iterator[None]:
        """Add a refusal to the problems, and carry on."""
        try:
            yield
        except TraceError as error:
            reason = f"needs {error.method} to be traced, which fails. {error.cause}"
            self.problems.setdefault(str(place), reason + self.if_untraceable)
        except tl.UsageError as error:
            self.problems.setdefault(str(place), str(error))

    def export(self, name: str) -> Export:
        """Return a place to write floats that belong to no node."""
        return Export(self.draft, name, self.dtype)

    def export_of(self, node: Node) -> Export:
        """Return a node as its exporter sees it."""
        site, parameters = self.specs.site(node, self.dtype), dict[str, str]()
        inputs = tuple(self.names[name] if name else "" for name in node.inputs)
        place = self.draft, node.name, site.outputs[0].dtype
        export = Export(*place, node.layer, inputs, parameters, site.inputs, site.outputs, site)
        for role, use in node.parameters.items():
            name = self.names[use.name]
            parameters[role] = export.add("Transpose", name) if use.transposed else name
        return export

    def run(self, nodes: Iterable[Node]) -> None:
        """Write nodes."""
        for node in self.specs.inlined(nodes, self.dtype):
            names: Sequence[str] = node.outputs
            with self.noting(node):
                export = self.export_of(node)
                if bodies := bodies_of(node):
                    self._check_bodies(node, bodies)
                    names = self.write_nesting(node, export, bodies)
                else:
                    names = self.write_layer(node, export)
            for value, name in zip(node.outputs, names, strict=True):
                self.bind(value, name)

    def _check_bodies(self, node: Node, bodies: Sequence[Inner]) -> None:
        """Later nodes and steps are written for one rank and the fixed sizes, so keep to those."""
        layer, specs = node.layer, self.specs
        for inner in bodies if isinstance(layer, If) else ():
            for output, result in zip(node.outputs, inner.results, strict=True):
                if sizes.differ(wanted := specs[output].shape, own := specs[result].shape):
                    raise tl.UsageError(
                        f"gives {own} in one branch and {wanted} in the other. {WRITE_BACK}"
                    )
        for at in range(layer.states) if isinstance(layer, Loop) else ():
            if sizes.differ(specs[bodies[0].inputs[at]].shape, specs[bodies[0].results[at]].shape):
                raise tl.UsageError(
                    f"has a state whose shape changes from step to step. {WRITE_BACK}"
                )

    def write_nesting(self, node: Node, export: Export, bodies: Sequence[Inner]) -> list[str]:
        """Write a branch or a loop, and return its outputs."""
        layer, inner, outer = node.layer, bodies[0], export.inputs
        given = [self.specs[value] for value in inner.inputs.values()]
        results = [self.specs[value] for value in inner.results]

        def write(inside: Export, *own: str, side: int = 0) -> list[str]:
            """The body's `own` inputs take the place of the node's first ones."""
            names = [*own, *outer[len(own) :]]
            return self.inside(inside, bodies[side], names).write_body(bodies[side])

        if isinstance(layer, Loop):
            moving = layer.states + layer.sequences
            settings = {"num_scan_inputs": layer.sequences}
            body = export.body(write, given[:moving], results)
            return export.add_many("Scan", len(results), *outer[:moving], body=body, **settings)
        if not isinstance(layer, LoopCounter):
            return export.branch(
                outer[0], lambda inside, at: write(inside, side=at), export.outputs
            )

        def count(inside: Export, step: str, going: str, *counters: str) -> list[str]:
            """ONNX's Loop also hands its body the condition, and gives the steps' numbers last."""
            return [*write(inside, going, step, *counters), step]

        step, counters = tl.Spec((), "int64"), outer[2 : 2 + layer.counters]
        own = [step, tl.Spec((), bool), *given[1 : 1 + layer.counters]]
        body, scalar = export.body(count, own, [*results, step]), export.integers()
        bounds = (export.add("Reshape", v, scalar) for v in (export.cast(0, "int64"), outer[1]))
        *others, steps = export.add_many("Loop", len(results), *bounds, *counters, body=body)
        return [steps, *others]

    def inside(self, export: Export, inner: Inner, names: Sequence[str]) -> Self:
        """Return the writer of a body, given the ONNX values that stand for its node's inputs."""
        writer = copy.copy(self)
        writer.draft, writer.problems, writer.is_inner = export.draft, {}, True
        for at, value in inner.inputs.items():
            writer.bind(value, names[at])
        return writer

    def write_body(self, inner: Inner) -> list[str]:
        """Write the body that this writer was made for, and return its results."""
        self.run(inner.nodes)
        for place, reason in self.problems.items():
            raise tl.UsageError(f"holds {place}, which {reason}")
        return [self.names[value] for value in inner.results]
