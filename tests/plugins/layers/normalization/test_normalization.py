import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.references import (
    assert_close_to_golden,
    assert_matches_golden,
    assert_matches_torch,
    golden_cases,
    golden_name,
)


def keras_batch_norm(settings):
    return tl.layers.BatchNorm(
        momentum=1 - settings["momentum"], epsilon=settings["epsilon"], biased_variance=True
    )


@pytest.mark.parametrize(
    "layer",
    [
        tl.layers.BatchNorm(),
        tl.layers.BatchNorm(axis=-1, affine=False),
        tl.layers.LayerNorm(),
        tl.layers.LayerNorm(axes=(1, 3), bias=False),
        tl.layers.LayerNorm(axes=(-2, -1), affine=False),
        tl.layers.Softmax(1),
        tl.layers.LogSoftmax(),
    ],
    ids=repr,
)
def test_gradients_match_differences(layer, backend):
    model = chain(("batch", 3, 4, 2), layer, dtype="float64", backend=backend)
    model.parameters.flat[...] += 0.2 * normal(model.parameters.flat.size)
    assert_gradients_match_differences(model, normal(3, 3, 4, 2, dtype="float64"))


def test_layers_match_torch(torch):
    functions = torch.nn.functional
    references = {
        tl.layers.BatchNorm(): lambda x, **given: functions.batch_norm(x, training=True, **given),
        tl.layers.LayerNorm(axes=(1, 2)): lambda x, **given: functions.layer_norm(
            x, (3, 5), **given
        ),
        tl.layers.Softmax(1): lambda x: x.softmax(1),
        tl.layers.LogSoftmax(): lambda x: x.log_softmax(-1),
    }
    for layer, reference in references.items():
        assert_matches_torch(torch, layer, (4, 3, 5), reference)
        assert_matches_torch(torch, layer, (4, 3, 5), reference, 1000 + normal(4, 3, 5, dtype="d"))


def test_running_statistics_follow_torch(torch):
    model, peer = chain(("batch", 3, 5), tl.layers.BatchNorm()), torch.nn.BatchNorm1d(3)
    trainer = tl.Trainer(model, "mse", tl.optimizers.SGD(lr=0))
    for seed in range(3):
        x = 2 + normal(4, 3, 5, seed=seed)
        trainer.step(x, x)
        peer(torch.tensor(x))
    for role in ("running_mean", "running_var"):
        np.testing.assert_allclose(model.parameters[f"l0.{role}"], getattr(peer, role), rtol=1e-5)
    expected = peer.eval()(torch.tensor(x)).detach()
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "plan"), [(6, tl.Plan(freeze="l1")), (1, None)])
def test_frozen_or_single_row_batch_norm_uses_and_keeps_its_statistics(rows, plan):
    model = chain(("batch", 3), tl.layers.Dense(3), tl.layers.BatchNorm())
    model.parameters["l1.running_mean"] = [0.3, -0.0, 2.0]
    names, x = ["l1.running_mean", "l1.running_var"], normal(rows, 3)
    before, expected = model.parameters.copied(), np.mean((model.predict(x) - x) ** 2)
    assert tl.Trainer(model, "mse", plan=plan).step(x, x) == pytest.approx(expected, rel=1e-5)
    assert all(model.parameters[name].tobytes() == before[name].tobytes() for name in names)
    assert not np.array_equal(model.parameters["l0.weight"], before["l0.weight"])


def test_statistics_may_be_trained_values():
    x = tl.Input("x", ("batch", 3), "float64")
    given = {"running_mean": tl.Parameter((3,), 0.5), "running_var": tl.Parameter((3,), 2.0)}
    model = tl.Model(x, tl.layers.BatchNorm()(x, parameters=given))
    assert_gradients_match_differences(model, normal(4, 3, dtype="float64"))


def test_recorded_layer_norm(shared_data, backend):
    cases = golden_cases(shared_data, "ln_")
    assert len(cases) == 7
    for case, arrays in cases:
        assert_matches_golden(tl.layers.LayerNorm(**case["settings"]), case, arrays, backend)


