"""Muon, Schedule-Free AdamW, Prodigy and Lookahead, against PyTorch or their papers' equations."""

import copy

import numpy as np
import pytest

import tapeloom as tl
from tapeloom.extend import differences, take_snapshot

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(16, 5)), RANDOM.normal(size=(16, 3))
optimizers = tl.optimizers


def trainer_with(optimizer, **options):
    x = tl.Input("x", ("batch", 5), "float64")
    hidden = tl.layers.Dense(7, "tanh")(x, name="body")
    model = tl.Model(x, tl.layers.Dense(3)(hidden, name="head"), backend="numpy")
    return tl.Trainer(model, "mse", optimizer, **options)


def stepped(trainer, steps):
    for _ in range(steps):
        trainer.step(*DATA)
    return trainer


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays.values()])


def start_and_gradient():
    """Return the first weights as one vector, and the gradient as a function of such a vector."""
    probe = trainer_with("sgd")

    def gradient(weights):
        probe.model.parameters.flat[...] = weights
        return flat(probe.gradients(*DATA)[1])

    return flat(probe.model.parameters), gradient


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_in_a_group_tracks_pytorch(settings, monkeypatch):
    torch = pytest.importorskip("torch")
    # PyTorch iterates in 16 bits, which would hide small mistakes.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    plan = tl.Plan(groups={"*.weight": {"optimizer": optimizers.Muon(0.02, **settings)}})
    trainer = trainer_with(optimizers.AdamW(0.01), plan=plan)
    theirs = {k: torch.tensor(v, requires_grad=True) for k, v in trainer.model.parameters.items()}
    first, first_bias, second, second_bias = theirs.values()
    pair = [
        torch.optim.Muon([first, second], 0.02, **settings),
        torch.optim.AdamW([first_bias, second_bias], 0.01),
    ]
    inputs, targets = map(torch.tensor, DATA)
    for _ in range(20):
        outputs = torch.tanh(inputs @ first.T + first_bias) @ second.T + second_bias
        (outputs - targets).square().mean().backward()
        for optimizer in pair:
            optimizer.step()
            optimizer.zero_grad()
    for name, array in stepped(trainer, 20).model.parameters.items():
        np.testing.assert_allclose(array, theirs[name].detach(), atol=1e-9)


def test_schedule_free_trains_at_y_and_ships_x(tmp_path):
    (z, gradient), v, squares = start_and_gradient(), 0, 0
    x = z
    for t in range(1, 21):
        y, rate = 0.1 * z + 0.9 * x, 0.05 * min(1, t / 4)
        g = gradient(y)
        v = 0.999 * v + 0.001 * g**2
        z = z - rate * g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) - rate * 0.1 * y
        squares += rate**2
        x = (1 - rate**2 / squares) * x + rate**2 / squares * z
    optimizer = optimizers.ScheduleFreeAdamW(0.05, weight_decay=0.1, warmup_steps=4)
    trainer = stepped(trainer_with(optimizer), 20)
    np.testing.assert_allclose(flat(trainer.model.parameters), 0.1 * z + 0.9 * x, atol=1e-10)
    np.testing.assert_allclose(flat(trainer.best_model().parameters), x, atol=1e-10)
    for name in ("run.tape", "weights.npz"):
        tl.save(trainer, tmp_path / name)
        np.testing.assert_allclose(flat(tl.load(tmp_path / name).parameters), x, atol=1e-10)
    error = np.mean((trainer.best_model().predict(DATA[0]) - DATA[1]) ** 2)
    assert trainer.evaluate(DATA)["loss"] == pytest.approx(error)

    callbacks = [tl.callbacks.EarlyStopping(), tl.callbacks.WeightAveraging()]
    trainer.fit(DATA, max_epochs=1, validation=DATA, callbacks=callbacks)
    for label in ("best", "average"):
        np.testing.assert_array_equal(flat(trainer.kept[label]), flat(trainer.latest_weights()))


