"""Running exported models in ONNX Runtime. Importing this skips a test module without it."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
runtime = pytest.importorskip("onnxruntime", reason="ONNX Runtime, the reference, is not installed")

from tapeloom_plugins.formats.onnx.exporting import export_model, fold_layouts  # noqa: E402


def session(proto):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(proto.SerializeToString(), options)


def assert_exports(inputs, outputs, *feeds, dtype="float32"):
    model = tl.Model(inputs, outputs, backend="numpy", dtype=dtype)
    for seed, (name, array) in enumerate(model.parameters.items()):
        array[...] += 0.2 * normal(*array.shape, seed=seed) ** (2 if name.endswith("var") else 1)
    proto = export_model(model)
    fold_layouts(proto)
    onnx.checker.check_model(proto, full_check=True)
    loaded = session(proto)
    for feed in feeds:
        feed = feed if isinstance(feed, dict) else {"x": feed}
        expected = model.predict(feed)
        expected = (
            expected if isinstance(expected, dict) else dict.fromkeys(model.graph.outputs, expected)
        )
        for name, found in zip(expected, loaded.run(list(expected), feed), strict=True):
            np.testing.assert_allclose(found, expected[name], 1e-4, 1e-5, err_msg=name, strict=True)
    return proto
