"""The forward and backward passes over a trainer's graph, node by node."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Names, Node
from tapeloom_plugins.formats.onnx.exporting.nodes import NodeWriter, reason_for
from tapeloom_plugins.formats.onnx.exporting.sizes import Specs
from tapeloom_plugins.formats.onnx.exporting.traced import traced_activation
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export, Hints, declare
from tapeloom_plugins.formats.onnx.training.backward import Backward
from tapeloom_plugins.formats.onnx.training.feeds import Feed
from tapeloom_plugins.formats.onnx.training.layers import (
    check_gradient_is_plain,
    check_in_body,
    write_as_it_trains,
)
from tapeloom_plugins.formats.onnx.training.losses import Total, write_gate, write_loss
from tapeloom_plugins.formats.onnx.training.rules import RULES
from tapeloom_plugins.formats.onnx.training.values import Values

_UNWRITTEN = "Unwritten"


class Passes(NodeWriter):
    """A graph that is being written as it trains. A node that fails does not hide later ones.

    Attributes:
        inputs: The declarations of the model's inputs, and of the losses'.
        totals: Each loss's, by its node's name.
        updates: The new values of statistics, by parameter.
        problems: What cannot be written, by where it is.
    """

    def __init__(
        self, graph: Graph, dtype: Any, statistics: Collection[str], stopped: Collection[str]
    ) -> None:
        sources = [s.name for s in graph.inputs] + [str(p.name) for p in graph.parameters]
        self._hints = Hints()
        draft = Draft(Names(sources), traced_activation, hints=self._hints)
        super().__init__(draft, Specs.of(graph, dtype), dtype)
        self._graph, self._statistics, self._stopped = graph, set(statistics), stopped
        self._spans: list[tuple[Node, slice]] = []
        self.totals: dict[str, Total] = {}
        self.updates: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        for name in sources:
            self.bind(name, name)
        for parameter in graph.parameters:
            self._hints.types[str(parameter.name)] = dtype, parameter.shape
        self.inputs = [declare(s.name, *self._hints.types[s.name]) for s in graph.inputs]

    def export(self, name: str) -> Export:
        """Return a place to write floats that belong to no node."""
        return Export(self.draft, name, None, (), {}, (), (), (tl.Spec((), self.dtype),))

    @contextlib.contextmanager
    def noting(self, place: object) -> Iterator[None]:
        """Add a refusal to the problems, and carry on."""
        try:
            yield
        except tl.UsageError as error:
            self.problems.setdefault(str(place), reason_for(error))

    def forward(self) -> None:
        """Write every node."""
        for node in self._graph.nodes:
            start, results = len(self.draft.nodes), None
            with self.noting(node):
                results = self.write_node(node)
            if results is None:
                del self.draft.nodes[start:]
                reads = [self.names[name] for name in sorted(node.differentiable_reads())]
                export = self.export(node.name)
                results = export.add_many(_UNWRITTEN, len(node.outputs), *reads, domain=_UNWRITTEN)
                self.totals[node.name] = Total(results[0], results[0])
            for value, name in zip(node.outputs, results, strict=True):
                self.bind(value, name)
            self._spans.append((node, slice(start, len(self.draft.nodes))))

    def backward(self, seeds: Mapping[str, str], trained: Sequence[str]) -> dict[str, str]:
        """Go back from the gradients of some values, and return those of the parameters."""
        nodes = self.draft.nodes
        forward = nodes[: self._spans[-1][1].stop]
        values = Values(forward, self._hints, self.dtype)
        backward = Backward(RULES, values, values.varying(forward, trained), dict(seeds))
        reached = self._reached(trained)
        for node, span in reversed(self._spans):
            if node.name not in reached:
                continue
            export, is_written = self.export(f"{node.name}/gradient"), False
            with self.noting(node):
                check_gradient_is_plain(node.layer)
                backward.through(export, nodes[span])
                is_written = True
            if not is_written:  # No file will come of it, but earlier nodes are still checked.
                for name in node.differentiable_reads():
                    backward.give(export, self.names[name], self.names[name])
        return {name: backward.gradient_of(self.export(name), name) for name in trained}

    def _reached(self, trained: Collection[str]) -> set[str]:
        """Return the nodes whose backward pass a trainer runs, whatever their operators show."""
        nodes = [node for node in self._graph.nodes if node.name not in self._stopped]
        varying, wanted, reached = set(trained), set(self._graph.outputs.values()), set()
        for node in nodes:
            if node.differentiable_reads() & varying:
                varying.update(k for k in node.outputs if self.specs[k].dtype.kind == "f")
        for node in reversed(nodes):
            if any(name in wanted and name in varying for name in node.outputs):
                wanted |= node.differentiable_reads()
                reached.add(node.name)
        return reached

    def export_of(self, node: Node) -> Export:
        """Return a node whose inputs pass on only the gradients that they do in a trainer."""
        export, is_stopped = super().export_of(node), node.name in self._stopped

        def stopped(name: str) -> str:
            copy = export.whole(name, "stop", name)
            if name in self._hints.types:
                self._hints.types[copy] = self._hints.types[name]
            return copy

        for role, use in node.parameters.items():
            name, scale = export.parameters[role], use.gradient_scale
            if use.name in self.updates:  # An earlier node has moved this statistic.
                export.parameters[role] = stopped(self.updates[use.name])
            elif is_stopped:
                export.parameters[role] = stopped(name)
            elif scale != 1:
                export.parameters[role] = export.whole(name, "scale gradient", name, setting=scale)
        inputs = (
            stopped(name) if name and (is_stopped or at in node.layer.constant_inputs) else name
            for at, name in enumerate(export.inputs)
        )
        return attrs.evolve(export, inputs=tuple(inputs))

    def write_layer(self, node: Node, export: Export) -> list[str]:
        """Write a layer, a loss or one of a loss's inputs."""
        if self.is_inner:
            check_in_body(node.layer)
        layer = node.layer
        # A batch norm in a body keeps its statistics, since the names there are the body's own.
        updated = {
            k: use.name for k, use in node.parameters.items() if use.name in self._statistics
        }
        site = attrs.evolve(
            self.specs.site(node, self.dtype), training=True, updating=bool(updated)
        )
        if isinstance(layer, Feed):
            (value,), name = node.outputs, self.draft.fresh(layer.name)
            self.inputs.append(declare(name, export.dtype, self.specs[value].axes))
            return [name]
        if isinstance(layer, tl.Loss):
            total = self.totals[node.name] = write_loss(export, site)
            parts = (export.add("Unsqueeze", part, export.integers(0)) for part in total)
            return [export.add("Concat", *parts, axis=0)]
        label, _, gate = node.name.rpartition(".")
        if label in self._graph.outputs and gate in ("prediction", "target"):
            return [write_gate(export, int(gate == "target"))]
        exporter = self.draft.exporter("layers", layer)
        results = write_as_it_trains(export, exporter, site, updating=bool(updated))
        self.updates |= {updated[k]: name for k, name in export.updates.items() if k in updated}
        return results