def test_prodigy_has_one_estimate_across_groups_and_frozen_gaps():
    (origin, gradient), d, root = start_and_gradient(), 1e-6, 0.999**0.5
    w, m, v, r, s = origin, 0, 0, 0, 0
    trained, rate = np.repeat([1, 0, 1, 1], [35, 7, 21, 3]), np.repeat([1, 0.5], [63, 3])
    for _ in range(40):
        g = gradient(w) * trained
        g *= min(1, 0.3 / (np.linalg.norm(g) + 1e-6))
        m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * d**2 * g**2
        r = root * r + (1 - root) * d**2 * (rate * g) @ (origin - w)
        s = root * s + (1 - root) * d**2 * rate * g
        w, d = w - rate * d * m / (np.sqrt(v) + d * 1e-8), max(d, r / abs(s).sum())
    plan = tl.Plan(freeze="body.bias", groups={"head.bias": {"lr": 0.5}})
    trainer = stepped(trainer_with("prodigy", plan=plan, clip_norm=0.3), 40)
    assert d > 1e-3
    np.testing.assert_allclose(flat(trainer.model.parameters), w, atol=1e-7)


def test_lookahead_steps_at_the_inner_rate():
    slow, gradient = start_and_gradient()
    for _ in range(4):
        fast = slow
        for _ in range(3):
            fast = fast - 0.2 * gradient(fast)
        slow = slow + 0.5 * (fast - slow)
    trainer = stepped(trainer_with(optimizers.Lookahead(optimizers.SGD(0.2), steps=3)), 12)
    np.testing.assert_allclose(flat(trainer.model.parameters), slow, atol=1e-12)
    with pytest.warns(tl.TapeloomWarning, match="not the lr=0.2 of the SGD"):
        trainer_with(optimizers.Lookahead(optimizers.SGD(0.2), lr=0.1))


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", ["Muon", "ScheduleFreeAdamW", "Prodigy"])
def test_exact_resume(name, wrapped, in_group, tmp_path):
    optimizer = optimizers.Lookahead(name) if wrapped else getattr(optimizers, name)()
    plan = tl.Plan(groups={"body": {"optimizer": optimizer}} if in_group else {})
    trainer = stepped(trainer_with("adam" if in_group else optimizer, plan=plan), 7)
    tl.save(trainer, tmp_path / "run.tape")
    resumed = tl.load_trainer(tmp_path / "run.tape", backend="numpy")
    assert not differences(take_snapshot(stepped(trainer, 6)), take_snapshot(stepped(resumed, 6)))


KEEP_A_COPY = [
    optimizers.ScheduleFreeAdamW(),
    optimizers.Lookahead(),
    optimizers.Lookahead(optimizers.ScheduleFreeAdamW()),
    optimizers.Prodigy(),
]


@pytest.mark.parametrize("optimizer", KEEP_A_COPY, ids=repr)
def test_weights_that_are_set_in_mid_run_stay(optimizer, tmp_path):
    trainer = stepped(trainer_with(optimizer), 7)
    trainer.model.parameters.flat[...] += 3
    loaded = flat(trainer.model.parameters)
    tl.save(trainer, tmp_path / "run.tape")
    np.testing.assert_array_equal(flat(trainer.best_model().parameters), loaded)
    np.testing.assert_array_equal(flat(tl.load(tmp_path / "run.tape").parameters), loaded)
    twins = tl.load_trainer(tmp_path / "run.tape", backend="numpy"), copy.deepcopy(trainer)
    np.testing.assert_allclose(flat(stepped(trainer, 6).latest_weights()), loaded, atol=0.2)
    for twin in twins:
        assert not differences(take_snapshot(stepped(twin, 6)), take_snapshot(trainer))


@pytest.mark.parametrize("optimizer", KEEP_A_COPY, ids=repr)
def test_weights_that_are_put_back_leave_no_trace(optimizer):
    trainer = stepped(trainer_with(optimizer), 7)
    before = trainer.model.clone()
    trainer.model.parameters["head.bias"] = 9
    trainer.evaluate(DATA), take_snapshot(trainer)
    tl.load_weights(trainer.model, before)
    unbroken = stepped(trainer_with(optimizer), 12)
    assert not differences(take_snapshot(stepped(trainer, 5)), take_snapshot(unbroken))
