"""A small ONNX classifier and data for it."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal


def write_classifier(path):
    """Write (1, 1, 6, 6) → Conv → BatchNorm → Relu → Flatten → MatMul → Add → Softmax → (1, 3).

    Its weights are stored in each of the ways that files use.
    """
    onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
    helper, stored = onnx.helper, onnx.numpy_helper.from_array
    initializers = [
        helper.make_tensor("filters", 1, (4, 1, 3, 3), 0.3 * normal(36)),
        stored(np.ones(4, "f"), "gamma"),
        stored(0.1 * normal(4, seed=1), "beta"),
        stored(0.1 * normal(4, seed=2), "mean"),
        stored(np.full(4, 0.8, "f"), "variance"),
    ]
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["maps"], "conv"),
        helper.make_node(
            "BatchNormalization", ["maps", "gamma", "beta", "mean", "variance"], ["even"], "norm"
        ),
        helper.make_node("Relu", ["even"], ["active"], "relu"),
        helper.make_node("Flatten", ["active"], ["flat"], "flatten"),
        helper.make_node("Constant", [], ["out_matrix"], value=stored(0.1 * normal(64, 3, seed=3))),
        helper.make_node("Constant", [], ["out_offset"], value_floats=[0.1, -0.2, 0.3]),
        helper.make_node("MatMul", ["flat", "out_matrix"], ["product"], "dot"),
        helper.make_node("Add", ["product", "out_offset"], ["logits"], "add"),
        helper.make_node("Softmax", ["logits"], ["scores"], "softmax", axis=1),
    ]
    declared = [("image", (1, 1, 6, 6)), ("filters", (4, 1, 3, 3)), ("scores", (1, 3))]
    *inputs, output = (helper.make_tensor_value_info(name, 1, shape) for name, shape in declared)
    graph = helper.make_graph(nodes, "classifier", inputs, [output], initializers)
    opsets = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=7, doc_string="Kept"), path)
    return path


def labelled_images(count=96, seed=0):
    """Return images whose class is their brightest pair of rows."""
    images = normal(count, 1, 6, 6, seed=seed)
    labels = np.arange(count) % 3
    images.reshape(count, 3, -1)[np.arange(count), labels] += 1
    return images, labels


def run_onnx(path, images):
    """Return ONNX Runtime's first output, a row at a time."""
    runtime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: image[None]})[0] for image in images])


def without_weights(path):
    """Return the bytes of each stored weight, and of everything else in the file."""
    onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
    proto, weights = onnx.load(path), {}
    places = {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type == "Constant":
            value = node.attribute[0]
            places[node.output[0]] = value.t if value.name == "value" else value
    for name, place in places.items():
        fields = ("raw_data", "float_data") if isinstance(place, onnx.TensorProto) else ("floats",)
        if isinstance(place, onnx.TensorProto):
            place.ClearField("data_location")
        weights[name] = place.SerializeToString()
        for field in fields:
            place.ClearField(field)
    return weights, proto.SerializeToString()


def assert_trains_and_writes_back(path, feed, folder):
    """Pull the first output towards a shifted copy, and check the file that holds the result."""
    from support.onnx_files import assert_matches_runtime, predictions

    model, out = tl.load(path, backend="numpy"), folder / "written_back.onnx"
    started = model.parameters.copied()
    name, output = next(iter(predictions(model, feed).items()))
    trainer = tl.Trainer(model, {name: "mse"}, tl.optimizers.Adam(1e-4))
    losses = [trainer.step(feed, 0.5 * output + 0.25) for _ in range(4)]
    assert losses[-1] < losses[0]
    tl.save(model, out, into=path)
    assert_matches_runtime(model, out, feed, 1e-4)
    (before, structure), (after, new_structure) = without_weights(path), without_weights(out)
    assert new_structure == structure
    moved = {k for k, array in started.items() if not np.array_equal(array, model.parameters[k])}
    assert {k for k in before if before[k] != after[k]} == moved
