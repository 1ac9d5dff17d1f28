"""Small training problems, and ways to compare runs."""

import numpy as np

import tapeloom as tl
from support import chain, normal

SEQUENCE = ("batch", "time", 3)
CELLS = {
    "rnn": lambda units, **options: tl.layers.RNN(units, **options),
    "lstm": lambda units, **options: tl.layers.LSTM(units, **options),
    "gru": lambda units, **options: tl.layers.GRU(units, **options),
    "gru-reset-before": lambda units, **options: tl.layers.GRU(units, reset_after=False, **options),
}


def mlp(**options):
    """Return a model from 3 features to 2, with layers `l0` and `l1`."""
    return chain(("batch", 3), tl.layers.Dense(5, "tanh"), tl.layers.Dense(2), **options)


def regression(rows=20, seed=0):
    """Return inputs and targets for `mlp`."""
    inputs = normal(rows, 3, seed=seed)
    return inputs, inputs[:, :2] * inputs[:, 1:]


def assert_close(found, expected, tolerance=1e-10):
    """Compare arrays, or dicts of them by name, shapes included."""
    if not hasattr(expected, "keys"):
        found, expected = {"": found}, {"": expected}
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert np.shape(found[name]) == np.shape(array), name
        np.testing.assert_allclose(
            found[name], array, tolerance, tolerance, equal_nan=False, err_msg=name
        )


def as_bytes(tree):
    """Return plain data with each array replaced by its bytes, for exact comparison."""
    if hasattr(tree, "keys"):
        return {key: as_bytes(tree[key]) for key in tree}
    if isinstance(tree, list | tuple):
        return [as_bytes(item) for item in tree]
    return tree.tobytes() if isinstance(tree, np.ndarray) else tree


def loss_and_gradient(loss, prediction, target, backend=None, **weighting):
    """Return the loss and its gradient, from a model that adds a trained zero to its input."""
    x, zero = tl.Input("x", prediction.shape), tl.Parameter(prediction.shape, name="zero")
    model = tl.Model(x, tl.layers.Add()(x, zero), dtype=prediction.dtype.name, backend=backend)
    value, gradients = tl.Trainer(model, loss).gradients(prediction, target, **weighting)
    return value, gradients["zero"]
