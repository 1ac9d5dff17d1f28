import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

L = tl.layers
X, LABELS = normal(6, 3), np.arange(6) % 2


def binary_loss(chances):
    return -np.log(np.where(LABELS, chances.ravel(), 1 - chances.ravel())).mean()


def class_loss(chances):
    return -np.log(chances.reshape(6, -1)[np.arange(6), LABELS]).mean()


@pytest.mark.parametrize(
    ("layers", "loss", "formula"),
    [
        ([L.Dense(1, "sigmoid")], "binary_cross_entropy", binary_loss),
        ([L.Dense(1), L.Activation("sigmoid")], "binary_cross_entropy", binary_loss),
        ([L.Dense(4, "sigmoid"), L.ReduceMean(1)], "binary_cross_entropy", binary_loss),
        ([L.Dense(4), L.Softmax(), L.Activation("identity")], "cross_entropy", class_loss),
        ([L.Dense(4), L.Unsqueeze(2), L.Softmax(1), L.Flatten()], "cross_entropy", class_loss),
    ],
)
def test_probabilities_are_not_squashed_again(layers, loss, formula):
    model = chain(("batch", 3), *layers, backend="numpy")
    result = tl.tasks.finetune(model, (X, LABELS), loss, lr=0.05)
    assert result.before["loss"] == pytest.approx(formula(model.predict(X)), rel=1e-5)
    assert result.after["loss"] == pytest.approx(formula(result.model.predict(X)), rel=1e-5)
    assert result.after["loss"] < result.before["loss"]


def test_a_saturated_output_still_learns():
    model = chain(("batch", 3), L.Dense(1, "sigmoid"), backend="numpy")
    model.parameters["l0.bias"] = 200
    trainer = tl.tasks.prepare_finetuning(model, "binary_cross_entropy")
    assert trainer.gradients(X, LABELS)[1]["l0.bias"] == pytest.approx(0.5)


def test_targets_go_by_output_and_a_result_can_be_tuned_again():
    x = tl.Input("x", ("batch", 3))
    outputs = {"kind": L.Softmax()(L.Dense(2)(x)), "size": L.Dense(3)(x)}
    model, data = tl.Model(x, outputs, backend="numpy"), (X, {"kind": LABELS, "size": X})
    for _ in range(2):
        found = model.predict(X)
        result = tl.tasks.finetune(model, data, {"kind": "cross_entropy", "size": "mse"})
        expected = class_loss(found["kind"]) + np.mean((found["size"] - X) ** 2)
        assert result.before["loss"] == pytest.approx(expected, rel=1e-5)
        model = result.model
    targets = np.eye(2)[LABELS]
    result = tl.tasks.finetune(model, (X, {"kind": targets}), "mse")
    expected = np.mean((model.predict(X)["kind"] - targets) ** 2)
    assert result.before["loss"] == pytest.approx(expected, rel=1e-5)
