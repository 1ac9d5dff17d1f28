"""A graph as it trains: each node is written, and those that a gradient crosses are also traced."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, Use, sizes
from tapeloom_plugins.formats.onnx.exporting.nodes import NodeWriter
from tapeloom_plugins.formats.onnx.exporting.specs import Inner
from tapeloom_plugins.formats.onnx.exporting.traced import keeping_activations
from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import Export, declare
from tapeloom_plugins.formats.onnx.training.feeds import Feed
from tapeloom_plugins.formats.onnx.training.layers import (
    check_gradient_is_plain,
    differs_in_training,
    draws_noise,
    trace_as_it_trains,
)
from tapeloom_plugins.formulas.contracts import is_built_in
from tapeloom_plugins.formulas.expressions import Expression, constant, leaf, make, traced_as
from tapeloom_plugins.formulas.operations import broadcast, elementwise, transpose
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.layers.control.formulas import formula_for

_DRAWS_OF_A_NODE = 2**20


class Forward(NodeWriter):
    """The writer of a graph in training mode.

    A value that no gradient crosses is written as plain export would, and is a leaf to the others.

    Attributes:
        updates: The new values of statistics, by parameter.
        stateful: The nodes that carry state.
        state: Its blocks by key, on entry.
        next_state: Those that have been worked out, likewise.
        written: The ONNX name of each expression so far.
    """

    def __init__(self, graph: Graph, dtype: DTypeLike, statistics: Collection[str]) -> None:
        super().__init__(graph, dtype)
        self.draft.training = True
        self._statistics, self._crossed = set(statistics), set[str]()
        # Each node numbers its draws apart from the others', or equal ones would be made just once.
        self._first_draws = itertools.count(step=_DRAWS_OF_A_NODE)
        self._traced: dict[str, Expression] = {}
        self.written: dict[Expression, str] = {}
        self.updates: dict[str, Expression] = {}
        self.stateful: Collection[str] = ()
        self.state: dict[str, Expression] = {}
        self.next_state: dict[str, Expression] = {}

    def inside(self, export: Export, inner: Inner, names: Sequence[str]) -> Self:
        writer = super().inside(export, inner, names)
        writer._crossed, writer._traced, writer.written = set(), {}, {}
        return writer

    def given(self, name: str, spec: tl.Spec) -> Expression:
        """Return the leaf that stands for an ONNX value."""
        self.written[found := leaf(name, spec.shape, traced_as(spec.dtype, self.dtype))] = name
        return found

    def expression(self, value: str) -> Expression:
        """Return one of the graph's values."""
        spec = self.specs[value]
        if spec.value is not None and not spec.is_free and spec.size == 1:
            number = constant(spec.value.item(), traced_as(spec.dtype, self.dtype))
            return broadcast(number, spec.shape)
        return self._traced.get(value) or self.given(self.names[value], spec)

    def write(self, name: str, outputs: Iterable[Expression]) -> list[str]:
        """Write what expressions need beyond the graph so far, and return their ONNX names."""
        return translate(self.export(name), outputs, written=self.written)

    def mark(self, nodes: Iterable[Node], results: Iterable[str], sources: Iterable[str]) -> None:
        """Note, before they are written, the nodes between some `sources` and some `results`."""
        nodes, varying, wanted = list(self.specs.inlined(nodes, self.dtype)), {*sources}, {*results}
        for node in nodes:
            if node.differentiable_reads() & varying:
                varying.update(k for k in node.outputs if self.specs[k].dtype.kind == "f")
        for node in reversed(nodes):
            if any(name in wanted and name in varying for name in node.outputs):
                wanted |= node.differentiable_reads()
                self._crossed.add(node.name)

    def write_layer(self, node: Node, export: Export) -> list[str]:
        """Write a layer, a loss or one of a loss's inputs."""
        layer, is_crossed = node.layer, node.name in self._crossed
        if isinstance(layer, Feed):
            name = self.draft.fresh(layer.name)
            self.inputs.append(declare(name, export.dtype, export.outputs[0].axes))
            return [name]
        if self.is_inner and draws_noise(layer):
            raise tl.UsageError(
                "draws noise, which the backward pass of a branch or loop would draw anew. Export "
                "the original model without it."
            )
        # A batch norm in a body keeps its statistics, since the names there are the body's own.
        updated = {
            k: use.name for k, use in node.parameters.items() if use.name in self._statistics
        }
        site = self.specs.site(node, self.dtype, stateful=node.name in self.stateful)
        site = attrs.evolve(site, training=True, updating=bool(updated))
        is_alike = not (updated or site.state or draws_noise(layer))
        exporter = self.draft.exporter("layers", layer) if is_alike else None

        def exported() -> list[str]:
            assert exporter is not None
            return [names] if isinstance(names := exporter(export), str) else list(names)

        if exporter and is_built_in(type(layer)) and not is_crossed:
            return exported()
        try:  # Where a gradient crosses, rewrites see into activations, as they do in a trainer.
            with contextlib.nullcontext() if is_crossed else keeping_activations(self.draft):
                found = self._trace(node, site)
        except TraceError:
            if is_crossed or not exporter or differs_in_training(site):
                raise
            return exported()
        outputs = [found[f"output {at}"] for at in range(len(node.outputs))]
        unknown = set(sizes.free_axes(n for s in site.outputs for n in s.shape))
        if exporter and (formula_for(layer) or unknown - self.draft.sources.keys()):
            names = exported()
            outputs = list(map(self._with_gradient_of, names, site.outputs, outputs))
        else:
            names = self.write(node.name, outputs)
        if is_crossed:
            self._traced.update(zip(node.outputs, outputs, strict=True))
            check_gradient_is_plain(layer)
        for role in site.state:  # Of two nodes that share a block, the later one fills it.
            self.next_state[node.state_key(role)] = found[f"next state {role}"]
        for role, name in updated.items():
            self.updates[name] = update = elementwise("stop", found[f"update of {role}"])
            self.bind(name, *self.write(node.name, [update]))
        return names

    def _with_gradient_of(self, name: str, spec: tl.Spec, formula: Expression) -> Expression:
        """Return an ONNX value, with the gradient of a formula that is not itself written."""
        value = self.given(name, spec)
        both = make("surrogate", [value, broadcast(formula, value.shape)], value.shape, value.dtype)
        self.written[both] = name
        return both

    def _trace(self, node: Node, site: tl.Site) -> dict[str, Expression]:
        inputs = [self.expression(name) if name else None for name in node.inputs]
        parameters = {role: self._used(use) for role, use in node.parameters.items()}
        state = {role: self.state[node.state_key(role)] for role in site.state}
        first_draw = next(self._first_draws)
        return trace_as_it_trains(site, inputs, parameters, self.dtype, first_draw, state)

    def _used(self, use: Use) -> Expression:
        x = self.expression(use.name)
        if use.gradient_scale != 1:
            x = elementwise(
                "surrogate", x, elementwise("multiply", x, constant(use.gradient_scale))
            )
        return transpose(x, range(x.ndim)[::-1]) if use.transposed else x
