"""Functions as losses, losses with parameters, and several losses at once."""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import differences, take_snapshot

INPUTS = normal(8, 4, dtype="float64")
IDS = np.arange(8) % 3


def line(width=3):
    return chain(("batch", 4), tl.layers.Dense(width), dtype="float64", backend="numpy")


def squared(prediction, target):
    return (prediction - target) ** 2


def cross_entropy(logits, ids):
    chosen = np.equal(ids[:, None], np.arange(3))
    return np.log(np.exp(logits).sum(-1)) - np.where(chosen, logits, 0).sum(-1)


def gaussian(prediction, target):
    return (prediction[:, 0] - target) ** 2 * np.exp(-prediction[:, 1]) + prediction[:, 1]


@attrs.frozen
class Spread(tl.Loss):
    def parameters(self, prediction, *others):
        return {"spread": tl.Parameter(prediction.shape[-1:], 0.5)}

    def measure(self, call, target, losses, weights):
        spread = call.parameters["spread"]
        losses[...] = (call.input - target) ** 2 * call.xp.exp(-spread) + spread


def spread_function():
    spread = tl.Parameter((3,), 0.5, name="loss of l0.spread")
    return lambda prediction, target: squared(prediction, target) * np.exp(-spread) + spread


@pytest.mark.parametrize(
    ("function", "built_in", "width", "targets"),
    [
        (squared, "mse", 3, INPUTS[:, :3]),
        (squared, "mse", 1, INPUTS[:, 0]),
        (squared, "mse", 1, IDS),
        (lambda prediction, target: squared(prediction[:, 0], target), "mse", 1, INPUTS[:, :1]),
        (cross_entropy, "cross_entropy", 3, IDS),
    ],
)
def test_a_function_matches_the_built_in(function, built_in, width, targets):
    for weights in (None, np.arange(8.0)):
        (loss, gradients), (expected_loss, expected) = (
            tl.Trainer(line(width), each).gradients(INPUTS, targets, weights=weights)
            for each in (function, built_in)
        )
        assert loss == pytest.approx(expected_loss)
        for name in expected:
            assert_allclose(gradients[name], expected[name])


def test_a_target_may_have_fewer_axes_than_the_prediction():
    model = line(2)
    expected = gaussian(model.predict(INPUTS), INPUTS[:, 0]).mean()
    assert tl.Trainer(model, gaussian).step(INPUTS, INPUTS[:, 0]) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3), (3, 3, 3)])
def test_a_target_never_broadcasts_unasked(shape):
    with pytest.raises(tl.UsageError, match=r"broadcast|targets with the axes|rows"):
        tl.Trainer(line(), squared).step(INPUTS[:3], np.ones(shape))


def test_masked_items_count_for_nothing_even_where_the_function_is_not_finite():
    scale = tl.Parameter((), 1.0)
    trainer = tl.Trainer(line(), lambda prediction, target: (scale * prediction / target) ** 2)
    targets, mask = INPUTS[:, :3].copy(), IDS > 0
    targets[~mask] = np.nan
    loss, gradients = trainer.gradients(INPUTS, targets, mask=mask)
    expected_loss, expected = trainer.gradients(INPUTS[mask], targets[mask])
    assert loss == pytest.approx(expected_loss)
    for name in expected:
        assert_allclose(gradients[name], expected[name])


def test_resuming_with_another_function_names_the_difference(tmp_path):
    def fit(factor, epochs):
        trainer = tl.Trainer(line(), lambda prediction, target: factor * abs(prediction - target))
        return trainer.fit((INPUTS, INPUTS[:, :3]), max_epochs=epochs, checkpoints=tmp_path)

    fit(np.array([1.0, 2, 3]), 1)
    assert len(fit(np.array([1.0, 2, 3]), 2)) == 2
    with pytest.raises(tl.UsageError, match=r"not the run that was saved: loss\.l0"):
        fit(np.array([1.0, 2, 4]), 3)


@pytest.mark.parametrize("make", [Spread, spread_function])
def test_a_losss_parameters_train_and_resume(make, tmp_path, register):
    register(losses={"Spread": Spread})
    name, data, model = "loss of l0.spread", (INPUTS, INPUTS[:, :3]), line()
    plan = tl.Plan(groups={name: {"lr": 0.3}})
    trainer = tl.Trainer(model, make(), tl.optimizers.SGD(0.01, 0.5), plan=plan, metrics=["mae"])
    gradient = (1 - squared(model.predict(INPUTS), data[1]) * np.exp(-0.5)).mean(0) / 3
    trainer.step(*data)
    assert_allclose(trainer.parameters[name], 0.5 - 0.3 * gradient)
    tl.save(trainer, tmp_path / "run.tape")
    assert list(tl.load(tmp_path / "run.tape").parameters) == ["l0.weight", "l0.bias"]
    resumed = tl.load_trainer(tmp_path / "run.tape", backend="numpy")
    assert trainer.fit(data, max_epochs=2) == resumed.fit(data, max_epochs=2)
    assert not differences(take_snapshot(trainer), take_snapshot(resumed))


def test_several_losses_are_each_reported_and_their_scales_can_change(tmp_path):
    x = tl.Input("x", ("batch", 4), "float64")
    model = tl.Model(x, {key: tl.layers.Dense(4)(x) for key in "ab"}, backend="numpy")
    trainer = tl.Trainer(model, {"a": "mse", "b": tl.losses.MAE(scale=2)}, metrics=["mse", "mae"])
    data = INPUTS, {"a": INPUTS, "b": INPUTS}
    before = trainer.gradients(*data)[1]["dense_1.bias"]
    trainer.losses["b"].scale = 0.5
    assert_allclose(trainer.gradients(*data)[1]["dense_1.bias"], before / 4)
    record = trainer.fit(data, max_epochs=1, validation=data)[-1]
    assert record["b_loss"] == pytest.approx(record["b_mae"])
    assert record["validation_a_loss"] == pytest.approx(record["validation_a_mse"])
    assert record["loss"] == pytest.approx(record["a_loss"] + 0.5 * record["b_loss"])
    tl.save(trainer, tmp_path / "run.tape")
    assert tl.load_trainer(tmp_path / "run.tape", backend="numpy").losses["b"].scale == 0.5
    with pytest.raises(tl.UsageError, match="scale must be"):
        trainer.losses["b"].scale = -1


def test_weights_need_a_loss_for_each_item():
    trainer = tl.Trainer(line(), lambda prediction, target: squared(prediction, target).mean())
    with pytest.raises(tl.UsageError, match="one number for the whole batch"):
        trainer.step(INPUTS, INPUTS[:, :3], mask=IDS > 0)
