import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import SEQUENCE, as_bytes, assert_close, mlp, regression
from tapeloom.extend import take_snapshot


def sgd_trainer(loss="mse", backend=None, **options):
    return tl.Trainer(mlp(dtype="float64", backend=backend), loss, tl.optimizers.SGD(1), **options)


def test_a_step_returns_the_mean_loss_from_before_its_update(backend):
    trainer, (inputs, targets) = sgd_trainer(backend=backend), regression()
    expected = np.mean((trainer.model.predict(inputs) - targets) ** 2)
    loss = trainer.step(inputs, targets)
    assert type(loss) is float
    assert loss == pytest.approx(expected)


@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping_bounds_the_norm_of_the_whole_gradient(limit, backend):
    trainer = sgd_trainer(backend=backend, clip_norm=limit)
    before, (_, gradients) = trainer.model.parameters.copied(), trainer.gradients(*regression())
    factor = min(1, limit / np.sqrt(sum((array**2).sum() for array in gradients.values())))
    trainer.step(*regression())
    expected = {name: before[name] - factor * gradients[name] for name in before}
    assert_close(trainer.model.parameters, expected, 1e-7)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_uneven_batches_equals_one_large_batch(reduction, backend):
    loss, (inputs, targets), weights = tl.losses.MSE(reduction=reduction), regression(), normal(20)
    whole = sgd_trainer(loss, backend, clip_norm=0.5)
    parts = sgd_trainer(loss, backend, clip_norm=0.5, accumulate=3)
    for _ in range(2):
        whole.step(inputs, targets, weights=weights**2)
        for rows in (slice(0, 3), slice(3, 4), slice(4, 20)):
            parts.step(inputs[rows], targets[rows], weights=weights[rows] ** 2)
    assert_close(parts.model.parameters, whole.model.parameters)
    assert (parts.progress.steps, parts.progress.updates) == (6, 2)


def test_each_output_can_have_its_own_loss_scale_and_mask():
    x = tl.Input("x", ("batch", 3))
    outputs = {"size": tl.layers.Dense(1)(x), "kind": tl.layers.Dense(4)(x)}
    model, inputs = tl.Model(x, outputs, dtype="float64"), normal(6, 3)
    targets, mask = {"size": normal(6), "kind": np.arange(6) % 4}, np.arange(6) < 4
    trainer = tl.Trainer(model, {"size": tl.losses.MAE(scale=3), "kind": "cross_entropy"})
    size, logits = model.predict(inputs).values()
    surprise = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(6), targets["kind"]]
    expected = 3 * np.abs(size[:, 0] - targets["size"]).mean() + surprise[:4].mean()
    assert trainer.step(inputs, targets, mask={"kind": mask}) == pytest.approx(expected)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (0, np.nan, r"Step 4 gave a loss .* output of l0 \(LSTM\)"),
        (1, np.inf, r"Step 4 gave a loss .* output of loss of l1 \(MSE\)"),
    ],
)
def test_a_non_finite_step_changes_nothing(part, value, message, accumulate, backend):
    model = chain(SEQUENCE, tl.layers.LSTM(4), tl.layers.Dense(2), backend=backend)
    trainer = tl.Trainer(model, "mse", accumulate=accumulate, clip_norm=1)
    arrays = [normal(2, 5, 3), normal(2, 5, 2)]
    for _ in range(3):
        trainer.step(tl.Batch(*arrays, reset=False))
    before = as_bytes(take_snapshot(trainer))
    arrays[part][1, 2, 0] = value
    with pytest.raises(tl.NonFiniteError, match=message):
        trainer.step(tl.Batch(*arrays, reset=False))
    assert as_bytes(take_snapshot(trainer)) == before


def test_a_non_finite_gradient_under_a_finite_loss_names_its_node():
    @attrs.frozen
    class Root(tl.Activation):
        def forward(self, xp, x):
            return xp.sqrt(xp.maximum(x, 0))

        def slope(self, xp, x, y):
            return 0.5 / y

    layers = tl.layers.Dense(3), tl.layers.Activation(Root()), tl.layers.Dense(2)
    trainer = tl.Trainer(chain(("batch", 3), *layers, backend="numpy"), "mse")
    before = as_bytes(trainer.model.parameters)
    with pytest.raises(tl.NonFiniteError, match=r"Step 1 gave a gradient .* gradient of l1 \("):
        trainer.step(*regression())
    assert as_bytes(trainer.model.parameters) == before


def test_a_gradient_whose_square_overflows_counts_as_non_finite(backend):
    trainer = tl.Trainer(chain(("batch", 3), tl.layers.Dense(2), backend=backend), "mae")
    with pytest.raises(tl.NonFiniteError, match=r"gradient of l0 \(Dense\)"):
        trainer.step(normal(4, 3) * 1e25, normal(4, 2))


def test_a_step_leaves_the_callers_arrays_alone(backend):
    arrays = [*regression(), np.ones(20, "float32")]
    for array in arrays:
        array.flags.writeable = False
    assert sgd_trainer(backend=backend).step(*arrays[:2], weights=arrays[2]) > 0
