import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.training import SEQUENCE, assert_close
from tapeloom.extend import registry

A = tl.activations


def sigmoid(x):
    return (1 + math.tanh(x / 2)) / 2


FORMULAS = {
    A.Identity(): lambda x: x,
    A.ReLU(): lambda x: max(x, 0),
    A.LeakyReLU(0.2): lambda x: max(x, 0.2 * x),
    A.Tanh(): math.tanh,
    A.Sigmoid(): sigmoid,
    A.GELU(): lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    A.GELU(True): lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    A.SiLU(): lambda x: x * sigmoid(x),
    A.Softplus(): lambda x: np.logaddexp(x, 0),
    A.RectifiedSqrt(): lambda x: math.sqrt(x + 1) - 1 if x > 0 else 0,
    A.RectifiedLog(): lambda x: math.log(x + 1) if x > 0 else 0,
    A.RectifiedTanh(): lambda x: math.tanh(x + 1) if x > 0 else 0,
    A.ClippedReLU(): lambda x: min(max(x, 0), 20),
    A.ClippedReLU(0.5): lambda x: min(max(x, 0), 0.5),
    A.ELU(0.5): lambda x: x if x > 0 else 0.5 * math.expm1(x),
    A.HardSigmoid(): lambda x: min(max(x / 6 + 0.5, 0), 1),
    A.HardSwish(): lambda x: x * min(max(x / 6 + 0.5, 0), 1),
}
each_activation = pytest.mark.parametrize("activation", FORMULAS, ids=repr)


def test_every_activation_of_the_plugin_has_a_formula():
    classes = {entry.load() for entry in registry.entries("activations", third_party=False)}
    own = {cls for cls in classes if cls.__module__ == A.ReLU.__module__}
    assert own == {type(activation) for activation in FORMULAS}


@each_activation
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
def test_values_from_tiny_to_huge(activation, dtype, tolerance, backend):
    sizes = np.array([0, 1e-6, *np.linspace(0.1, 8, 40), 19, 25, 100, 1e4], dtype)
    inputs = np.concatenate([sizes, -sizes])
    model = chain(("batch",), tl.layers.Activation(activation), dtype=dtype, backend=backend)
    tape = model.tape()
    expected = [FORMULAS[activation](x) for x in inputs.tolist()]
    assert_close(tape.forward(inputs), expected, tolerance)
    assert np.isfinite(tape.backward(np.ones_like(inputs)).inputs["x"]).all()
    assert np.isnan(model.predict([np.nan])).all()


@each_activation
@settings(max_examples=4)
@given(shape=array_shapes(max_dims=3, max_side=5))
def test_gradients(activation, shape):
    model = chain(shape, tl.layers.Activation(activation), dtype="float64")
    assert_gradients_match_differences(model, 2 * normal(*shape, dtype="float64"), probes=2)


@each_activation
def test_an_rnn_takes_any_activation(activation):
    model = chain(SEQUENCE, tl.layers.RNN(4, activation), dtype="float64", backend="numpy")
    assert_gradients_match_differences(model, normal(2, 3, 3, dtype="float64"), probes=1)


def test_an_array_of_several_blocks_is_covered_to_its_end():
    inputs = normal(3, 11001, dtype="float64")
    tape = chain(inputs.shape, tl.layers.Activation("tanh"), dtype="float64").tape()
    assert_close(tape.forward(inputs), np.tanh(inputs))
    assert_close(tape.backward(inputs).inputs["x"], inputs / np.cosh(inputs) ** 2)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "gelu", "silu", "rectified_sqrt"])
def test_names_are_lower_case_words(name):
    assert type(tl.Activation.resolve(name)).__name__.lower() == name.replace("_", "")
