import json

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.finetuning import labelled_images

EVERYTHING = {"filters", "gamma", "beta", "out_matrix", "out_offset"}


def prepared(model, **optimizer):
    return tl.tasks.prepare_finetuning(model, config={"Train": True, "Optimizer": optimizer})


def trained_names(trainer):
    return {name for group in trainer.groups.values() for name in group.parameters}


def test_the_default_loss_and_sgd_follow_the_formulas(tmp_path):
    x = tl.Input("x", ("batch", 3), "float64")
    outputs = {"z": tl.layers.Dense(2)(x, name="other"), "a": tl.layers.Dense(2)(x, name="fit")}
    config = {"Train": True, "Optimizer": {"NoUpdateOps": ["bias"]}}
    trainer = tl.tasks.prepare_finetuning(tl.Model(x, outputs), config=config, lr=0.01)
    tl.save(trainer, tmp_path / "prepared.tape")
    trainer = tl.load_trainer(tmp_path / "prepared.tape")
    weight, bias = (trainer.model.parameters[f"fit.{role}"].copy() for role in ("weight", "bias"))
    inputs, targets, velocity = normal(5, 3, dtype="d"), normal(5, 2, seed=1, dtype="d"), 0
    for _ in range(3):
        error = inputs @ weight.T + bias - targets
        loss = (error**2).sum() + 0.0005 * (weight**2).sum()
        assert trainer.step(inputs, targets) == pytest.approx(loss, rel=1e-12)
        velocity = 2 * error.T @ inputs + 0.001 * weight + 0.9 * velocity
        weight -= 0.01 * velocity
    np.testing.assert_allclose(trainer.model.parameters["fit.weight"], weight, rtol=1e-12)
    assert trained_names(trainer) == {"fit.weight"}


def test_adam_follows_the_formula_where_gradients_are_not_tiny():
    model = chain(("batch", 3), tl.layers.Dense(2, bias=False), dtype="float64")
    trainer, weight = prepared(model, type="ADAM"), model.parameters["l0.weight"].copy()
    inputs, targets, m, v = normal(5, 3, dtype="d"), normal(5, 2, seed=1, dtype="d"), 0, 0
    for t in (1, 2, 3):
        trainer.step(inputs, targets)
        g = 2 * (inputs @ weight.T - targets).T @ inputs + 0.001 * weight
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        weight -= 1e-3 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v + 1e-8) + 5e-5)
    np.testing.assert_allclose(trainer.model.parameters["l0.weight"], weight, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({}, EVERYTHING),
        ({"OnlyUpdateOps": ["t_"]}, {"out_matrix", "out_offset"}),
        ({"NoUpdateOps": ["out", "amm"]}, {"filters", "beta"}),
        ({"NoUpdateOps": ["conv_Weight", "_BN_"]}, {"out_matrix", "out_offset"}),
        ({"StopBackPropOps": ["dot"]}, {"out_offset"}),
        ({"StopBackPropOps": ["maps"]}, EVERYTHING - {"filters"}),
        ({"FixAsConstOps": ["image"]}, EVERYTHING | {"image"}),
    ],
)
def test_matching_rules(original, optimizer, expected):
    assert trained_names(prepared(original, **optimizer)) == expected


def test_only_update_overrides_no_update(original):
    with pytest.warns(tl.TapeloomWarning, match="NoUpdateOps is ignored"):
        trainer = prepared(original, OnlyUpdateOps=["filters"], NoUpdateOps=["filters"])
    assert trained_names(trainer) == {"filters"}


def test_groups_take_the_first_match_and_their_own_rates(original):
    groups = [
        {"WeightNames": ["out_matrix_Weight", "conv_Weight"], "LrName": "Fast"},
        {"WeightNames": ["out_matrix", "norm_BN_Beta_Bias"], "LrName": "Slow"},
        {"WeightNames": ["gamma"]},
    ]
    config = {"Train": True, "Optimizer": {"type": "ADAM", "ParameterOptConfig": groups}}
    with pytest.warns(tl.TapeloomWarning, match="skipped"):
        trainer = tl.tasks.prepare_finetuning(original, config=config, lr=0.1, rates={"Fast": 0.5})
    assert isinstance(trainer.optimizer, tl.optimizers.Adam)
    assert {name: (set(group.parameters), group.lr) for name, group in trainer.groups.items()} == {
        "Fast": ({"out_matrix", "filters"}, 0.5),
        "Slow": ({"beta"}, 0.1),
        "default": ({"gamma", "out_offset"}, 0.1),
    }


def test_batch_norm_momentum_and_a_loss_node(original):
    config = {"Train": True, "Loss": {"op": "logits"}, "BatchNorm": {"momentum": 0.75}}
    trainer, images = tl.tasks.prepare_finetuning(original, config=config), labelled_images(8)[0]
    before = trainer.model.parameters.copied()
    windows = np.lib.stride_tricks.sliding_window_view(images[:, 0], (3, 3), (1, 2))
    maps = np.einsum("nyxij,cij->cnyx", windows, before["filters"][:, 0]).reshape(4, -1)
    trainer.step(images)
    for name, batch in (("mean", maps.mean(1)), ("variance", maps.var(1))):
        expected = 0.75 * before[name] + 0.25 * batch
        np.testing.assert_allclose(trainer.model.parameters[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"Optimizer": {"type": "adam", "NoUpdate": []}}, "'ADAM'.*Did you mean 'NoUpdateOps'"),
        ({"Optimizer": {"NoUpdateOps": "gamma"}}, "NoUpdateOps must be a sequence"),
        ({"Optimizer": {"NoUpdateOps": ["Gama"]}}, "Did you mean 'gamma'"),
        ({"Optimizer": {"StopBackPropOps": ["rel"]}, "Loss": {"op": "logit"}}, "'logits'.*'relu'"),
        ({"Optimizer": {"StopBackPropOps": ["softmax"]}}, "nothing to train"),
        ({"Optimizer": {"ParameterOptConfig": [{"LRName": "a"}]}}, "Did you mean 'LrName'"),
        ({"Shape": {"images": [1, 1, 6, 6]}}, "Did you mean 'image'"),
        ({"Shape": {"image": [1, 1, 8, 8]}}, "cannot take the shapes"),
        ({"BatchNorm": {"momentum": 2}}, "from 0 to 1"),
        ([], "JSON object"),
    ],
)
def test_mistakes_are_explained(original, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(tl.UsageError, match=message):
        tl.tasks.prepare_finetuning(original, config=tmp_path / "config.json")


def test_the_examples_that_come_with_mnn(shared_data):
    x = tl.Input("input", ("batch", 3, None, None))
    y = tl.layers.ReduceMean((2, 3))(x)
    for number in (1, 2, 3):
        y = tl.layers.Multiply()(y, tl.Parameter((3,), 1.0, name=f"example_Weight{number}"))
    model = tl.Model(x, tl.layers.ReduceSum()(y, name="loss"))
    folder = shared_data / "mnn-configs"
    trainer = tl.tasks.prepare_finetuning(model, config=folder / "transformConfig.json")
    assert trainer.groups["LearningRate3"].parameters == ("example_Weight3",)
    assert trainer.model.graph.inputs[0].shape == ("batch", 3, 224, 224)
    assert trainer.step(np.ones((1, 3, 224, 224))) == pytest.approx(3)
    with pytest.raises(tl.UsageError, match=r"'Optimizor'\. Did you mean 'Optimizer'"):
        tl.tasks.prepare_finetuning(model, config=folder / "transformConfig2.json")
