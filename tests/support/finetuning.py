"""A small ONNX classifier and data for it."""

import numpy as np
import pytest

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
