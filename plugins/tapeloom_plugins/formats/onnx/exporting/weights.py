"""Writing trained weights back into a copy of the file that a model was imported from."""

import os
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.reading import read_file
from tapeloom_plugins.formats.onnx.importing.scopes import scopes
from tapeloom_plugins.formats.onnx.layouts import StoredLayouts
from tapeloom_plugins.formats.onnx.protos import stored_in
from tapeloom_plugins.formats.onnx.quantized.weights import QuantizedWeights

_MOST_LISTED = 4
_VALUE_FIELDS = ("float_data", "double_data", "int32_data")


def write_back(model: tl.Model, original_path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Return the original with the model's weights, matched by name, and set to predict.

    A weight that has not changed keeps its bytes. External data comes inside the file.
    """
    # Importing applies the reader's checks, and says which tensors a model of this file has.
    expected = tl.load(original_path, format="onnx", backend="numpy").graph.parameters
    original = read_file(Path(original_path))
    weights, stored = model.parameters.on_host(), dict[str, TensorProto | AttributeProto]()
    for graph, renamed in scopes(original.graph):
        stored |= {renamed.get(name, name): place for name, place in stored_in(graph).items()}
        _leave_training_mode(graph, renamed, weights)
    stored |= (layouts := StoredLayouts(original)).parameters
    stored |= (quantized := QuantizedWeights(original)).parameters
    problems = [
        f"{parameter.name!r} is not in the model"
        for parameter in expected
        if parameter.trainable and parameter.name not in weights
    ]
    for name, array in weights.items():
        if name not in stored:
            problems.append(f"{name!r} is not in the file")
        elif (shape := _read(stored[name]).shape) != array.shape:
            problems.append(f"{name!r} has shape {array.shape}, but {shape} in the file")
    if problems:
        more = f"; and {len(problems) - _MOST_LISTED} more" if len(problems) > _MOST_LISTED else ""
        raise tl.UsageError(
            f"The weights do not fit {original_path}: {'; '.join(problems[:_MOST_LISTED])}{more}. "
            "Write-back keeps the original graph, so it cannot take a new head or another model. "
            "Export a new graph instead: tapeloom.save(model, 'new.onnx'), `tapeloom convert` "
            "without --into, or `tapeloom finetune --export`."
        )
    for name, array in weights.items():
        before = _read(stored[name])
        if before.astype(array.dtype).tobytes() != array.tobytes():
            with np.errstate(over="ignore"):
                after = array.astype(before.dtype)
            if (np.isfinite(array) & ~np.isfinite(after)).any():
                raise tl.UsageError(f"{name!r} has grown too large for the file's {before.dtype}.")
            _write(stored[name], after)
    layouts.store()
    quantized.store()
    return original


def _leave_training_mode(
    graph: onnx.GraphProto, renamed: Mapping[str, str], weights: Container[str]
) -> None:
    """Make a graph that was exported in training mode compute what `predict` does."""
    stored = stored_in(graph)
    for node in graph.node:
        if node.op_type == "Dropout" and any(
            name not in stored or _read(stored[name]) for name in node.input[2:] if name
        ):
            del node.input[2:]
        elif (
            node.op_type == "BatchNormalization"
            and renamed.get(node.input[3], node.input[3]) in weights
        ):
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0


def _read(place: TensorProto | AttributeProto) -> tl.Array:
    if isinstance(place, TensorProto):
        return numpy_helper.to_array(place)
    return np.array(helper.get_attribute_value(place), np.float32)


def _write(place: TensorProto | AttributeProto, array: tl.Array) -> None:
    if isinstance(place, TensorProto):
        for field in _VALUE_FIELDS:
            place.ClearField(field)
        place.raw_data = numpy_helper.from_array(array).raw_data
    elif place.name == "value_float":
        place.f = float(array)
    else:
        place.floats[:] = array.tolist()
