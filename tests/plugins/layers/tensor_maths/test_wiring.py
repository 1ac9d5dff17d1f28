"""What tensors do unlike arrays, and maths inside whole models."""

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from tapeloom import layers

X = tl.Input("x", ("batch", "time", 4))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: bool(X > 0), "np.where"),
        (lambda: bool(X.sum()), "np.where"),
        (lambda: max(X, 0), "np.maximum"),
        (lambda: list(X), "size is free"),
        (lambda: np.asarray(X), "no values"),
        (lambda: np.mean([X, X], axis=0), "np.stack"),
        (lambda: np.sort(X), "sort does not work"),
        (lambda: np.add.at(X, 0, 1), "add.at does not work"),
        (lambda: np.sum(X, where=X > 0), "takes only"),
        (lambda: np.ones(4).__iadd__(X), "a = a \\+ x"),
        (lambda: np.where(X == 0, 1, X), "np.equal"),
        (lambda: X * (X != 0), "np.equal"),
        (lambda: X[X > 0], "np.where"),
        (lambda: X[..., 4], "out of range"),
        (lambda: X[..., 0.5], "must be integers"),
        (lambda: X[0, 0, 0, 0], "at most 3"),
        (lambda: X.sum(3), "from -3 to 2"),
        (lambda: X & X, "take booleans"),
        (lambda: np.tanh(X + 1j), "cannot take complex numbers"),
        (lambda: X + np.ones(3), "cannot take inputs of shapes"),
        (lambda: X.reshape("steps", -1), "np.size"),
        (lambda: np.split(X, 3, -1), "cannot cut"),
        (lambda: np.einsum("bt->b", X), "each axis of an array a letter"),
        (lambda: tl.Input("x", (None, None, 4)).reshape(None, -1), "np.size"),
        (lambda: tl.Input("x", (None, 4)).reshape(-1, 2).reshape(None, -1), "np.size"),
    ],
)
def test_mistakes_say_what_to_write(mistake, advice):
    with pytest.raises(tl.UsageError, match=advice):
        mistake()


def test_tensors_keep_their_identity_and_their_truth():
    things = [X, tl.Parameter((3,)), layers.Greater()(X, 0), X.sum(1), tl.Input("m", (), "bool")]
    assert len(set(things)) == len(things)
    assert [things.index(thing) for thing in things] == list(range(len(things)))
    assert all(things)


def test_free_axes_keep_their_names():
    assert (2 * X[:, ::-1, 1:] + 1).shape == ("batch", "time", 3)
    assert X.reshape(*X.shape[:2], 2, 2).mean(2).shape == ("batch", "time", 2)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((None, 12, 4), lambda x: (x + 1).reshape(x.shape[0], -1)),
        (("batch", "time", 4), lambda x: x[:, [0, 10], [1, 2]]),
        (("batch", "time", 4), lambda x: x[:, 3:].max(1)[:, None] + x[:, :20].var(1, ddof=1)[0]),
        (("batch", "time", 4), lambda x: (x + x[:, 3:].max())[:, :20].var(1, ddof=1)),
    ],
)
def test_sizes_are_those_of_the_data(shape, function):
    x, array = tl.Input("x", shape), normal(3, 12, 4, dtype="float64")
    model = tl.Model(x, function(x), dtype="float64", backend="numpy")
    np.testing.assert_allclose(model.predict(array), function(array), 1e-12, strict=True)


def test_layers_take_inputs_that_are_all_constant():
    steps = layers.Subtract()(layers.Shape(1, 2)(X), 1)
    positions = layers.Range()(layers.Constant(0)(), steps, layers.Constant(1)())
    mask = layers.GreaterOrEqual()(layers.Unsqueeze(1)(positions), layers.Unsqueeze(0)(positions))
    model = tl.Model(X, layers.Multiply()(layers.Constant(3.0)(), 2.0) * mask, backend="numpy")
    np.testing.assert_array_equal(model.predict(normal(2, 5, 4)), 6 * np.tri(4))


def test_causal_maths_streams():
    h = layers.GRU(4)(X)
    model = tl.Model(X, (h / (1 + np.exp(-X)) - h.mean(-1, keepdims=True))[..., ::-2])
    array, stream = normal(2, 6, 4), model.stream()
    steps = [stream.step(array[:, time]) for time in range(6)]
    np.testing.assert_allclose(np.stack(steps, 1), model.predict(array), 1e-5, 1e-6)
    with pytest.raises(tl.UsageError, match="cannot stream"):
        tl.Model(X, h - h.mean(1, keepdims=True)).stream()


def test_weight_norm_is_pytorchs():
    torch = pytest.importorskip("torch")
    theirs = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 3, bias=False))
    their_length, their_direction = theirs.parameters()
    length = tl.Parameter((3, 1), their_length.detach().numpy(), name="length")
    direction = tl.Parameter((3, 4), their_direction.detach().numpy(), name="direction")
    weight = length * direction / np.linalg.norm(direction, axis=1, keepdims=True)
    tape = tl.Model(X, layers.Dense(3, bias=False)(X, parameters={"weight": weight})).tape()
    array, seed = normal(2, 5, 4), normal(2, 5, 3, seed=1)
    (expected := theirs(torch.tensor(array))).backward(torch.tensor(seed))
    np.testing.assert_allclose(tape.forward(array), expected.detach(), 1e-5, 1e-5)
    gradients = tape.backward(seed).parameters
    np.testing.assert_allclose(gradients["length"], their_length.grad, 1e-5, 1e-5)
    np.testing.assert_allclose(gradients["direction"], their_direction.grad, 1e-5, 1e-5)


def test_weight_drop_trains_only_the_weights_that_it_keeps():
    weight = tl.Parameter((12, 3), normal(12, 3), name="recurrent")
    h = layers.LSTM(3)(X, parameters={"weight_hh": layers.Dropout(0.5)(weight)})
    model, array = tl.Model(X, h[:, -1], dtype="float64"), normal(2, 5, 4, dtype="float64")
    assert_gradients_match_differences(model, array)
    tape = model.tape()
    gradient = tape.backward(np.ones_like(tape.forward(array))).parameters["recurrent"]
    assert 0.2 < (gradient == 0).mean() < 0.8


def test_log1p_and_expm1_keep_small_values_in_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    x, array = tl.Input("x", ("batch",)), np.float32([-0.9, -1e-9, 0, 1e-12, 1e-5, 0.3, 50, np.inf])
    tl.save(tl.Model(x, np.stack([np.log1p(x), np.expm1(x)])), tmp_path / "model.onnx")
    (got,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": array})
    np.testing.assert_allclose(got, [np.log1p(array), np.expm1(array)], 1e-5)
