"""SGD's soft start, against recur's rules as recur states them."""

import numpy as np
import pytest

import tapeloom as tl


@pytest.mark.parametrize("settings", [{}, {"momentum_weight": 0.5}, {"nesterov": True}], ids=str)
def test_the_momentum_rises_as_in_recur(settings, backend):
    x = tl.Input("x", ("batch", 1))
    model = tl.Model(x, tl.layers.Dense(1, bias=False)(x), backend=backend)
    model.parameters["dense.weight"] = weight = 1.0
    trainer = tl.Trainer(model, "mse", tl.optimizers.SGD(0.01, 0.8, soft_start=3, **settings))
    kept = 0.0
    for generation in range(15):
        momentum, change = min(0.8, 1 - 3 / (1 + generation + 2 * 3)), -0.01 * 2 * weight
        before, kept = kept, momentum * (kept + change)
        carried = kept if "nesterov" in settings else settings.get("momentum_weight", 1) * before
        weight += change + carried
        trainer.step(np.ones((1, 1)), np.zeros((1, 1)))
        assert model.parameters["dense.weight"].item() == pytest.approx(weight, abs=1e-6)
