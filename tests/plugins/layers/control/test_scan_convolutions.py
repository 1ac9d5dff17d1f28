"""Convolution and pooling inside a scan's step, against the same layers unrolled."""

import functools

import numpy as np
import pytest

import tapeloom as tl
from support import normal

L = tl.layers


def conv_lstm(layers, state, x):
    h, c = state
    gates = layers[0](np.concatenate([x, h], axis=1))
    keep, write, show = (1 / (1 + np.exp(-gates[:, at : at + 2])) for at in (0, 2, 4))
    c = keep * c + write * np.tanh(gates[:, 6:])
    return (show * np.tanh(c), c), c


def down_and_up(layers, state, x):
    h, c = state
    h = np.tanh(layers[1](layers[0](h + x)))
    return (h, c + h), c * h


CASES = {
    "ConvLSTM": (conv_lstm, [L.Conv2d(8, 3, padding=1)]),
    "groups": (
        down_and_up,
        [L.Conv2d(4, 2, 2, 1, dilation=2, groups=2), L.ConvTranspose2d(2, 4, 2, 1, groups=2)],
    ),
    "pooling": (down_and_up, [L.MaxPool2d(2, 1, 1), L.AveragePool2d(2, 1)]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_gradients_are_those_of_the_unrolled_layers(name, backend):
    (step, layers), x = CASES[name], tl.Input("x", ("batch", 3, 2, 4, 6))
    shared = {}

    def tied(at):
        def call(h):
            y = layers[at](h, parameters=shared.get(at))
            shared[at] = y.parameters
            return y

        return call

    step = functools.partial(step, [tied(at) for at in range(len(layers))])
    start = state = x[:, 0], x[:, 1]
    outputs = []
    for time in range(3):
        state, y = step(state, x[:, time])
        outputs.append(y)
    data, results = normal(5, 3, 2, 4, 6), []
    for y in (np.stack(outputs, 1), tl.scan(step, start, x)[1]):
        model = tl.Model(x, y, backend=backend)
        model.parameters.flat[:] = 0.3 * normal(model.parameters.flat.size)
        tape = model.tape(training=True)
        value, gradients = tape.forward(data), tape.backward(normal(*data.shape, seed=1))
        results.append([value, *gradients.inputs.values(), *gradients.parameters.values()])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
