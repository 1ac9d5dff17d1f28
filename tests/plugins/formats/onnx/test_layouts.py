"""Exports store weights as their operators take them, and still give back the parameters."""

import json

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_exports import onnx, session

L = tl.layers
X = normal(2, 5, 4)


def build(seed):
    """Its square matrices would hide a transposition from any check of shapes."""
    x = tl.Input("x", ("batch", "time", 4))
    h = L.LSTM(2, bidirectional=True)(first := L.Dense(4)(x, name="first"), name="lstm")
    h = L.RNN(4)(L.GRU(4, bias=False)(h, name="gru"), name="rnn")
    h = L.Dense(4)(h, parameters=first.parameters, name="again")
    return tl.Model(x, L.MultiHeadAttention(2)(h, name="attention"), seed=seed, backend="numpy")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    tl.save(build(0), path := tmp_path_factory.mktemp("layouts") / "a.onnx")
    return path


def assert_same_weights(found, expected):
    for name, array in expected.parameters.items():
        np.testing.assert_array_equal(found.parameters[name], array, name)


def test_operators_read_their_weights_directly(exported):
    proto, model = onnx.load(exported), build(0)
    stored = {tensor.name: int(np.prod(tensor.dims)) for tensor in proto.graph.initializer}
    assert sum(stored.values()) == sum(array.size for array in model.parameters.values())
    for node in proto.graph.node:
        if node.op_type in ("LSTM", "GRU", "RNN"):
            assert set(node.input[1:4]) <= stored.keys()
    products = [node for node in proto.graph.node if node.op_type == "MatMul"]
    assert (
        sum(node.input[1] in stored for node in products) == len(products) - 2
    )  # Attention's own.
    np.testing.assert_allclose(session(proto).run(None, {"x": X})[0], model.predict(X), atol=1e-5)


def test_the_parameters_come_back(exported):
    assert_same_weights(tl.load(exported), build(0))
    tl.load_weights(other := build(1), exported, partial=True)  # Attention brings constants.
    assert_same_weights(other, build(0))


def test_write_back(exported, tmp_path):
    tl.save(tl.load(exported), tmp_path / "same.onnx", into=exported)
    assert (tmp_path / "same.onnx").read_bytes() == exported.read_bytes()
    tl.save(build(1), tmp_path / "other.onnx", into=exported)
    tl.save(build(1), tmp_path / "direct.onnx")
    assert (tmp_path / "other.onnx").read_bytes() == (tmp_path / "direct.onnx").read_bytes()


def changed_step(listed):
    listed[0]["steps"][0][0] = "Exp"


def changed_shape(listed):
    for layout in listed:
        layout["shapes"] = {name: [2**40, *shape] for name, shape in layout["shapes"].items()}


@pytest.mark.parametrize("change", [changed_step, changed_shape, lambda listed: listed.append(7)])
def test_a_record_that_does_not_fit_is_ignored(exported, tmp_path, change):
    proto = onnx.load(exported)
    entry = next(each for each in proto.metadata_props if each.key == "tapeloom.layouts")
    change(listed := json.loads(entry.value))
    entry.value = json.dumps(listed)
    onnx.save(proto, tmp_path / "changed.onnx")
    found = tl.load(tmp_path / "changed.onnx", backend="numpy").predict(X)
    np.testing.assert_allclose(found, build(0).predict(X), atol=1e-5)


@pytest.mark.parametrize("imported", [False, True])
def test_the_quantizer_finds_the_weights(tmp_path, imported):
    quantization = pytest.importorskip("onnxruntime.quantization")
    ids = tl.Input("ids", ("batch", "time"), "int64")
    h = L.Dense(8)(L.LSTM(8)(L.Embedding(9, 8)(ids)))
    y = L.Dense(3)(L.Conv1d(8, 3)(h.transpose(0, 2, 1)).mean(2))
    tl.save(model := tl.Model(ids, y, backend="numpy"), path := tmp_path / "a.onnx")
    if imported:
        tl.save(tl.load(path), path)
    # With all eight bits, sums saturate on x86 processors that lack VNNI.
    quantization.quantize_dynamic(path, tmp_path / "q.onnx", reduce_range=True)
    proto, feed = onnx.load(tmp_path / "q.onnx"), {"ids": np.arange(8).reshape(2, 4)}
    kinds = {node.op_type for node in proto.graph.node}
    assert {"DynamicQuantizeLSTM", "MatMulInteger", "ConvInteger"} <= kinds
    assert not kinds & {"LSTM", "MatMul", "Gemm", "Conv"}
    np.testing.assert_allclose(session(proto).run(None, feed)[0], model.predict(feed), atol=0.02)


def with_constants():
    x = tl.Input("x", ("batch", 4))
    h = (x @ normal(4, 4) + normal(4)) * tl.Parameter((), 0.5, name="gain")
    fixed = tl.Parameter((4, 4), 1.0, name="fixed", trainable=False)
    y = L.BatchNorm()(L.Dense(4)(h, parameters={"weight": fixed}, name="dense"), name="norm")
    return tl.Model(x, y, backend="numpy")


def trained_names(model):
    return {p.name for p in model.graph.parameters if p.trainable}


def test_what_trained_before_an_export_trains_after_it(tmp_path):
    model = loaded = with_constants()
    for _ in range(2):  # The second time, the constants are among the parameters.
        tl.save(loaded, tmp_path / "a.onnx")
        loaded = tl.load(tmp_path / "a.onnx", backend="numpy")
        assert trained_names(loaded) == trained_names(model)
        tl.save(model, tmp_path / "b.onnx", into=tmp_path / "a.onnx")


@pytest.mark.parametrize("note", ["", "[]", '{"dense.bias": 0}'])
def test_use_decides_what_trains_if_the_note_is_damaged(tmp_path, note):
    tl.save(with_constants(), path := tmp_path / "a.onnx")
    proto = onnx.load(path)
    next(e for e in proto.metadata_props if e.key == "tapeloom.trainable").value = note
    onnx.save(proto, path)
    assert {"fixed", "dense.bias"} <= trained_names(tl.load(path, backend="numpy"))
