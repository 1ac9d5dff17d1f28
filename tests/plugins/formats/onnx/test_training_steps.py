"""`graph="train_step"`: twenty steps in ONNX Runtime, against twenty of the trainer's."""

import math

import attrs
import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support import normal
from support.onnx_exports import onnx
from support.onnx_training import File, assert_steps_match, trainer_of
from tapeloom_plugins.tools.file_commands.convert import convert

L, SGD, Adam, S = tl.layers, tl.optimizers.SGD, tl.optimizers.Adam, tl.schedules
BATCHES = [
    tl.Batch(normal(2 + n % 3, 4, seed=n), normal(2 + n % 3, 2, seed=n + 50)) for n in range(20)
]


@attrs.frozen
class Restarting(tl.Optimizer):
    """It branches on the count and on the gradient, and keeps a slot of another shape."""

    def start(self, xp, parameter):
        return {"size": xp.zeros(1, parameter.dtype), "seen": xp.zeros(parameter.shape, "int64")}

    def update(self, update):
        size, length = update.state["size"], update.xp.linalg.norm(update.gradient)
        size[...] = length if update.count % 5 == 1 else 0.5 * (size + length)
        update.state["seen"] += update.gradient > 0
        if length > 0.1:
            rate = update.lr * max(0.5, math.exp(-update.count / 10))
            update.parameter -= rate * update.gradient / size * update.state["seen"] / update.count


@attrs.frozen
class Triangle(tl.Schedule):
    def factor(self, update, state):
        if update < 4:
            return (update + 1) / 4
        return 0.1 if update >= 15 else math.pow(update, -0.5) + abs(math.cos(update))


class Plugin:
    @tl.hookimpl
    def tapeloom_optimizers(self):
        return {"Restarting": Restarting}

    @tl.hookimpl
    def tapeloom_schedules(self):
        return {"Triangle": Triangle}


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    tl.register(Plugin(), "training-steps")
    yield
    tl.extend.registry.unregister("training-steps")


def small(optimizer="adam", **options):
    x = tl.Input("x", ("batch", 4))
    y = L.Dense(2)(L.Dense(3, "tanh")(x, name="body"), name="head")
    return trainer_of(x, y, options.pop("loss", "mse"), optimizer, **options)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(0.1),
        SGD(0.05, momentum=0.9, weight_decay=0.1, momentum_weight=0.5),
        SGD(0.05, momentum=0.8, nesterov=True, soft_start=3),
        Adam(0.02, eps=1e-2, weight_decay=0.1),
        Adam(0.02, betas=(0, 0.9), eps=1e-2, form="keras"),
        tl.optimizers.AdamW(0.02, weight_decay=0.3),
        "recur_adagrad",
        Restarting(0.1),
    ],
    ids=str,
)
def test_optimizers(optimizer):
    assert_steps_match(small(optimizer), BATCHES)


@pytest.mark.parametrize(
    "schedule",
    [
        S.Constant(0.5),
        Triangle(),
        S.Step(7, 0.5),
        S.Step((3, 11), 0.3),
        S.Exponential(0.5, 6),
        S.Cosine(8, 0.1, restart=True),
        S.WarmUp(4, S.Cosine(10, 0.2)),
        S.WarmUp(3, S.Linear(12, 0.1)),
    ],
    ids=str,
)
def test_schedules_go_on_from_where_the_trainer_is(schedule):
    trainer = small(Adam(0.05), schedule=schedule)
    trainer.step(BATCHES[-1])
    assert_steps_match(trainer, BATCHES)


def test_a_sequence_model_with_frozen_parts_groups_and_clipping():
    x = tl.Input("x", ("batch", "time"), "int64")
    y = L.BatchNorm(axis=-1)(L.Embedding(6, 4)(x, name="table"), name="frozen")
    y = L.BatchNorm(axis=-1)(L.LSTM(3, bidirectional=True)(y, name="rnn"), name="norm")
    groups = {"rnn": {"lr": 0.003}, "head": {"optimizer": SGD(0.2, momentum=0.5)}}
    plan = tl.Plan(freeze=["frozen", "head.bias"], groups=groups)
    y = L.Dense(6)(y, name="head")
    trainer = trainer_of(x, y, "cross_entropy", Adam(0.02), plan=plan, clip_norm=0.5)
    trainer.groups["rnn"].weight_decay = 0.1
    texts = [np.random.default_rng(n).integers(6, size=(2 + n % 2, 4 + n % 5)) for n in range(21)]
    batches = [tl.Batch(text[:, :-1], text[:, 1:]) for text in texts]
    trainer.step(batches.pop())
    file = assert_steps_match(trainer, batches)

    inputs = {each.name: each.type for each in file.session.get_inputs()}
    defaults = {name for name, kind in inputs.items() if kind.startswith("optional")}
    assert inputs.keys() - defaults == {"x", "target"}
    assert defaults - file.state.keys() == {
        "learning_rate",
        "learning_rate.rnn",
        "learning_rate.head",
    }
    assert {"norm.running_var", "table.weight::square", "head.weight::velocity"} < defaults
    assert not [name for name in defaults if name.startswith(("frozen", "head.bias"))]
    assert file.state["updates"] == 21


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulation_goes_on_from_a_pending_step(reduction):
    trainer = small(SGD(0.05), loss=tl.losses.MSE(reduction=reduction), accumulate=3, clip_norm=2)
    trainer.step(BATCHES[-1])
    assert_steps_match(trainer, BATCHES)


