"""Subclasses of built-in layers whose forward pass calls their parent's."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal

SHAPE = ("batch", 4, "time")
CASES = [
    ("Conv1d", {"channels": 2, "kernel_size": 3, "stride": 2, "padding": "same", "groups": 2}),
    ("ConvTranspose1d", {"channels": 3, "kernel_size": 3, "stride": 2, "padding": 1}),
    ("MaxPool1d", {"kernel_size": 3, "stride": 2, "padding": 1}),
    ("AveragePool1d", {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}),
    ("Activation", {"function": "softmax"}),
    ("Dropout", {}),
]


def squaring(parent):
    @attrs.frozen
    class Squaring(parent):
        def forward(self, call):
            super().forward(call)
            call.output[...] = call.output**2

    return Squaring


def square_of_parent(name, settings, model, x):
    parent = chain(x.shape, getattr(tl.layers, name)(**settings), backend="numpy", dtype=x.dtype)
    parent.parameters.flat[...] = model.parameters.flat
    return parent.predict(x) ** 2


@pytest.mark.parametrize(
    ("name", "settings"), [*CASES, ("Dense", {"units": 3, "activation": "softmax"})]
)
def test_values_and_gradients(name, settings):
    layer, x = squaring(getattr(tl.layers, name))(**settings), normal(2, 4, 7, dtype="float64")
    model = chain(x.shape, layer, dtype="float64", backend="numpy")
    np.testing.assert_allclose(model.predict(x), square_of_parent(name, settings, model, x), 1e-6)
    assert_gradients_match_differences(model, x)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_exports_hold_at_any_length(name, settings, register, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    register(layers={"Squaring": (cls := squaring(getattr(tl.layers, name)))})
    tl.save(model := chain(SHAPE, cls(**settings), backend="numpy"), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for x in (normal(2, 4, time) for time in (2, 7, 8)):
        expected = square_of_parent(name, settings, model, x)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, 1e-4, 1e-6)


def test_a_dense_layer_with_softmax_can_keep_its_parents_backward_pass():
    @attrs.frozen
    class Keeping(tl.layers.Dense):
        backward = tl.layers.Dense.backward

        def forward(self, call):
            super().forward(call)

    model = chain((2, 4), Keeping(3, "softmax"), dtype="float64", backend="numpy")
    assert_gradients_match_differences(model, normal(2, 4, dtype="float64"))


def test_cross_entropy_scores_the_probabilities_that_a_subclass_gives():
    @attrs.frozen
    class Tempered(tl.layers.Softmax):
        def forward(self, call):
            powers = np.exp(call.input / 5)
            call.output[...] = powers / powers.sum(-1, keepdims=True)

    model = chain(("batch", 4), tl.layers.Dense(3), Tempered(), backend="numpy")
    x, labels = 5 * normal(3, 4), np.arange(3)
    loss, _ = tl.Trainer(model, "cross_entropy").gradients(x, labels)
    assert loss == pytest.approx(-np.log(model.predict(x).diagonal()).mean(), 1e-4)
