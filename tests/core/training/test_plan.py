import fnmatch

import attrs
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import as_bytes, assert_close, mlp, regression

DECAYING = [
    tl.optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1),
    tl.optimizers.Adam(0.1, weight_decay=0.1),
    tl.optimizers.AdamW(0.1, weight_decay=0.1),
]


def changed_by(trainer, steps=3):
    before = as_bytes(trainer.model.parameters)
    for _ in range(steps):
        trainer.step(*regression())
    return {k for k, now in as_bytes(trainer.model.parameters).items() if now != before[k]}


@pytest.mark.parametrize("optimizer", DECAYING, ids=lambda optimizer: type(optimizer).__name__)
@pytest.mark.parametrize(
    ("plan", "trained"),
    [
        (tl.Plan(freeze="l0"), {"l1.weight", "l1.bias"}),
        (tl.Plan(freeze="*.bias"), {"l0.weight", "l1.weight"}),
        (tl.Plan(train_only=["l0.bias", "l1.w*"]), {"l0.bias", "l1.weight"}),
        (tl.Plan(train_only="l1", freeze="*.bias"), {"l1.weight"}),
        (tl.Plan(stop_gradient="l0"), {"l1.weight", "l1.bias"}),
    ],
)
def test_what_does_not_train_stays_byte_identical(plan, trained, optimizer, backend):
    trainer = tl.Trainer(mlp(backend=backend), "mse", optimizer, plan=plan)
    assert changed_by(trainer) == trained
    assert trainer.gradients(*regression())[1].keys() == trained


def test_gradients_flow_through_a_frozen_layer(backend):
    model = mlp(backend=backend, dtype="float64")
    _, whole = tl.Trainer(model, "mse").gradients(*regression())
    _, part = tl.Trainer(model, "mse", plan=tl.Plan(freeze="l1")).gradients(*regression())
    assert_close(part, {name: whole[name] for name in ("l0.weight", "l0.bias")})


def test_frozen_layers_cost_no_backward_work():
    asked = {}

    @attrs.frozen
    class Watched(tl.layers.Dense):
        def backward(self, call):
            wants_input = call.input_gradient is not None
            asked[call.site.node.name] = set(call.parameter_gradients), wants_input
            super().backward(call)

    model = chain(("batch", 3), Watched(3), Watched(3), Watched(2), backend="numpy")
    tl.Trainer(model, "mse", plan=tl.Plan(train_only="l1.bias")).step(*regression())
    assert asked == {"l2": (set(), True), "l1": ({"bias"}, False)}


def test_a_stopped_node_leaves_other_paths_open():
    x = tl.Input("x", ("batch", 3))
    trunk = tl.layers.Dense(2, bias=False)(x, name="trunk")
    y = tl.layers.Add()(trunk, tl.layers.Dense(2)(trunk, name="side"))
    model, (inputs, targets) = tl.Model(x, y, dtype="float64"), regression()
    trainer = tl.Trainer(model, tl.losses.MSE(reduction="sum"), plan=tl.Plan(stop_gradient="side"))
    expected = {"trunk.weight": 2 * (model.predict(inputs) - targets).T @ inputs}
    assert_close(trainer.gradients(inputs, targets)[1], expected)


def test_groups_have_their_own_settings_which_can_change_during_a_run(backend):
    plan = tl.Plan(groups={"head": {"parameters": "l1.*", "lr": 0.5, "weight_decay": 0.1}})
    model = mlp(backend=backend, dtype="float64")
    trainer = tl.Trainer(model, "mse", tl.optimizers.SGD(0.1, momentum=0.5), plan=plan)
    head, rest = trainer.groups["head"], trainer.groups["default"]
    assert (head.lr, head.momentum, head.weight_decay, rest.lr) == (0.5, 0.5, 0.1, 0.1)
    expected = model.parameters.copied()
    velocity = dict.fromkeys(expected, 0)
    for step in range(4):
        if step == 2:
            head.lr, head.momentum, rest.weight_decay = 0.05, 0.8, 0.3
        of_head, of_rest = [(0.5, 0.5, 0.1), (0.05, 0.8, 0.1)], [(0.1, 0.5, 0), (0.1, 0.5, 0.3)]
        for name, gradient in trainer.gradients(*regression())[1].items():
            lr, momentum, decay = (of_head if name.startswith("l1") else of_rest)[step // 2]
            velocity[name] = momentum * velocity[name] + gradient + decay * expected[name]
            expected[name] -= lr * velocity[name]
        trainer.step(*regression())
        assert_close(model.parameters, expected)


def test_the_first_group_to_match_wins():
    plan = tl.Plan(groups={"*.bias": {"lr": 0}, "l1": {"lr": 0.1}})
    trainer = tl.Trainer(mlp(), "mse", plan=plan)
    assert trainer.groups["l1"].parameters == ("l1.weight",)
    assert changed_by(trainer) == {"l0.weight", "l1.weight"}


def test_a_group_refuses_bad_settings():
    group = tl.Trainer(mlp(), "mse", "sgd").groups["default"]
    with pytest.raises(tl.TapeloomError, match="Did you mean 'momentum'"):
        group.momentun = 0.5
    with pytest.raises(tl.UsageError, match="lr must be"):
        group.lr = -1
    with pytest.raises(tl.UsageError, match="make a new Trainer"):
        group.optimizer = tl.optimizers.Adam()
    assert group.optimizer == tl.optimizers.SGD()


@pytest.mark.parametrize(
    "settings",
    [
        {"freeze": "encodr"},
        {"train_only": ["encoder", "encodr.*"]},
        {"stop_gradient": "encodr"},
        {"groups": {"encodr": {"lr": 1}}},
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error_with_close_matches(settings):
    x = tl.Input("x", ("batch", 3))
    model = tl.Model(x, tl.layers.Dense(2)(x, name="encoder"))
    with pytest.raises(tl.UsageError, match=r"matches nothing\. Did you mean 'encoder"):
        tl.Trainer(model, "mse", plan=tl.Plan(**settings))


def test_freezing_everything_is_an_error():
    with pytest.raises(tl.UsageError, match="nothing to train"):
        tl.Trainer(mlp(), "mse", plan=tl.Plan(freeze="*"))


def test_freezing_one_use_of_a_tied_weight_freezes_the_weight():
    x = tl.Input("x", ("batch", 3))
    code = tl.layers.Dense(2)(x, name="in")
    tied = {"weight": code.parameters["weight"].share(transposed=True)}
    model = tl.Model(x, tl.layers.Dense(3)(code, name="out", parameters=tied))
    trainer = tl.Trainer(model, "mse", plan=tl.Plan(freeze="out"))
    assert list(trainer.gradients(normal(2, 3), normal(2, 3))[1]) == ["in.bias"]


@pytest.mark.parametrize(
    "pattern", ["*", "dense_1*", "*_2.bias", "dense_?.w*", "*se_[12].*", "dense_[!1].bias", "*_1*"]
)
def test_a_glob_matches_as_fnmatch_does(pattern):
    x = hidden = tl.Input("x", ("batch", 2))
    for _ in range(12):
        hidden = tl.layers.Dense(2)(hidden)
    model = tl.Model(x, hidden, backend="numpy")
    trainer = tl.Trainer(model, "mse", plan=tl.Plan(groups={pattern: {"lr": 0.1}}))
    assert list(trainer.groups[pattern].parameters) == fnmatch.filter(model.parameters, pattern)