def test_rates_can_be_fed_even_one_that_no_parameter_has():
    trainer = small(SGD(0.1), plan=tl.Plan(groups={"head": {}, "body": {}}))
    rates = {"learning_rate": 9, "learning_rate.head": 0.3, "learning_rate.body": 0}
    found = File(trainer).run(BATCHES[0], **{k: np.array(v, "float32") for k, v in rates.items()})
    trainer.groups["head"].lr, trainer.groups["body"].lr = 0.3, 0
    trainer.step(BATCHES[0])
    for name, array in trainer.parameters.items():
        np.testing.assert_allclose(found[f"{name}.next"], array, 1e-5)


def test_numbers_that_follow_the_count_keep_their_digits():
    """In float32, 0.999999 to the power of a million would be off by a hundredth."""
    file = File(trainer := small(SGD(0.1), schedule=S.Exponential(0.999999)))
    found = file.run(BATCHES[0], updates=np.array(10**6))
    step = trainer.parameters["head.bias"] - found["head.bias.next"]
    expected = 0.1 * 0.999999**10**6 * trainer.gradients(BATCHES[0])[1]["head.bias"]
    np.testing.assert_allclose(step, expected, 1e-4)


def test_a_batch_with_no_weight_or_with_nan_changes_nothing():
    good = attrs.evolve(BATCHES[0], mask=np.array([True, False]))
    file = File(small(), example=good)
    file.run(good)
    before = file.state
    assert file.run(attrs.evolve(good, mask=np.zeros(2, bool)))["loss"] == 0
    assert np.isnan(file.run(attrs.evolve(good, inputs=good.inputs * np.nan))["loss"])
    np.testing.assert_equal(file.state, before)


def test_the_command_writes_a_run_folders_step(tmp_path):
    trainer = small()
    trainer.fit((normal(8, 4), normal(8, 2)), max_steps=2, checkpoints=tmp_path / "run")
    for graph in ("train_step", "gradients"):
        arguments = [str(tmp_path / "run"), str(tmp_path / "step.onnx"), "--graph", graph]
        assert CliRunner().invoke(convert, arguments).exit_code == 0
        assert onnx.load(tmp_path / "step.onnx") == File(trainer, graph).proto


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (lambda trainer: trainer.model, {}, "this is only a model"),
        (None, {"state": True}, "a layer that carries state"),
        (None, {"example": attrs.evolve(BATCHES[0], reset=True)}, "from zero state"),
        (None, {"example": tl.Batch(normal(2, 4), {"other": normal(2, 2)})}, "'other'"),
        (None, {"example": tl.Batch(normal(2, 4), normal(2, 3))}, "expects targets of shape"),
        (None, {"example": tl.Batch(normal(2, 4), np.ma.zeros((2, 2)))}, "give the example a mask"),
    ],
)
def test_mistakes(tmp_path, subject, options, message):
    trainer = small()
    with pytest.raises(tl.UsageError, match=message):
        tl.save(
            subject(trainer) if subject else trainer,
            tmp_path / "a.onnx",
            graph="train_step",
            **options,
        )
    assert not list(tmp_path.iterdir())


def test_mixed_precision_is_refused():
    trainer = small()
    trainer.model.backend.mixed_precision = True
    with pytest.raises(tl.UsageError, match="precision='mixed'"):
        File(trainer)


def test_a_file_keeps_to_bounds():
    x, high = tl.Input("x", ("batch", 4)), np.array([0.1, np.inf])
    weight = tl.Parameter((4, 2), name="weight", bounds=(-0.05, high))
    file = assert_steps_match(trainer_of(x, x @ weight, optimizer=SGD(0.5)), BATCHES)
    assert (file.state["weight"] <= high).all()
    assert -0.05 <= file.state["weight"].min().item() < -0.0499


def test_a_deeper_network_adds_no_choices_to_an_ordinary_step():
    def choices(depth):
        h = x = tl.Input("x", ("batch", 4))
        for _ in range(depth):
            h = tl.layers.Dense(4, "relu")(h)
        nodes = File(trainer_of(x, h)).proto.graph.node
        return [node.op_type for node in nodes if node.op_type in ("If", "Where")]

    assert choices(1) == choices(4)
