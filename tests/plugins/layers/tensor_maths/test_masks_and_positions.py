"""A causal mask and sinusoidal positions, written in the graph from the input's length."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from tapeloom import layers

RATES = 100.0 ** -(np.arange(2) / 2)


def attend(x, steps):
    """Causal self-attention, for arrays and tensors alike. `steps` counts 0, 1, 2 along time."""
    angles = steps[:, None] * RATES / (steps[-1] + 1)
    x = x + np.concatenate([np.sin(angles), np.cos(angles)], axis=-1)
    scores = np.where(steps[:, None] >= steps[None, :], x @ x.swapaxes(1, 2) / 2, -1e9)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True) @ x


@pytest.fixture
def model(backend):
    x = tl.Input("x", ("batch", "time", 4))
    time = layers.Shape(1, 2)(x)[0]
    steps = layers.Range()(layers.Constant(0)(), (2 * time - 1) // 2 + 1, layers.Constant(1)())
    y = attend(layers.Dense(4, bias=False)(x, name="embed"), steps)
    return tl.Model(x, y * (layers.Constant(0.5)() * 2), backend=backend)


def test_it_trains_and_is_right_at_any_length(model):
    trainer, x = tl.Trainer(model, "mse", tl.optimizers.Adam(lr=0.05)), normal(8, 5, 4)
    target = attend(x, np.arange(5))
    losses = [trainer.step(x, target) for _ in range(40)]
    assert losses[-1] < losses[0] / 4
    for length in (1, 2, 70):
        x = normal(2, length, 4)
        expected = attend(x @ model.parameters["embed.weight"].T, np.arange(length))
        np.testing.assert_allclose(model.predict(x), expected, atol=1e-4)


def test_it_exports_for_any_length(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    tl.save(model, tmp_path / "a.onnx")
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    for length in (1, 2, 70):
        x = normal(2, length, 4)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], model.predict(x), atol=1e-4)
