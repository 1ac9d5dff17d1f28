"""Spelled-out sigmoids and their like stay finite, and agree with PyTorch's own functions."""

import numpy as np
import pytest

import tapeloom as tl

X = np.array([[-1e4, -800, -100, -3, 0, 0.5, 20, 100, 800, 1e4], [100] * 10, [-100] * 10])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


FORMS = [
    (sigmoid, lambda x: x.sigmoid()),
    (lambda x: np.exp(x) / (1 + np.exp(x)), lambda x: x.sigmoid()),
    (lambda x: np.exp(-x) / (np.exp(-x) + 1.0), lambda x: (-x).sigmoid()),
    (lambda x: (1 + np.e**-x) ** -1, lambda x: x.sigmoid()),
    (lambda x: np.reciprocal(np.exp(2 * x) + 1), lambda x: (-2 * x).sigmoid()),
    (lambda x: x / (1 + np.exp(-x)), lambda x: x * x.sigmoid()),
    (lambda x: x * np.exp(x) / (1 + np.exp(x)), lambda x: x * x.sigmoid()),
    (lambda x: np.exp(x) / (1 + np.exp(x)) ** 2, lambda x: x.sigmoid() * (-x).sigmoid()),
    (lambda x: np.log(1 + np.exp(x)), lambda x: x.logaddexp(0 * x)),
    (lambda x: np.log1p(np.exp(x)), lambda x: x.logaddexp(0 * x)),
    (lambda x: np.log(sigmoid(x)), lambda x: -(-x).logaddexp(0 * x)),
    (lambda x: np.log(tl.layers.Activation("sigmoid")(x)), lambda x: -(-x).logaddexp(0 * x)),
    (lambda x: np.log(1 - sigmoid(x)), lambda x: -x.logaddexp(0 * x)),
    (lambda x: np.log1p(-sigmoid(x)), lambda x: -x.logaddexp(0 * x)),
    (lambda x: np.log(np.exp(x) + np.exp(-x)), lambda x: x.logaddexp(-x)),
    (lambda x: np.log(np.sum(np.exp(x), axis=-1)), lambda x: x.logsumexp(-1)),
    (softmax, lambda x: x.softmax(-1)),
    (lambda x: np.log(softmax(x)), lambda x: x.log_softmax(-1)),
]


def value_and_gradient(function, array):
    x = tl.Input("x", ("batch", array.shape[1]))
    tape = tl.Model(x, function(x), dtype=array.dtype.name, backend="numpy").tape()
    value = tape.forward(array)
    seed = np.linspace(1, 2, value.size, dtype=array.dtype).reshape(value.shape)
    return value, seed, tape.backward(seed).inputs["x"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("spelled", "reference"), FORMS)
def test_values_and_gradients_are_pytorchs(spelled, reference, dtype):
    value, seed, gradient = value_and_gradient(spelled, X.astype(dtype))
    assert np.isfinite(value).all()
    assert np.isfinite(gradient).all()
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    (expected := reference(x)).backward(torch.tensor(seed).double())
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    np.testing.assert_allclose(value, expected.detach(), tolerance, tolerance)
    np.testing.assert_allclose(gradient, x.grad, tolerance, tolerance)


def test_a_row_that_is_all_masked_stays_finite():
    def attention(x):
        weights = np.exp(np.where(x > 0, x, -np.inf))
        return weights / (weights.sum(-1, keepdims=True) + 1e-9)

    array = np.array([[-1.0, -2.0], [1.0, -2.0]])
    value, _, gradient = value_and_gradient(attention, array)
    np.testing.assert_allclose(value, attention(array))
    np.testing.assert_allclose(gradient, 0, atol=1e-8)


def test_the_norm_of_zeros_has_no_gradient():
    for function in (lambda x: np.linalg.norm(x, axis=1), lambda x: x.std(1)):
        assert not value_and_gradient(function, np.zeros((2, 3)))[2].any()
