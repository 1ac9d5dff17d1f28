"""Writing small ONNX files, and running them in ONNX Runtime."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")


def write_model(path, text, opset=17, **initializers):
    """Write a graph given in ONNX's text syntax. `my` is a domain for made-up operators."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 2, "my": 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {text}")
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name)
        for name, array in initializers.items()
    )
    onnx.save(proto, path)
    return path


def runtime_outputs(path, feed):
    runtime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    runtime.set_seed(0)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def predictions(model, feed):
    """Return the outputs by name, even if there is only one."""
    found = model.predict(feed)
    return found if isinstance(found, dict) else dict.fromkeys(model.graph.outputs, found)


def assert_matches_runtime(model, path, feed, tolerance=1e-5):
    found, expected = predictions(model, feed), runtime_outputs(path, feed)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(
            found[name], array, tolerance, tolerance, err_msg=name, strict=True
        )


def trainable(model):
    return {p.name for p in model.graph.parameters if p.trainable and not p.statistic}