def test_recorded_batch_norm(shared_data, backend):
    cases = golden_cases(shared_data, "bn_")
    assert len(cases) == 5
    for case, arrays in cases:
        given = case["settings"]
        layer = keras_batch_norm(given)
        model = assert_matches_golden(layer, case, arrays, backend, given["training"])
        if "running_updates" in given:
            trainer = tl.Trainer(model, "mse", tl.optimizers.SGD(lr=0))
            for _ in range(given["running_updates"]):
                trainer.step(arrays["input"], arrays["output"])
            for role in ("running_mean", "running_var"):
                assert_close_to_golden(model.parameters[f"l0.{role}"], arrays[f"{role}_after"])


def test_recorded_training_runs(shared_data, backend):
    builders = {
        "dense": lambda given: tl.layers.Dense(given["units"]),
        "batch_norm": keras_batch_norm,
        "activation": lambda given: (
            tl.layers.Softmax()
            if given["function"] == "softmax"
            else tl.layers.Activation(given["function"])
        ),
    }
    cases = golden_cases(shared_data, "train_fc_bn")
    assert len(cases) == 2
    for case, arrays in cases:
        layers = [builders[layer["layer"]](layer["settings"]) for layer in case["layers"]]
        model = chain(("batch", arrays["input"].shape[1]), *layers, backend=backend)
        names = {
            f"l{position}_{weight}": golden_name(position, weight)
            for position, layer in enumerate(case["layers"])
            for weight in layer["weights"]
        }
        for key, name in names.items():
            model.parameters[name] = arrays[key].T
        loss = "mse" if case["loss"] == "mse" else "cross_entropy"
        trainer = tl.Trainer(model, loss, tl.optimizers.SGD(case["optimizer"]["learning_rate"]))
        for step, expected in enumerate(arrays["loss"]):
            assert_close_to_golden(trainer.step(arrays["input"], arrays["label"]), expected)
            for key, name in names.items():
                assert_close_to_golden(model.parameters[name].T, arrays[f"after_{key}"][step], key)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tl.layers.BatchNorm(momentum=1.5), "from 0 to 1"),
        (lambda: tl.layers.BatchNorm(axis=2), "distinct axes"),
        (lambda: tl.layers.LayerNorm(axes=(1, -1)), "distinct axes"),
        (lambda: tl.layers.Softmax(3), "distinct axes"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(tl.UsageError, match=message):
        chain(("batch", 3), build())


def test_log_softmax_keeps_tiny_values_and_counts_ties():
    found = chain(("batch", 3), tl.layers.LogSoftmax()).predict([[30, 0, 0], [1, 1, 1]])
    np.testing.assert_allclose(found[:, 0], [-2 * np.exp(-30), -np.log(3)], rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 6), (3, 6, 5), (2, 6, 3, 4)])
def test_group_and_rms_norms_match_torch(shape, torch):
    functions = torch.nn.functional

    def channels_last(x, **given):
        return functions.group_norm(x.movedim(-1, 1), 1, **given).movedim(1, -1)

    references = {
        tl.layers.GroupNorm(2): lambda x, **given: functions.group_norm(x, 2, **given),
        tl.layers.GroupNorm(1, 0.1, affine=False): lambda x: functions.group_norm(x, 1, eps=0.1),
        tl.layers.GroupNorm(1, axis=-1): channels_last,
        tl.layers.RMSNorm(): lambda x, **given: functions.rms_norm(x, shape[-1:], **given),
        tl.layers.RMSNorm(axes=(-2, -1), epsilon=0.1, affine=False): lambda x: functions.rms_norm(
            x, shape[-2:], eps=0.1
        ),
    }
    for layer, reference in references.items():
        assert_matches_torch(torch, layer, shape, reference)


def test_groups_must_share_the_channels_equally():
    with pytest.raises(tl.UsageError, match="4 groups share equally"):
        chain(("batch", 6, 5), tl.layers.GroupNorm(4))
