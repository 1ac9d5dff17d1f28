"""Forward-only layers, activations and losses, and code that cannot be traced."""

import inspect
import math

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.forward_only import Attending, Focal, Gated, LogCosh, Noisy, Softplus, Swish

LAYERS = [Gated(3), Swish(), Attending(), Noisy(), tl.layers.Dense(3, Softplus())]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_gradients_match_differences(layer):
    model = chain(("batch", "time", 4), layer, layer, dtype="float64")
    assert_gradients_match_differences(model, normal(2, 5, 4, dtype="float64"))


def test_noise_is_drawn_anew_in_each_pass(backend):
    tape, x = chain(("batch", 20), Noisy(), backend=backend).tape(), np.zeros((50, 20))
    first, second = tape.forward(x), tape.forward(x)
    assert abs(first.std() - 1) < 0.1 and abs(np.corrcoef(first.flat, second.flat)[0, 1]) < 0.1


def test_a_transposed_and_shared_parameter(backend):
    x = tl.Input("x", ("batch", 4))
    first = tl.layers.Dense(4)(x)
    y = Gated(2)(first, parameters={"weight": first.parameters["weight"].share(transposed=True)})
    model = tl.Model(x, y, dtype="float64")
    assert_gradients_match_differences(model, normal(3, 4, dtype="float64"))
    exact, found = (
        tl.Trainer(each, "mse").gradients(normal(3, 4), normal(3, 2))[1]
        for each in (model, model.clone(dtype="float32", backend=backend))
    )
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, exact[name], atol=1e-5)


@attrs.frozen
class Running(tl.Layer):
    """A cumulative sum with carried state, and a statistic."""

    def parameters(self, x):
        return {"mean": tl.Parameter(x.shape[2:], statistic=True)}

    def state(self, x):
        return {"total": (x.shape[0], x.shape[2])}

    def forward(self, call):
        start = call.state["total"][:, None] if call.state else 0
        call.output[...] = start + call.input.cumsum(axis=1)
        if call.state:
            call.next_state["total"][...] = call.output[:, -1]
        if call.updates:
            call.updates["mean"][...] = call.input.mean(axis=(0, 1))


def test_state_and_statistics(backend):
    x = normal(2, 6, 3)
    model = chain(("batch", "time", 3), tl.layers.Dense(3), Running(), backend=backend)
    stream, whole = model.stream(), model.predict(x)
    chunks = np.concatenate([stream.feed(x[:, :2]), stream.feed(x[:, 2:])], axis=1)
    np.testing.assert_allclose(chunks, whole, atol=1e-5)
    tl.Trainer(model, "mse").step(x, x)
    np.testing.assert_allclose(model.parameters["l1.mean"], whole[:, -1].mean(0) / 6, atol=1e-5)


@pytest.mark.parametrize("loss", [LogCosh(), Focal()], ids=repr)
def test_a_loss_against_pytorch_with_masked_nans(torch, loss, backend):
    random, logits = np.random.default_rng(0), 30 * normal(5, 4, 3)
    mask, weights = random.random((5, 4)) < 0.6, random.random(5)
    target = random.integers(3, size=(5, 4)) if isinstance(loss, Focal) else normal(5, 4, 3, seed=1)
    given = torch.tensor(logits, dtype=float, requires_grad=True)
    if isinstance(loss, Focal):
        logarithm = given.log_softmax(-1).gather(-1, torch.tensor(target)[..., None])[..., 0]
        items = -((1 - logarithm.exp()) ** 2) * logarithm
    else:
        items = (given - torch.tensor(target)).cosh().log().mean(-1)
    factors = torch.tensor(mask * weights[:, None])
    (expected := (items * factors).sum() / factors.sum()).backward()

    logits[~mask], target[~mask] = np.nan, -100
    x = tl.Input("x", (5, 1))
    model = tl.Model(
        x, tl.layers.Identity()(tl.Parameter(logits.shape, logits, name="p")), backend=backend
    )
    value, found = tl.Trainer(model, loss).gradients(
        np.ones((5, 1)), target, mask=mask, weights=weights
    )
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(found["p"], given.grad, atol=1e-6)


