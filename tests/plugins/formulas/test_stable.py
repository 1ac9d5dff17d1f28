"""Spelled-out sigmoids and softpluses stay finite and right, however large their input."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain

X = np.array([[-1e4, -800, -100, -3, 0, 3, 100, 800, 1e4]])
SOFTPLUS = np.logaddexp(X, 0)
SIGMOID = np.exp(X - SOFTPLUS)
BELL = SIGMOID * np.exp(-SOFTPLUS)
SPELLINGS = {
    "1 / (1 + xp.exp(-x))": (SIGMOID, BELL),
    "xp.reciprocal(xp.exp(-x) + 1.0)": (SIGMOID, BELL),
    "(1 + xp.exp(-x)) ** -1": (SIGMOID, BELL),
    "xp.exp(x) / (1 + xp.exp(x))": (SIGMOID, BELL),
    "1 - 1 / (1 + xp.e**x)": (SIGMOID, BELL),
    "xp.where(x >= 0, 1 / (1 + xp.exp(-x)), xp.exp(x) / (1 + xp.exp(x)))": (SIGMOID, BELL),
    "xp.exp(x) / (1 + xp.exp(x)) ** 2": (BELL, BELL * (1 - 2 * SIGMOID)),
    "x / (1 + xp.exp(-x))": (X * SIGMOID, SIGMOID + X * BELL),
    "x * xp.exp(x) / (xp.exp(x) + 1)": (X * SIGMOID, SIGMOID + X * BELL),
    "(xp.exp(x) - xp.exp(-x)) / (xp.exp(x) + xp.exp(-x))": (np.tanh(X), 1 - np.tanh(X) ** 2),
    "xp.log(1 + xp.exp(x))": (SOFTPLUS, SIGMOID),
    "xp.log1p(xp.exp(x))": (SOFTPLUS, SIGMOID),
    "xp.logaddexp(0, x)": (SOFTPLUS, SIGMOID),
    "xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))": (SOFTPLUS, SIGMOID),
    "-xp.log(1 - 1 / (1 + xp.exp(-x)))": (SOFTPLUS, SIGMOID),
    "xp.log(1 / (1 + xp.exp(-x)))": (X - SOFTPLUS, 1 - SIGMOID),
    "xp.where(x > 0, x, xp.exp(x) - 1)": (
        np.where(X > 0, X, np.expm1(np.minimum(X, 0))),
        np.exp(np.minimum(X, 0)),
    ),
}
ALONG_AN_AXIS = {
    "xp.log(xp.exp(xp.stack([x, 0 * x], -1)).sum(-1))": (SOFTPLUS, SIGMOID),
    "(e := xp.exp(xp.stack([x, 0 * x], -1)), e / e.sum(-1)[..., None])[1][..., 0]": (SIGMOID, BELL),
    "1 / (1 + xp.exp(-xp.stack([x, x]))[1])": (SIGMOID, BELL),
}


def forms(spelling):
    """Return the function as an activation, in a layer and in a cell."""
    function = eval(f"lambda xp, x: {spelling}")

    @attrs.frozen
    class Spelled(tl.Activation):
        def forward(self, xp, x):
            return function(xp, x)

    @attrs.frozen
    class Layer(tl.Layer):
        def forward(self, call):
            call.output[...] = function(call.xp, call.input)

    @attrs.frozen
    class Cell(tl.Cell):
        def step(self, step):
            step.next[0] = function(step.xp, step.input)

    return [Layer(), Cell(X.size), *[tl.layers.Activation(Spelled())] * (spelling in SPELLINGS)]


@pytest.mark.parametrize("spelling", SPELLINGS | ALONG_AN_AXIS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_value_and_gradient(spelling, dtype, backend):
    value, slope = (SPELLINGS | ALONG_AN_AXIS)[spelling]
    for layer in forms(spelling):
        model = chain((1, *X.shape), layer, dtype=dtype, backend=backend)
        tape = model.tape()
        for output in (model.predict(X[None]), tape.forward(X[None])):
            np.testing.assert_allclose(output[0], value, rtol=1e-5, atol=1e-6)
        found = tape.backward(np.ones((1, *X.shape))).inputs["x"]
        np.testing.assert_allclose(found[0], slope, rtol=1e-5, atol=1e-6)
