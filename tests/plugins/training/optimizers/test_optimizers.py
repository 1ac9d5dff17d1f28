import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import assert_close

GRADIENTS = normal(70, 6, dtype="float64") * np.logspace(-8, 1, 6)
START = normal(6, seed=1, dtype="float64")


def follow(optimizer, backend, gradients=GRADIENTS):
    """Return the weights after these gradients: the loss is w·x, so each input is its gradient."""
    model = chain(("batch", 6), tl.layers.Dense(1, bias=False), dtype="float64", backend=backend)
    model.parameters["l0.weight"] = START[None]
    trainer = tl.Trainer(model, "value", optimizer)
    for gradient in gradients:
        trainer.step(gradient[None])
    return model.parameters["l0.weight"][0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.0, 0.0)}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    ],
)
def test_rules_and_defaults_are_pytorchs(name, settings, backend, torch):
    weight = torch.tensor(START, requires_grad=True)
    peer = getattr(torch.optim, name)([weight], **settings)
    for gradient in GRADIENTS:
        weight.grad = torch.tensor(gradient)
        peer.step()
    found = follow(getattr(tl.optimizers, name)(**settings), backend)
    assert_close(found, weight.detach().numpy())


def test_recurs_weighted_momentum(backend):
    weight, momentum = START.copy(), 0
    for change in -0.1 * GRADIENTS:
        weight += change + 0.5 * momentum
        momentum = 0.95 * (momentum + change)
    optimizer = tl.optimizers.SGD(0.1, momentum=0.95, momentum_weight=0.5)
    assert_close(follow(optimizer, backend), weight)


def test_the_keras_form_of_adam(backend):
    weight, mean, square = START.copy(), 0, 0
    for count, gradient in enumerate(GRADIENTS, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weight -= 0.01 * (1 - 0.999**count) ** 0.5 / (1 - 0.9**count) * mean / (square**0.5 + 1e-7)
    assert_close(follow(tl.optimizers.Adam(0.01, eps=1e-7, form="keras"), backend), weight)
    assert not np.allclose(follow(tl.optimizers.Adam(0.01, eps=1e-7), backend), weight)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tl.optimizers.SGD(lr=-1), "lr must be"),
        (lambda: tl.optimizers.SGD(lr=float("nan")), "lr must be"),
        (lambda: tl.optimizers.SGD(momentum=1), "momentum must be"),
        (lambda: tl.optimizers.SGD(nesterov=True, momentum_weight=0.5), "not both"),
        (lambda: tl.optimizers.Adam(betas=(0.9,)), "betas must be"),
        (lambda: tl.optimizers.Adam(form="jax"), "'pytorch' or 'keras'"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(tl.UsageError, match=message):
        build()
