"""An export's note of which stored tensors train, which a reader would otherwise have to guess."""

import attrs
import onnx

from tapeloom.extend import Graph
from tapeloom_plugins.formats.onnx.protos import add_note, graphs_in, read_note

KEY = "tapeloom.trainable"
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def record_trainable(proto: onnx.ModelProto, graph: Graph) -> None:
    """Note in the file's metadata which parameters of `graph` train, and that no constant does."""
    noted = {
        node.output[0]: False
        for each in graphs_in(proto.graph)
        for node in each.node
        if node.op_type == "Constant" and node.attribute[0].t.data_type in _FLOATS
    }
    noted |= {str(p.name): p.trainable and not p.statistic for p in graph.parameters}
    add_note(proto, KEY, noted)


def read_trainable(proto: onnx.ModelProto) -> dict[str, bool]:
    """Return the note, or nothing if the file has none that can be read."""
    return {k: v for k, v in read_note(proto, KEY, dict).items() if isinstance(v, bool)}


def with_trainable(graph: Graph, noted: dict[str, bool]) -> Graph:
    """Follow a note. A tensor that it lacks, as one that another tool added, is left as it is."""
    parameters = tuple(
        p if p.statistic else attrs.evolve(p, trainable=noted.get(str(p.name), p.trainable))
        for p in graph.parameters
    )
    return attrs.evolve(graph, parameters=parameters)
