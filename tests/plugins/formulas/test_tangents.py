"""Forward mode against differences, and many rows at once against one at a time."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from tapeloom_plugins.formulas import scans
from tapeloom_plugins.formulas.batching import over_rows
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import leaf
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.recording import explaining
from tapeloom_plugins.formulas.routines import ArrayRoutine, in_turn
from tapeloom_plugins.formulas.tangents import tangents
from tapeloom_plugins.formulas.tracer import Tracer


def scanned(step, start, sequence, reverse=False):
    def traced(states, entries):
        state = step(Tracer(states[0]), Tracer(entries[0]))
        return [state.expression], [(state * state).expression]

    found = scans.scan(
        traced, [start.expression], [sequence.expression], len(sequence), reverse=reverse
    )
    return Tracer(found.finals[0]) + Tracer(found.outputs[0]).sum(0)


def nested(x):
    return scanned(lambda s, row: xp.sin(scanned(lambda a, b: a * b + s, s, row)), x[0, 0], x)


CASES = {
    "elements": lambda x: xp.where(x > 0, xp.sqrt(abs(x)), xp.tanh(x) / (2 + x * x)) ** 3,
    "reductions": lambda x: x.max(0) * x.prod(0) + x.cumsum(1).sum(0) * x.min(),
    "long products": lambda x: xp.tile(1 + x / 9, 9).cumprod(1),
    "products": lambda x: xp.tanh(x @ x.T) @ (x[None] * x[:2, None]),
    "moves": lambda x: xp.concatenate([x[::-1, 1:].T, np.ones((1, 3))]).ravel() ** 2,
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, axis=1) ** 2,
    "indices": lambda x: x[:, x.argmax(1)] * x[x.argmin(0) % 3, [0, 0, 3, 1]][:3],
    "scan": lambda x: scanned(lambda s, row: xp.tanh(s * x[1] + row), x[0], x),
    "reverse scan": lambda x: scanned(lambda s, row: s * row + 1, xp.ones(4), x, reverse=True),
    "nested scans": nested,
}
X, DIRECTION = leaf("x", (3, 4)), leaf("direction", (3, 4))


def run(expression, **arrays):
    routine = ArrayRoutine(Formula({"y": expression}), "float64")
    scratch = {name: np.empty(each.shape, "uint8") for name, each in routine.scratch().items()}
    prepared = routine.bind(np, scratch, arrays)
    with np.errstate(all="ignore"):
        in_turn(prepared.forward)()
    return prepared.results["y"].copy()


@pytest.fixture(params=CASES)
def value_and_gradient(request):
    with explaining(run, "float64"):
        y = CASES[request.param](Tracer(X))
        return y.expression, gradients([(y.expression, xp.cos(y).expression)], [X])[0]


def test_tangents_are_those_of_differences(value_and_gradient):
    x, way = (normal(3, 4, seed=seed, dtype="float64") for seed in (0, 1))
    for y in value_and_gradient:
        (same,), (tangent,) = tangents([y], {X: DIRECTION})
        expected = (run(y, x=x + 1e-6 * way) - run(y, x=x - 1e-6 * way)) / 2e-6
        np.testing.assert_allclose(run(tangent, x=x, direction=way), expected, 1e-6, 1e-7)
        np.testing.assert_array_equal(run(same, x=x, direction=way), run(y, x=x))


def test_many_rows_give_what_each_does(value_and_gradient):
    rows = normal(5, 3, 4, dtype="float64")
    for y in value_and_gradient:
        (many,) = over_rows([y], {X: leaf("x", rows.shape)}, len(rows))
        np.testing.assert_allclose(run(many, x=rows), [run(y, x=x) for x in rows], 1e-12, 1e-13)


def test_a_running_product_has_its_slope_at_a_zero():
    x = np.ones(40)
    x[[1, 2, 30]] = 3, 0, 0
    y = Tracer(leaf("x", (40,))).cumprod().expression
    (tangent,) = tangents([y], {leaf("x", (40,)): leaf("way", (40,))})[1]
    np.testing.assert_array_equal(run(tangent, x=x, way=np.ones(40)), [1, 4, *[3] * 28, *[0] * 10])


def test_gelu_bends_at_zero():
    with explaining(run, "float64"):
        y = tl.activations.GELU().forward(xp, Tracer(X)).expression
        (slope,) = gradients([(y, xp.ones(X.shape).expression)], [X])
    _, (bend,) = tangents([slope], {X: DIRECTION})
    found = run(bend, x=np.zeros(X.shape), direction=np.ones(X.shape))
    np.testing.assert_allclose(found, np.sqrt(2 / np.pi))
