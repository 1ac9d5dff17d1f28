"""What is peculiar to the files that skl2onnx writes for scikit-learn's networks."""

import re
import warnings
from collections.abc import Collection

import numpy as np
import onnx

import tapeloom as tl
from tapeloom_plugins.formats.onnx.protos import names_read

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


def fixed_preprocessing(names: Collection[str]) -> dict[str, bool]:
    """Return the note that fixes what was fitted before a pipeline's network, such as a PCA."""
    others = [name for name in names if not _NETWORK.search(name)]
    return dict.fromkeys(others, False) if len(others) < len(names) else {}
