"""The forward and backward passes over a trainer's graph, node by node."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Names, Node
from tapeloom_plugins.formats.onnx.exporting.sizes import Trial, find_sizes
from tapeloom_plugins.formats.onnx.exporting.traced import traced_activation, tracing_for
from tapeloom_plugins.formats.onnx.exporting.writing import Draft, Export, Hints
from tapeloom_plugins.formats.onnx.training.backward import Backward
from tapeloom_plugins.formats.onnx.training.feeds import Feed
from tapeloom_plugins.formats.onnx.training.layers import check_gradient_is_plain, write_layer
from tapeloom_plugins.formats.onnx.training.losses import Total, write_gate, write_loss
from tapeloom_plugins.formats.onnx.training.rules import RULES
from tapeloom_plugins.formats.onnx.training.values import Values, declare
from tapeloom_plugins.formulas.recording import TraceError

_UNWRITTEN = "Unwritten"


class Passes:
    """A graph that is being written as it trains. A node that fails does not hide later ones.

    Attributes:
        draft: The operators so far.
        inputs: The declarations of the model's inputs, and of the losses'.
        totals: Each loss's, by its node's name.
        updates: The new values of statistics, by parameter.
        problems: What cannot be written, by where it is.
    """

    def __init__(
        self, graph: Graph, dtype: Any, statistics: Collection[str], stopped: Collection[str]
    ) -> None:
        self._graph, self._dtype = graph, dtype
        self._statistics, self._stopped = set(statistics), stopped
        self._sizes, self._hints = find_sizes(graph, dtype), Hints()
        sources = [s.name for s in graph.inputs] + [str(p.name) for p in graph.parameters]
        self._names = {name: name for name in sources}
        self._spans: list[tuple[Node, slice]] = []
        self.draft = Draft(Names(sources), traced_activation, hints=self._hints)
        self.totals: dict[str, Total] = {}
        self.updates: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        for name in sources:
            self._bind(name, name)
        for parameter in graph.parameters:
            self._hints.types[str(parameter.name)] = dtype, parameter.shape
        self.inputs = [declare(s.name, *self._hints.types[s.name]) for s in graph.inputs]

    def export(self, name: str) -> Export:
        """Return a place to write floats that belong to no node."""
        return Export(self.draft, name, None, (), {}, (), (), (tl.Spec((), self._dtype),))

    @contextlib.contextmanager
    def noting(self, place: object) -> Iterator[None]:
        """Add a refusal to the problems, and carry on."""
        try:
            yield
        except TraceError as error:
            self.problems.setdefault(str(place), f"has code that cannot be traced. {error.cause}")
        except tl.UsageError as error:
            self.problems.setdefault(str(place), str(error))

    def forward(self) -> None:
        """Write every node."""
        for node in self._graph.nodes:
            start, results = len(self.draft.nodes), None
            export = self._export_of(node)
            with self.noting(node), tracing_for(self.draft):
                results = self._write(node, export)
            if results is None:
                del self.draft.nodes[start:]
                reads = [self._names[name] for name in sorted(node.differentiable_reads())]
                results = export.add_many(_UNWRITTEN, len(node.outputs), *reads, domain=_UNWRITTEN)
                self.totals[node.name] = Total(results[0], results[0])
            for value, name in zip(node.outputs, results, strict=True):
                self._bind(value, name)
            self._spans.append((node, slice(start, len(self.draft.nodes))))

    def backward(self, seeds: Mapping[str, str], trained: Sequence[str]) -> dict[str, str]:
        """Go back from the gradients of some values, and return those of the parameters."""
        nodes = self.draft.nodes
        forward = nodes[: self._spans[-1][1].stop]
        values = Values(forward, self._hints, self._dtype)
        backward = Backward(RULES, values, values.varying(forward, trained), dict(seeds))
        reached = self._reached(trained)
        for node, span in reversed(self._spans):
            if node.name not in reached:
                continue
            export, is_written = self.export(f"{node.name}/gradient"), False
            with self.noting(node), tracing_for(self.draft):
                check_gradient_is_plain(node.layer)
                backward.through(export, nodes[span])
                is_written = True
            if not is_written:  # No file will come of it, but earlier nodes are still checked.
                for name in node.differentiable_reads():
                    backward.give(export, self._names[name], self._names[name])
        return {name: backward.gradient_of(self.export(name), name) for name in trained}

    def _reached(self, trained: Collection[str]) -> set[str]:
        """Return the nodes whose backward pass a trainer runs, whatever their operators show."""
        nodes = [node for node in self._graph.nodes if node.name not in self._stopped]
        varying, wanted, reached = set(trained), set(self._graph.outputs.values()), set()
        for node in nodes:
            if node.differentiable_reads() & varying:
                varying.update(k for k in node.outputs if self._sizes.specs[k].dtype.kind == "f")
        for node in reversed(nodes):
            if any(name in wanted and name in varying for name in node.outputs):
                wanted |= node.differentiable_reads()
                reached.add(node.name)
        return reached

    def _bind(self, value: str, name: str) -> None:
        self._names[value] = name
        self._hints.types.setdefault(
            name, (self._sizes.specs[value].dtype, self._sizes.shapes[value])
        )

    def _export_of(self, node: Node) -> Export:
        specs, shapes = self._sizes.specs, self._sizes.shapes
        export = Export(
            self.draft,
            node.name,
            node.layer,
            inputs=(),
            parameters={},
            specs=tuple(specs[name] if name else None for name in node.inputs),
            shapes=tuple(shapes[name] if name else None for name in node.inputs),
            outputs=tuple(specs[name] for name in node.outputs),
        )

        def read(value: str, *, passes: bool) -> str:
            name = self._names[value]
            if passes and node.name not in self._stopped:
                return name
            copy = export.whole(name, "stop", name)
            self._hints.types[copy] = self._hints.types[name]
            return copy

        for role, use in node.parameters.items():
            name = read(use.name, passes=True)
            if use.gradient_scale != 1:
                name = export.whole(name, "scale gradient", name, setting=use.gradient_scale)
            export.parameters[role] = export.add("Transpose", name) if use.transposed else name
        closed = node.layer.constant_inputs
        inputs = (read(k, passes=at not in closed) if k else "" for at, k in enumerate(node.inputs))
        return attrs.evolve(export, inputs=tuple(inputs))

    def _write(self, node: Node, export: Export) -> list[str]:
        layer = node.layer
        updated = {
            k: use.name for k, use in node.parameters.items() if use.name in self._statistics
        }
        trials = functools.partial(self._trials, node, updating=bool(updated))
        if isinstance(layer, Feed):
            (value,), name = node.outputs, self.draft.fresh(layer.name)
            self.inputs.append(declare(name, export.dtype, self._sizes.shapes[value]))
            return [name]
        if isinstance(layer, tl.Loss):
            total = self.totals[node.name] = write_loss(export, trials)
            parts = (export.add("Unsqueeze", part, export.integers(0)) for part in total)
            return [export.add("Concat", *parts, axis=0)]
        label, _, gate = node.name.rpartition(".")
        if label in self._graph.outputs and gate in ("prediction", "target"):
            return [write_gate(export, int(gate == "target"))]
        exporter = self.draft.exporter("layers", layer)
        results = write_layer(export, exporter, trials, updating=bool(updated))
        self.updates |= {updated[k]: name for k, name in export.updates.items() if k in updated}
        return results

    def _trials(self, node: Node, *, updating: bool) -> list[Trial]:
        return [
            attrs.evolve(trial, site=attrs.evolve(trial.site, training=True, updating=updating))
            for trial in self._sizes.trials(node, self._dtype, stateful=False)
        ]
