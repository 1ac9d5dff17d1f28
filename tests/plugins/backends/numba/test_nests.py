"""Nests of loops give what NumPy's calls give, with the rows in the lanes or an axis there."""

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.array_functions import CASES, function_of
from tapeloom.extend import conditions, sizes
from tapeloom_plugins.backends.numpy import notice
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import INTEGER, leaf
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.recording import explaining
from tapeloom_plugins.formulas.routines import ArrayRoutine, in_turn
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.formulas.tracer import Tracer, expression_of

pytest.importorskip("numba")
from tapeloom_plugins.backends.numba.nests.rows import RowFunction

FREE = sizes.Size.axis("free")


def assert_agrees(function, shape, lanes, dtype="float64", free=1, threads=1, rows=11):
    """Compare y = function(x, w) and the gradients of Σ y², where all the rows share w."""
    x, w = leaf("x", shape), leaf("w", shape[-1:])
    with explaining(function, dtype), conditions.comparing_formulas():
        y = expression_of(function(xp, Tracer(x), Tracer(w)))
        outputs = dict(zip(("y", "dx", "dw"), (y, *gradients([(y, y)], [x, w])), strict=True))
    real = specialise(outputs | {"x": x, "w": w}, {FREE: free})
    arrays = {name: normal(rows, *each.shape, dtype=dtype) for name, each in real.items()}
    arrays |= {name: normal(*real[name].shape, seed=1, dtype=dtype) for name in ("w", "dw")}
    routine, expected = ArrayRoutine(Formula({k: real[k] for k in outputs}), dtype), []
    for row in arrays["x"]:
        scratch = {name: np.empty(each.shape, "uint8") for name, each in routine.scratch().items()}
        prepared = routine.bind(np, scratch, {"x": row, "w": arrays["w"]})
        with np.errstate(all="ignore"):
            in_turn(prepared.forward)()
        expected.append(prepared.results)
    RowFunction(outputs, ["x"], dtype, lanes, summed=["dw"]).bind(
        arrays, rows, threads, {FREE: free}
    )()
    for name in outputs:
        wanted = np.array([results[name] for results in expected])
        wanted = wanted.sum(0) if name == "dw" else wanted
        error = (1e-12 if dtype == "float64" else 3e-5) * np.abs(np.nan_to_num(wanted)).max()
        np.testing.assert_allclose(arrays[name], wanted, 0, error, err_msg=name)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("case", CASES)
def test_every_function(case, lanes):
    assert_agrees(function_of(case), (2, 3, 4), lanes)


@pytest.mark.parametrize(("lanes", "dtype"), [(1, "float32"), (1, "float64"), (32, "float32")])
@pytest.mark.parametrize(
    "case",
    [
        "xp.tanh(x.mT @ x) @ w",
        "x @ xp.outer(w, xp.sin(w))[:, :21]",
        "xp.exp(x - x.max(0)).sum(0) * w + x.mean()",
        "xp.concatenate([x[::-1] * w, xp.cumsum(x, 0)[::3]])",
        "xp.stack([x, x * w], -1)[x.argmax(0)[:2]]",
        "xp.lib.stride_tricks.sliding_window_view(x * w, 5, 1)[:, ::2].sum(-1)",
    ],
)
def test_long_axes_with_a_rest_and_free_ones(case, lanes, dtype):
    assert_agrees(function_of(case), (FREE, 37), lanes, dtype, free=43, rows=3)
    assert_agrees(function_of(case), (19, 70), lanes, dtype, rows=2)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("lanes", [1, 4])
def test_threads_share_the_rows(lanes):
    assert_agrees(function_of("xp.tanh(x * w).sum(0)"), (2, 3), lanes, threads=3, rows=23)


def run(function, *arrays):
    leaves = [
        leaf(str(at), a.shape, *[INTEGER] * (a.dtype.kind == "i")) for at, a in enumerate(arrays)
    ]
    y = expression_of(function(*map(Tracer, leaves)))
    result = np.empty(y.shape, arrays[0].dtype)
    RowFunction({"y": y}, (), "float64", 1).bind(
        {"y": result, **dict(zip("01", arrays, strict=False))}, 1
    )()
    return result


@pytest.mark.parametrize("function", [np.exp, np.expm1, np.tanh, np.log, np.log1p, np.cos])
def test_float64_is_right_to_the_last_places(function):
    sizes = np.concatenate([np.geomspace(1e-300, 700, 3000), np.linspace(0, 3, 1000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan, 1e300, -1e300]])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(function, x), function(x), 1e-15)


@pytest.mark.parametrize("function", [np.floor_divide, np.remainder, np.maximum, np.multiply])
def test_integers_are_numpys(function):
    values = np.array([0, 1, -1, 7, -7, 3, 2**53 + 1, -(2**63)])
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(function, a, b), function(a, b))


