"""An export's note of which stored tensors train, which a reader would otherwise have to guess."""

import contextlib
import json

import attrs
import onnx

from tapeloom.extend import Graph
from tapeloom_plugins.formats.onnx.importing.reading import graphs_in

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
    proto.metadata_props.add(key=KEY, value=json.dumps(noted, separators=(",", ":")))


def read_trainable(proto: onnx.ModelProto) -> dict[str, bool]:
    """Return the note, or nothing if the file has none that can be read."""
    for entry in proto.metadata_props:
        if entry.key == KEY:
            with contextlib.suppress(ValueError, AttributeError, RecursionError):
                return {k: v for k, v in json.loads(entry.value).items() if isinstance(v, bool)}
    return {}


def with_trainable(graph: Graph, noted: dict[str, bool]) -> Graph:
    """Follow a note. A tensor that it lacks, as one that another tool added, is left as it is."""
    parameters = tuple(
        p if p.statistic else attrs.evolve(p, trainable=noted.get(str(p.name), p.trainable))
        for p in graph.parameters
    )
    return attrs.evolve(graph, parameters=parameters)
