"""From an ONNX file to a model."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node, take_snapshot
from tapeloom_plugins.formats.onnx.importing.batching import with_batch_axis
from tapeloom_plugins.formats.onnx.importing.fusing import fuse_gelu
from tapeloom_plugins.formats.onnx.importing.operator import constant_layer
from tapeloom_plugins.formats.onnx.importing.pipelines import fixed_preprocessing, number_labels
from tapeloom_plugins.formats.onnx.importing.reading import read_proto
from tapeloom_plugins.formats.onnx.importing.translation import Translation
from tapeloom_plugins.formats.onnx.importing.weights import can_be_parameter, declare_parameters
from tapeloom_plugins.formats.onnx.layouts import StoredLayouts
from tapeloom_plugins.formats.onnx.protos import graphs_in, names_read
from tapeloom_plugins.formats.onnx.quantized.weights import QuantizedWeights
from tapeloom_plugins.formats.onnx.trainable import read_trainable, with_trainable
from tapeloom_plugins.layers.control.body import Nesting
from tapeloom_plugins.layers.control.loop import Loop


def import_snapshot(path: Path) -> tuple[tl.Snapshot, list[str]]:
    """Return the file as a snapshot, and a list of what is unsupported in it.

    If the list is not empty, the snapshot is incomplete: it can be shown, but not run.
    """
    proto = read_proto(path)
    StoredLayouts(proto).restore()
    QuantizedWeights(proto).restore()
    number_labels(proto.graph)
    translation = Translation(proto)
    initializers = {tensor.name for each in graphs_in(proto.graph) for tensor in each.initializer}
    # What an unsupported node reads is kept, so that a listing shows all of the weights.
    stranded = {
        name
        for node in proto.graph.node
        if translation.missing.intersection(node.output)
        for name in names_read(node)
    }
    trainable = read_trainable(proto)
    if proto.producer_name == "skl2onnx":
        trainable |= fixed_preprocessing(translation.stored)
    del proto
    try:
        graph = with_trainable(_assemble(translation, initializers, stranded), trainable)
    except tl.UsageError as error:
        raise tl.FileError(f"{path} is not a valid ONNX graph: {error}") from error
    if not translation.problems:
        graph = with_batch_axis(graph, translation.dtype)
    model = tl.Model.from_graph(graph, translation.stored, dtype=translation.dtype, backend="numpy")
    snapshot = take_snapshot(model)
    del snapshot["graph"]["inputs"][len(translation.inputs) :]  # They only fill the gaps.
    return snapshot, translation.problems


def _assemble(translation: Translation, initializers: set[str], stranded: set[str]) -> Graph:
    stored, nodes = translation.stored, translation.nodes
    made = {name for node in nodes for name in node.outputs}
    gaps = [tl.Input(name, ()) for name in sorted(translation.missing - made - {""})]
    inputs = (*translation.inputs, *gaps)
    sources = tuple(tl.Parameter(array.shape, name=name) for name, array in stored.items())
    graph = Graph(inputs, sources, fuse_gelu(nodes, stored), translation.outputs)
    if not translation.problems:
        graph = attrs.evolve(graph.pruned(), inputs=inputs)
    read = {*stranded, *graph.outputs.values(), *(n for node in graph.nodes for n in node.reads())}
    deciding = graph.deciding_values()
    weights, constants = {}, []
    node_names = {node.name for node in graph.nodes}
    for name, array in stored.items():
        if name in read and name not in deciding and can_be_parameter(array, translation.dtype):
            weights[name] = array
        elif name in read:
            label = f"{name}.constant" if name in node_names else name
            constants.append(Node(label, constant_layer(array, translation.dtype), (), (name,)))
    parameters = _parameters(weights, graph, initializers)
    return attrs.evolve(graph, parameters=parameters, nodes=(*constants, *graph.nodes))


def _parameters(
    weights: Mapping[str, tl.Array], graph: Graph, initializers: set[str]
) -> tuple[tl.Parameter, ...]:
    """Declare the parameters, by their uses inside branches and loops too."""
    outlined = attrs.evolve(graph, nodes=tuple(_outlined(graph.nodes)))
    nested = {n for node in graph.nodes if isinstance(node.layer, Nesting) for n in node.reads()}
    loops = [(node, node.layer.states) for node in graph.nodes if isinstance(node.layer, Loop)]
    starts = {str(name) for node, count in loops for name in node.inputs[:count]}

    def settled(parameter: tl.Parameter) -> tl.Parameter:
        # A batch norm in there does not run once in each training step, so it gathers nothing.
        fixed = attrs.evolve(parameter, statistic=False, trainable=False)
        return fixed if parameter.statistic and parameter.name in nested else parameter

    return tuple(map(settled, declare_parameters(weights, outlined, initializers, starts)))


def _outlined(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield nodes that use each value as these do, with branches and loops opened up."""
    for node in nodes:
        if not (outlines := node.layer.outlines(node) if isinstance(node.layer, Nesting) else []):
            yield node
            continue
        # Each outline ends in a view for each output. A sum stands for the choice between them.
        count = len(node.outputs)
        yield from _outlined(part for outline in outlines for part in outline[:-count])
        for views in zip(*(outline[-count:] for outline in outlines), strict=True):
            inputs = tuple(view.inputs[0] for view in views)
            yield Node(f"{views[0].name} > either", tl.layers.Add(), inputs, views[0].outputs)
