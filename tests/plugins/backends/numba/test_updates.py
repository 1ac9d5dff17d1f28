"""Compiled optimizers against their own code on NumPy, given the same gradients."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

pytest.importorskip("numba")


@attrs.frozen
class Swapping(tl.Optimizer):
    """Each array is computed from the others' old values, and the code reads its own rate."""

    elementwise = True

    def start(self, xp, parameter):
        return {"last": xp.zeros_like(parameter), "seen": xp.zeros(parameter.shape, "int32")}

    def update(self, update):
        xp, old, last = update.xp, update.parameter.copy(), update.state["last"]
        update.state["seen"] += xp.sign(update.gradient) * xp.sign(last) < 0
        size = xp.where(update.state["seen"] > 2, 0.5, 1.2)
        if self.lr:
            update.parameter -= update.lr / self.lr * size * (update.gradient + 0.1 * last)
        last[...] = old


@attrs.frozen
class Factored(tl.Optimizer):
    """Norms, state of other shapes, the parameter's name and a branch on the count."""

    def start(self, xp, parameter):
        shapes = {"rows": (*parameter.shape[:-1], 1), "total": ()}
        return {slot: xp.zeros(shape, parameter.dtype) for slot, shape in shapes.items()}

    def update(self, update):
        xp, rows, total = update.xp, update.state["rows"], update.state["total"]
        rows += (update.gradient**2).mean(-1, keepdims=True)
        trust = 1 if "bias" in update.name else xp.sqrt((update.parameter**2).sum())
        if update.count % 3:
            update.parameter -= update.lr * trust * update.gradient / (xp.sqrt(rows) + total)
        total += update.gradient.max() ** 2


@attrs.frozen
class Untraceable(tl.Optimizer):
    def update(self, update):
        update.parameter -= update.lr * np.asarray(update.gradient) / float(update.count)


def trained(optimizer, backend, dtype):
    model = chain(("batch", 17), tl.layers.Dense(11), backend=backend, dtype=dtype, threads=2)
    trainer = tl.Trainer(model, "mse", optimizer, clip_norm=5)
    for step in range(66):
        trainer.apply_gradients(
            {k: normal(*a.shape, seed=step) for k, a in model.parameters.items()}
        )
        if step == 30:
            trainer.groups["default"].lr /= 2
    return trainer


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-13)])
@pytest.mark.parametrize(
    "optimizer",
    [
        tl.optimizers.AdamW(0.01, betas=(0.9, 0.9999)),
        tl.optimizers.SGD(0.1, 0.9, 0.01, nesterov=True, soft_start=5),
        Swapping(),
        Factored(0.01),
        Untraceable(0.1),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_an_optimizer_gives_what_its_own_code_does(eager_threads, optimizer, dtype, tolerance):
    fast, plain = (trained(optimizer, backend, dtype) for backend in ("numba", "numpy"))
    assert hasattr(fast.groups["default"].apply, "program") != isinstance(optimizer, Untraceable)
    weights = (trainer.model.parameters.flat for trainer in (fast, plain))
    np.testing.assert_allclose(*weights, atol=tolerance, rtol=tolerance)


def test_other_settings_need_no_other_code():
    from tapeloom_plugins.backends.numba import in_place

    group = trained(tl.optimizers.SGD(0.1, 0.9), "numba", "float32").groups["default"]
    before = in_place.code_for.cache_info().misses
    group.momentum, group.lr = 0.8, 0.3
    assert in_place.code_for.cache_info().misses == before