def test_a_new_batch_size_or_length_compiles_nothing(monkeypatch):
    trainer = tl.Trainer(chain(("batch", "time", 2), tl.layers.GRU(2), tl.layers.Dense(1)), "mse")
    trainer.step(normal(5, 9, 2), normal(5, 9, 1))
    monkeypatch.delattr(RowFunction, "_write")
    for batch, time in (7, 9), (4, 30), (6, 2):
        assert np.isfinite(trainer.step(normal(batch, time, 2), normal(batch, time, 1)))


def test_an_axis_that_broadcasts_only_at_this_length():
    x = tl.Input("x", ("batch", "time"))
    _, y = tl.scan(lambda total, now: (total + now, total), 0.0, x)
    data = np.array([[1.0, 2.0], [3.0, 5.0]])
    found = tl.Model(x, y * x[:, 1:], backend="numba").predict(data)
    np.testing.assert_array_equal(found, [[0, 2], [0, 15]])


def test_a_recurrence_that_runs_on_numpy_says_so_once(monkeypatch, recwarn):
    class ByHand(tl.Cell):
        def step(self, step):
            step.next[0] = step.gates[0]

        def step_backward(self, step):
            step.gates_gradient[0] = step.next_gradient[0]

    ByHand.__module__ = "tapeloom_by_hand"  # As plugins' modules are usually named.
    monkeypatch.setattr(notice, "_told", set())
    for backend in "numpy", "numba", "numba":
        chain(("batch", "time", 2), ByHand(2), backend=backend).predict(normal(1, 2, 2))
    (warning,) = recwarn
    assert warning.filename == __file__
    assert f"{__file__}:{ByHand.step.__code__.co_firstlineno}" in str(warning.message)
    assert "Leave that out" in str(warning.message)


@pytest.mark.parametrize("loss", ["cross_entropy", tl.losses.Huber(reduction="sum", scale=0.3)])
def test_a_narrow_network_and_its_loss_are_one_pass(loss):
    x = normal(300, 3)
    y = x.argmax(1) if loss == "cross_entropy" else normal(300, 3, seed=1)
    layers = tl.layers.Dense(8, "relu"), tl.layers.Dense(3)
    models = [chain(("batch", 3), *layers, backend=backend) for backend in ("numpy", "numba")]
    (figure, expected), found = (tl.Trainer(model, loss).gradients(x, y) for model in models)
    assert found[0] == pytest.approx(figure, 1e-5)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[1][name], gradient, 0, 1e-5 * abs(gradient).max())
    with pytest.raises(tl.UsageError, match="class ids from 0 to 2, but got 3"):
        tl.Trainer(models[1], "cross_entropy").step(x, np.arange(300) % 4)


def test_a_tape_can_seed_a_loss_and_the_prediction_beside_it(agree):
    x, target = tl.Input("x", ("batch", "time", 2)), tl.Input("target", ("batch", "time", 2))
    y = tl.layers.GRU(2)(x)
    loss, inputs = tl.losses.MSE()(y, target), {"x": normal(5, 4, 2), "target": normal(5, 4, 2)}
    for outputs in {"y": y, "loss": loss}, loss:
        agree(tl.Model([x, target], outputs, backend="numba"), inputs)


def assert_gradients_are_numpys(x, y, inputs):
    models = (tl.Model(x, y, backend=backend) for backend in ("numpy", "numba"))
    expected, found = (tl.Trainer(model, "value").gradients(inputs)[1] for model in models)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, 0, 1e-4 * abs(gradient).max())


@pytest.mark.parametrize("in_scan", [True, False])
def test_an_extreme_finds_its_element_however_that_is_rounded(in_scan):
    x = tl.Input("x", ("batch", "time", 5))
    w, v = (tl.Parameter((5,), normal(5, seed=at) / 2, name=k) for at, k in enumerate("wv"))

    def least(a, c):  # The backward pass has other uses for a·w, and so fuses the other product.
        return np.min(a * w + w * c, -1, keepdims=True) + c * (a * w)

    if in_scan:
        _, y = tl.scan(lambda h, now: (np.tanh(least(h, now) + now),) * 2, v, x)
    else:
        y = tl.layers.Dense(3)(least(x * v, x))
    assert_gradients_are_numpys(x, y, normal(20, 7, 5))


def test_a_scan_need_not_read_its_sequence():
    x, w = tl.Input("x", ("batch", "time")), tl.Parameter((3,), normal(3), name="w")
    start = tl.Input("start", ("batch", 3))
    final, _ = tl.scan(lambda h, _: (np.cos(h * w), None), start, x)
    assert_gradients_are_numpys([x, start], final, {"x": normal(4, 6), "start": normal(4, 3)})
