"""Files from ONNX Runtime's quantizer, read as float32 and written back."""

import logging

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from support.onnx_files import (
    assert_matches_runtime,
    onnx,
    runtime_outputs,
    trainable,
    write_model,
)

L = tl.layers
FEED = {"x": normal(4, 5, 8), "words": np.arange(24).reshape(4, 6) % 7}


def quantize(folder, method, **options):
    """Return a small model and its quantized file. In 7 bits, no CPU's sums overflow."""
    tools = pytest.importorskip("onnxruntime.quantization", reason="ONNX Runtime is not installed")
    x, words = tl.Input("x", ("batch", 5, 8)), tl.Input("words", ("batch", 6), "int64")
    mixed = L.Activation("relu")(L.Conv1d(6, 1)(x)) + L.Dense(8)(L.Embedding(7, 4)(words))
    model = tl.Model([x, words], L.Dense(3)(L.LSTM(4)(mixed)), backend="numpy")
    tl.save(model, folder / "float.onnx")
    paths, options = (folder / "float.onnx", folder / "q.onnx"), options | {"reduce_range": True}

    class Calibration(tools.CalibrationDataReader):
        feeds = iter([FEED])

        def get_next(self):
            return next(self.feeds, None)

    logging.disable()
    try:
        if method == "dynamic":
            tools.quantize_dynamic(*paths, **options)
        else:
            form, kind = tools.QuantFormat[method], tools.QuantType.QUInt8
            tools.quantize_static(*paths, Calibration(), form, activation_type=kind, **options)
    finally:
        logging.disable(logging.NOTSET)
    return model, paths[1]


def load(path):
    with pytest.warns(tl.TapeloomWarning, match="read as float32"):
        return tl.load(path, backend="numpy")


def write_back(model, original):
    with pytest.warns(tl.TapeloomWarning, match="quantized"):
        tl.save(model, original.with_name("out.onnx"), into=original)
    return original.with_name("out.onnx")


def distance(model, path):
    """Return the largest error, as a share of the largest output."""
    (expected,) = runtime_outputs(path, FEED).values()
    return abs(model.predict(FEED) - expected).max() / abs(expected).max()


def train(model):
    trainer = tl.Trainer(model, "mse", tl.optimizers.Adam(0.03))
    losses = [trainer.step(FEED, normal(4, 6, 3, seed=1)) for _ in range(8)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("method", "per_channel"),
    [("dynamic", False), ("dynamic", True), ("QDQ", True), ("QOperator", True)],
)
def test_quantized_files_load_train_and_write_back(tmp_path, method, per_channel):
    source, path = quantize(tmp_path, method, per_channel=per_channel)
    model = load(path)
    sizes = [sum(m.parameters[name].size for name in trainable(m)) for m in (source, model)]
    assert sizes[0] == sizes[1]
    assert distance(model, path) < 0.03
    assert onnx.load(write_back(model, path)) == onnx.load(path)
    precise = model.clone(dtype="float64")
    for array in precise.parameters.values():
        array *= 0.9  # The largest weights lie exactly at the ends of the ranges that clip them.
    assert_gradients_match_differences(precise, FEED | {"x": np.float64(FEED["x"])}, probes=1)

    train(model)
    assert distance(model, path) > 0.3
    tl.save(model, tmp_path / "new.onnx")
    assert_matches_runtime(model, tmp_path / "new.onnx", FEED)
    if method != "dynamic":
        with pytest.raises(tl.UsageError, match=r"calibrated for the old weights.*export a new"):
            write_back(model, path)
        return
    written = write_back(model, path)
    assert onnx.load(written).graph.node == onnx.load(path).graph.node
    assert distance(model, written) < 0.05
    for name, array in load(written).parameters.items():
        half_step = abs(array).max() / 126
        np.testing.assert_allclose(array, model.parameters[name], 0, half_step, err_msg=name)


@pytest.mark.parametrize(
    ("scale", "zero", "attributes"),
    [(0.02, 131, ""), ([0.01, 0.02, 0.03], [100, 0, 255], "<axis = 1>")],
)
def test_weights_alone_match_exactly_and_move_to_a_new_range(tmp_path, scale, zero, attributes):
    text = f"""(float[N, 4] x) => (float[N, 3] y) {{
        w = DequantizeLinear {attributes} (q, scale, zero)  y = MatMul(x, w) }}"""
    q = np.arange(0, 252, 21, dtype="uint8").reshape(4, 3)
    path = write_model(tmp_path / "q.onnx", text, q=q, scale=np.float32(scale), zero=np.uint8(zero))
    model, x = load(path), normal(2, 4)
    np.testing.assert_allclose(model.predict(x), x @ ((q - np.float32(zero)) * scale), 1e-5)
    (name,) = trainable(model)
    model.parameters[name][...] = wanted = 50 * normal(4, 3, seed=2)
    found = load(write_back(model, path)).parameters[name]
    np.testing.assert_allclose(found, wanted, 0, np.ptp(wanted) / 255)


def test_finetuning_says_to_export_before_it_trains(tmp_path):
    _, path = quantize(tmp_path, "QDQ")
    trainer, data = tl.Trainer(load(path), "mse"), (FEED, normal(4, 6, 3))
    with pytest.warns(tl.TapeloomWarning), pytest.raises(tl.UsageError, match="calibrated"):
        tl.tasks.finetune(trainer, data, out=tmp_path / "out.onnx", into=path)
    assert not trainer.progress.steps


def test_a_range_does_the_work_of_a_dropped_relu(tmp_path):
    text = """(float[N] x) => (float[N] y) {
        q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero) }"""
    path = write_model(tmp_path / "q.onnx", text, scale=np.float32(0.01), zero=np.uint8(0))
    np.testing.assert_allclose(load(path).predict([-1, 0.123, 9]), [0, 0.123, 2.55], 1e-6)


def test_integers_that_go_in_and_out_stay_integers(tmp_path):
    text = """(uint8[N, 2] x) => (int8[N, 2] y) {
        a = DequantizeLinear(x, scale, zero)  b = Tanh(a)  y = QuantizeLinear(b, step, middle) }"""
    settings = {"scale": np.float32(0.02), "zero": np.uint8(128), "middle": np.int8([0, 90])}
    path = write_model(tmp_path / "q.onnx", text, step=np.float32([0.01, 0.02]), **settings)
    assert_matches_runtime(tl.load(path), path, {"x": np.uint8([[0, 255], [140, 77]])})


def test_weights_that_share_a_scale_must_be_exported(tmp_path):
    text = """(float[N, 2] x) => (float[N, 2] y) {
        a = DequantizeLinear(p, scale)  b = DequantizeLinear(q, scale)  y = Gemm(x, a, b) }"""
    stored = {"p": np.int8([[1, 2], [3, -4]]), "q": np.int8([5, 6]), "scale": np.float32(0.5)}
    model = load(path := write_model(tmp_path / "q.onnx", text, **stored))
    for name in trainable(model):
        model.parameters[name][...] += 1
    with pytest.raises(tl.UsageError, match=r"shares its integers, scale.*export a new graph"):
        write_back(model, path)
