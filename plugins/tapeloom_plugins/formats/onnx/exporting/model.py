"""Exporting a model as a new ONNX graph."""

from collections.abc import Mapping, Sequence

import attrs
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import Graph, Node, checked
from tapeloom_plugins.formats.onnx.exporting.carrying import (
    CARRIERS,
    Ports,
    note_hop,
    require_whole_hops,
    without_blanks,
)
from tapeloom_plugins.formats.onnx.exporting.folding import fold_output_copies
from tapeloom_plugins.formats.onnx.exporting.nodes import NodeWriter
from tapeloom_plugins.formats.onnx.exporting.traced import traced
from tapeloom_plugins.formats.onnx.exporting.writing import OPSET, Export, declare
from tapeloom_plugins.formats.onnx.protos import prune
from tapeloom_plugins.formats.onnx.trainable import record_trainable
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.planning import plan_streaming
from tapeloom_plugins.streaming.timing import Steps

_IR_VERSION = 9  # The oldest that has the opset, so that as many runtimes as possible read it.


def export_model(model: tl.Model, *, state: bool = False) -> onnx.ModelProto:
    """Return the model, as it predicts, with its own names for inputs, outputs and parameters.

    With `state`, each block of carried state is an input `node.block` and an output
    `node.block.next`.
    """
    graph = exported_graph(model.graph)
    if model.parameters.flat.nbytes >= onnx.checker.MAXIMUM_PROTOBUF:
        raise tl.UsageError("An ONNX file holds less than 2 GB of weights. Save a .tape instead.")
    plan = None
    if checked("state", state, bool):
        plan = plan_streaming(graph, model.dtype)
        graph = exported_graph(plan.graph)
    writer = _Writer(graph, model.dtype, plan)
    weights = model.parameters.on_host()
    writer.draft.initializers += [
        numpy_helper.from_array(weights[str(p.name)], p.name) for p in graph.parameters
    ]
    proto = checked_model(writer.write(), {"": OPSET})
    note_hop(proto, plan.hop if plan else 1)
    record_trainable(proto, graph)
    return proto


def checked_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    """Return the file for what a graph's outputs need. A domain not in `opsets` is at version 1."""
    prune(graph)
    fold_output_copies(graph)
    domains = sorted({node.domain for node in graph.node} | {""})
    proto = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(domain, opsets.get(domain, 1)) for domain in domains],
        ir_version=_IR_VERSION,
        producer_name="tapeloom",
        producer_version=tl.__version__,
    )
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise tl.UsageError(f"The exported graph is not valid ONNX: {error}") from error
    return proto


def exported_graph(graph: Graph) -> Graph:
    """Drop what no output needs, and fix the batch at 1 where no other size is right."""
    inputs = []
    for source, axis in zip(graph.inputs, graph.batch_axes(), strict=True):
        if graph.one_at_a_time and axis is not None:
            source = attrs.evolve(
                source, shape=(*source.shape[:axis], 1, *source.shape[axis + 1 :])
            )
        inputs.append(source)
    return attrs.evolve(graph.pruned(), inputs=tuple(inputs))


class _Writer(NodeWriter):
    if_untraceable = " Or a plugin can give an exporter through the hook tapeloom_onnx_exporters."

    def __init__(self, graph: Graph, dtype: DTypeLike, plan: StreamingPlan | None) -> None:
        super().__init__(graph, dtype)
        self._graph, self._plan = graph, plan
        self.draft.names.taken.update(graph.outputs)
        self._ports = Ports(self.draft)
        if plan:
            require_whole_hops(self, plan)

    def write(self) -> onnx.GraphProto:
        self.run(self._graph.nodes)
        problems = [f"{place} {reason}" for place, reason in self.problems.items()]
        if self._plan and self._plan.is_plain and not self._ports.by_key and not problems:
            problems.append("state=True needs a layer that carries state, but there is none.")
        sources = {x.name for x in self._graph.inputs} | {p.name for p in self._graph.parameters}
        problems += [
            f"The output {name!r} has the name of an input or a parameter. Rename one of them."
            for name, value in self._graph.outputs.items()
            if name in sources and value != name
        ]
        if problems:
            raise tl.UsageError(f"Cannot export to ONNX. {' '.join(problems)}")
        for at, (name, value) in enumerate(self._graph.outputs.items()):
            result, axes = self.names[value], list(self.specs[value].axes)
            if self._plan and isinstance(steps := self._plan.outputs[at], Steps) and steps.lag:
                result, axes[steps.axis] = without_blanks(self, value, steps), None
            self.draft.give(declare(name, self.specs[value].dtype, axes), result)
        for port in self._ports.by_key.values():
            self.inputs.append(declare(port.name, self.dtype, port.axes))
            following = self.draft.fresh(f"{port.name}.next")
            self.draft.give(declare(following, self.dtype, port.axes), port.following)
        return self.draft.graph(self.inputs)

    def write_layer(self, node: Node, export: Export) -> Sequence[str]:
        if carrier := CARRIERS.get(type(node.layer)):
            return carrier(export, self._ports)
        is_stateful = bool(self._plan and node.name in self._plan.stateful)
        site = self.specs.site(node, self.dtype, stateful=is_stateful)
        carried = {k: self._ports.open(node.state_key(k), s.shape) for k, s in site.state.items()}
        export = attrs.evolve(export, site=site, state={k: p.name for k, p in carried.items()})
        results = (self.draft.exporter("layers", node.layer) or traced)(export)
        results = [results] if isinstance(results, str) else list(results or ())
        if len(results) != len(node.outputs) or export.next_state.keys() != carried.keys():
            raise tl.UsageError(
                f"needs its exporter to return {len(node.outputs)} names and to fill next_state "
                f"for {list(carried)}, but got {results} and {export.next_state}."
            )
        for role, port in carried.items():
            port.following = export.next_state[role]
        return results
