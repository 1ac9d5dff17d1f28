"""Work that leaves a scan's loop, shares a nest or goes to the product routine stays the same."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal

pytest.importorskip("numba")
from tapeloom_plugins.backends.numba.nests.hoisting import hoist
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import in_order, leaf
from tapeloom_plugins.formulas.operations import elementwise


def weight(name, *shape):
    return tl.Parameter(shape, normal(*shape, seed=len(name)) / shape[0] ** 0.5, name=name)


def volatility(x, **options):
    w = weight("w", 3)

    def step(level, now):
        shock = np.where(np.isnan(now[:, 0]), 0, np.exp(w[0] * now[:, 0]) / (1 + now[:, 1] ** 2))
        level = np.where(now[:, 2] > 0, 0.5, 0.7) * np.tanh(level) + w[1] * shock
        return level, np.log1p(level * level) * np.sin(w[2] * now[:, 3])

    return tl.scan(step, 0.1, x, **options)[1]


def gated(x, **options):
    inward, own, bias = weight("in", 20, 140), weight("own", 140, 70), weight("bias", 140)
    outward = weight("outward", 70, 33)

    def step(h, now):
        sums = np.where(np.isnan(now), 0, now) @ inward + h @ own.T + bias
        keep = 1 / (1 + np.exp(-sums[:, :70]))
        h = keep * h + (1 - keep) * np.tanh(sums[:, 70:])
        return h, np.concatenate([h @ outward, keep * h, h], 1)

    return tl.scan(step, np.zeros(70), x, **options)[1]


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("reverse", "threads"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("recurrence", [volatility, gated])
def test_gradients_are_numpys(recurrence, reverse, threads, dtype):
    x, lengths = tl.Input("x", ("batch", "time", 20)), tl.Input("lengths", ("batch",), "int64")
    y = recurrence(x, lengths=lengths, reverse=reverse)
    trainers = [
        tl.Trainer(tl.Model([x, lengths], y, dtype=dtype, backend=backend, threads=threads), "mse")
        for backend in ("numpy", "numba")
    ]
    for rows, time in (1, 37), (1, 1), (2, 16), (9, 41):
        inputs = {"x": normal(rows, time, 20), "lengths": np.maximum(time - np.arange(rows), 1)}
        inputs["x"][0, time // 2, 0] = np.nan
        inputs["x"][np.arange(time) >= inputs["lengths"][:, None]] = np.nan
        targets = normal(rows, time, *y.shape[2:])
        (loss, expected), (found_loss, found) = (t.gradients(inputs, targets) for t in trainers)
        tolerance = 1e-5 if dtype == "float32" else 1e-13
        assert found_loss == pytest.approx(loss, tolerance)
        for name, gradient in expected.items():
            error = tolerance * abs(gradient).max()
            np.testing.assert_allclose(found[name], gradient, 0, error, equal_nan=False)


def left_in_the_loop(step, start, sequence):
    (outputs,) = scans.scan(step, [start], [sequence], sequence.shape[0]).outputs
    ((node, results),) = scans.results_in(hoist({"y": outputs}, np.dtype("f")).values()).items()
    return sorted(x.operation for x in in_order(scans.body_of(node, results)) if x.operands)


def test_only_what_the_state_needs_stays_in_the_loop():
    def step(states, entries):
        total = elementwise("add", *states, elementwise("exp", *entries))
        return [total], [elementwise("log", total)]

    assert left_in_the_loop(step, leaf("start", (1,)), leaf("x", (9, 1))) == ["add"]


def test_a_fixed_matrix_is_packed_once_and_the_inputs_product_leaves_the_loop():
    def step(states, entries):
        pairs = zip((*states, *entries), (leaf("u", (64, 64)), leaf("w", (8, 64))), strict=True)
        total = operations.total(operations.matmul(*pair) for pair in pairs)
        return [total], [total]

    found = left_in_the_loop(step, leaf("start", (8, 64)), leaf("x", (9, 8, 8)))
    assert found == ["add", "product"]
