import numpy as np
import pytest

import tapeloom as tl
from tapeloom import testing


@pytest.mark.parametrize("check", testing.checks("tapeloom-more-optimizers"), ids=str)
def test_conformance(check):
    check()


def descend(optimizer, inputs, targets, steps):
    """Return the first and last weights of a linear regression."""
    x = tl.Input("x", ("batch", inputs.shape[1]), "float64")
    model = tl.Model(x, tl.layers.Dense(targets.shape[1], bias=False)(x, name="line"))
    first, trainer = model.parameters["line.weight"].copy(), tl.Trainer(model, "mse", optimizer)
    for _ in range(steps):
        trainer.step(inputs, targets)
    return first, model.parameters["line.weight"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("Adadelta", {}),
        ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 1e-3, "weight_decay": 0.1}),
        ("Rprop", {}),
        ("Rprop", {"lr": 0.1, "etas": (0.4, 1.5), "step_sizes": (0.01, 0.2)}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.8, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
    ],
)
def test_tracks_pytorch(name, settings):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    inputs, targets = random.normal(size=(16, 5)), random.normal(size=(16, 3))
    first, last = descend(getattr(tl.optimizers, name)(**settings), inputs, targets, 50)
    weight = torch.tensor(first, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weight], **settings)
    for _ in range(50):
        optimizer.zero_grad()
        (torch.tensor(inputs) @ weight.T - torch.tensor(targets)).square().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(last, weight.detach().numpy(), rtol=1e-8, atol=1e-10)


def test_lion_follows_a_worked_example():
    lion = tl.optimizers.Lion(lr=0.1, betas=(0.5, 0.75), weight_decay=0.5)
    weight = np.array([1.0, 1.0])
    update = tl.Update(np, "weight", weight, np.array([4.0, 4.0]), lion.start(np, weight), 0.1, 1)
    lion.update(update)
    np.testing.assert_allclose(weight, [0.85, 0.85])
    update.gradient[...] = -0.5, -2.0  # The mean is 1, which outweighs only the first.
    lion.update(update)
    np.testing.assert_allclose(weight, [0.7075, 0.9075])
    np.testing.assert_allclose(update.state["mean"], [0.625, 0.25])