def test_an_index_out_of_range_is_refused(backend):
    trainer = tl.Trainer(chain(("batch", 2), tl.layers.Dense(3), backend=backend), Focal())
    with pytest.raises(tl.UsageError, match=r"Focal.* from -3 to 2, but got 3"):
        trainer.step(normal(2, 2), np.array([0, 3]))


def branches(xp, x):
    return x if x.sum() > 0 else -x


def unknown(xp, x):
    return xp.sort(x)


def to_number(xp, x):
    return x * math.exp(x[0, 0])


def to_array(xp, x):
    return np.asarray(x) * 2


def masks(xp, x):
    return x * x[x > 0].sum()


def swallows(xp, x):
    try:
        return x * float(x.sum())
    except TypeError:
        return x


def applying(function):
    @attrs.frozen
    class Applying(tl.Layer):
        def forward(self, call):
            call.output[...] = function(call.xp, call.input)

    return Applying()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (branches, "Use xp.where"),
        (unknown, "`sort` cannot be traced"),
        (to_number, "in place of math's"),
        (to_array, "Use xp.stack"),
        (masks, "Use xp.where"),
        (swallows, "Keep it an array"),
    ],
)
def test_untraceable_code_predicts_but_does_not_train(function, advice, backend):
    model, x = (
        chain(("batch", 3), tl.layers.Dense(3), applying(function), backend=backend),
        normal(2, 3),
    )
    sums = x @ model.parameters["l0.weight"].T + model.parameters["l0.bias"]
    np.testing.assert_allclose(model.predict(x), function(np, sums), rtol=1e-5)
    with pytest.raises(tl.UsageError, match=advice) as caught:
        tl.Trainer(model, "mse").step(x, x)
    line = inspect.getsourcelines(function)[1] + 1 + (function is swallows)
    assert f"{__file__}, line {line} " in str(caught.value) and "l1 (Applying)" in str(caught.value)


def test_untraceable_code_can_come_before_all_that_trains(backend):
    model = chain(("batch", 3), applying(branches), tl.layers.Dense(3), backend=backend)
    assert tl.Trainer(model, "mse").step(normal(2, 3), normal(2, 3)) > 0


def test_global_randomness_is_never_frozen(backend):
    layer = applying(lambda xp, x: x + np.random.random(x.shape))
    model, x = chain(("batch", 3), tl.layers.Dense(3), layer, backend=backend), normal(2, 3)
    assert not np.array_equal(model.predict(x), model.predict(x))
    with pytest.raises(tl.UsageError, match=r"call\.random"):
        tl.Trainer(model, "mse").step(x, x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, call: call.input * 2, "leaves some of its output 0 unassigned"),
        (lambda self, call: call.output.__iadd__(call.input), "before it has filled it"),
        (lambda self, call: call.input.fill(0), "read-only"),
    ],
)
def test_misused_buffers_are_named(forward, message):
    layer = type("Careless", (tl.Layer,), {"forward": forward})()
    with pytest.raises(tl.UsageError, match=message):
        chain(("batch", 3), layer).tape().forward(normal(2, 3))


def test_an_activation_must_work_element_by_element():
    class Centring(tl.Activation):
        def forward(self, xp, x):
            return x - x.mean()

    model = chain(("batch", 3), tl.layers.Dense(3, Centring()), backend="numpy")
    with pytest.raises(tl.UsageError, match="Make it a Layer"):
        tl.Trainer(model, "mse").step(normal(2, 3), normal(2, 3))


def test_an_edit_never_runs_stale_code(backend):
    settings, x = {"factor": 2.0}, normal(4, 32)
    layer = applying(lambda xp, x: xp.tanh(x) * settings["factor"])
    for settings["factor"] in (2.0, 3.0):
        found = chain(x.shape, layer, backend=backend).predict(x)
        np.testing.assert_allclose(found, np.tanh(x) * settings["factor"], atol=1e-5)


def test_a_derived_slope_can_be_called():
    x = np.linspace(-3, 3, 7)
    np.testing.assert_allclose(Softplus().slope(np, x, np.log1p(np.exp(x))), 1 / (1 + np.exp(-x)))
