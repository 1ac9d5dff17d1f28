"""Checks that a layer's ONNX form computes what the layer does."""

import io
from importlib.util import find_spec
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import registry, take_snapshot
from tapeloom_plugins.tools.conformance.comparing import (
    SINGLE_PRECISION,
    ConformanceError,
    require_alike,
)
from tapeloom_plugins.tools.conformance.rig import Arrays, Rig, by_name


def export(rig: Rig) -> None:
    """The exported file gives what `predict` does, at several sizes of the free axes."""
    model = rig.model(dtype="float32")
    if not (runtime := _exported(model, state=False)):
        return
    for batch, length in ((3, 5), (1, 8)):
        arrays = rig.arrays(batch, length)
        message = f"In the ONNX file, at the sizes {rig.sizes(batch, length)}, {{}} as in predict."
        expected = by_name(model, model.predict(arrays))
        model.seed += 1  # What follows from the seed is drawn by the runtime, and cannot agree.
        redrawn, got = by_name(model, model.predict(arrays)), _run(runtime, model, arrays, {})
        for name in [k for k in expected if expected[k].tobytes() != redrawn[k].tobytes()]:
            expected[name], got[name] = np.zeros_like(expected[name]), np.zeros_like(got[name])
        require_alike(got, expected, message, SINGLE_PRECISION)


def export_with_state(rig: Rig) -> None:
    """With `state=True`, the file gives what a stream does, chunk after chunk."""
    model, arrays = rig.model(dtype="float32"), rig.arrays()
    if not (runtime := _exported(model, state=True)):
        return
    stream, state = model.stream(), None
    for number, part in enumerate((slice(2), slice(2, None)), 1):
        chunk = {name: array[:, part] for name, array in arrays.items()}
        expected = by_name(model, stream.feed(chunk))
        state = state or {name: np.zeros_like(array) for name, array in stream.state.items()}
        got = _run(runtime, model, chunk, state)
        state = {name: got.pop(f"{name}.next") for name in state}
        message = f"In the ONNX file with state=True, after chunk {number}, {{}} as in a stream."
        require_alike(got | state, expected | stream.state, message, SINGLE_PRECISION)


def _exported(model: tl.Model, *, state: bool) -> object:
    """Return a runtime with the model's file in it, or None if there is none to run.

    A layer need have no ONNX form, its exporter may refuse some settings, and an operator from
    the author's own domain runs only in their runtime.
    """
    import onnx

    file = io.BytesIO()
    try:
        registry.find("serializers", "tapeloom:Onnx")(state=state).write(take_snapshot(model), file)
    except tl.UsageError as error:
        invalid = isinstance(error.__cause__, onnx.checker.ValidationError)
        if invalid or (not state and "needs its exporter to" in str(error)):
            raise
        return None
    proto = onnx.load_from_string(file.getvalue())
    if any(opset.domain for opset in proto.opset_import):
        return None
    if not find_spec("onnxruntime"):
        from onnx.reference import ReferenceEvaluator

        return None if any(map(_beyond_reference, proto.graph.node)) else ReferenceEvaluator(proto)
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # Errors are raised anyway.
    try:
        return onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ConformanceError(f"ONNX Runtime cannot load its file: {error}") from None


def _beyond_reference(node: Any) -> bool:
    """Whether ONNX's reference evaluator refuses a node, or is known to get it wrong."""
    given = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in ("RNN", "GRU", "LSTM"):
        has_lengths = any(node.input[4:5])
        return has_lengths or any(b"Relu" in attribute.strings for attribute in given.values())
    if node.op_type == "Scan":
        return any(1 in given[name].ints for name in given if name.endswith("_directions"))
    if node.op_type == "Loop":  # It joins the steps' results with `vstack`, not along a new axis.
        return len(node.output) > len(node.input[2:])
    if node.op_type == "ConvTranspose":
        return "group" in given and given["group"].i > 1
    return node.op_type == "AveragePool" and "ceil_mode" in given and given["ceil_mode"].i == 1


def _run(runtime: Any, model: tl.Model, arrays: Arrays, state: Arrays) -> Arrays:
    inputs = {s.name: arrays[s.name].astype(s.dtype or model.dtype) for s in model.graph.inputs}
    names = [*model.graph.outputs, *(f"{name}.next" for name in state)]
    try:
        return dict(zip(names, runtime.run(names, inputs | state), strict=True))
    except Exception as error:
        shapes = {name: array.shape for name, array in inputs.items()}
        raise ConformanceError(f"Its ONNX file fails on the shapes {shapes}: {error}") from None
