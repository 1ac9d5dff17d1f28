"""What is peculiar to the files that skl2onnx writes for scikit-learn's networks."""

import re
import warnings

import attrs
import numpy as np
import onnx

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom_plugins.formats.onnx.importing.scopes import names_read

_NETWORK = re.compile(r"(coefficient|intercepts)\d*$")


def number_labels(graph: onnx.GraphProto) -> None:
    """Replace a classifier's text labels by their positions, if they only go to the outputs."""
    for tensor in graph.initializer:
        if tensor.data_type != onnx.TensorProto.STRING or not (found := _carriers(graph, tensor)):
            continue
        labels = [label.decode(errors="replace") for label in tensor.string_data]
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.arange(len(labels)), tensor.name))
        outputs = [output.name for output in graph.output if output.name in found]
        for info in (*graph.output, *graph.value_info):
            if info.name in found:
                info.type.tensor_type.elem_type = tensor.data_type
        warnings.warn(
            f"A model holds no text, so {' and '.join(outputs)} gives each label's position in "
            f"{labels!r:.200}. Write-back keeps the file's labels.",
            tl.TapeloomWarning,
            stacklevel=2,
        )


def _carriers(graph: onnx.GraphProto, tensor: onnx.TensorProto) -> set[str]:
    """Return the values that hold a list's entries, or none if anything computes with those."""
    found = {tensor.name}
    for node in graph.node:
        if found & names_read(node):
            moves = node.op_type in ("ArrayFeatureExtractor", "Gather", "Identity", "Reshape")
            if not moves or found.intersection(node.input[1:]):
                return set()
            found.update(node.output)
    is_given = any(output.name in found for output in graph.output)
    return found if is_given and list(tensor.dims) == [len(tensor.string_data)] else set()


def with_fixed_preprocessing(graph: Graph) -> Graph:
    """Fix what a pipeline fitted before its network, such as a PCA, which looks like a weight."""
    if not any(_NETWORK.search(str(parameter.name)) for parameter in graph.parameters):
        return graph
    parameters = tuple(
        p if _NETWORK.search(str(p.name)) else attrs.evolve(p, trainable=False)
        for p in graph.parameters
    )
    return attrs.evolve(graph, parameters=parameters)
