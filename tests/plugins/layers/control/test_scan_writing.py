"""Published recurrences that write by an index, beside eager NumPy and PyTorch's gradients."""

import types

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from tapeloom.extend import infer
from tapeloom_plugins.formulas.tracing import trace_layer

BATCH, TIME = 3, 7
STARTS = {}


def starting(**state):
    def register(step):
        STARTS[step] = state
        return step

    return register


@starting(ring=np.zeros(4), at=0, low=0.0)
def comb_filter(xp, w, state, x, choice):
    """Moorer, 1979: a delay line with a low-pass filter in its feedback."""
    ring, at = xp.copy(state["ring"]), state["at"]
    rows = xp.arange(len(ring))
    delayed = ring[rows, at]
    low = delayed * (1 - w[0]) + state["low"] * w[0]
    ring[rows, at] = x + w[1] * low
    return {"ring": ring, "at": (at + 1) % 4, "low": low}, delayed


@starting(values=np.zeros(3))
def q_learning(xp, w, state, reward, choice):
    """Rescorla and Wagner, 1972, with forgetting: each choice's negative log-likelihood."""
    q = xp.copy(state["values"])
    rows = xp.arange(len(q))
    odds = xp.exp(3 * w[1] * q)
    surprise = -xp.log((odds / odds.sum(1, keepdims=True))[rows, choice])
    q *= 1 - w[2] / 4
    q[rows, choice] += w[0] * (reward - q[rows, choice])
    return {"values": q}, surprise


@starting(ratings=np.zeros(5))
def elo(xp, w, state, margin, home):
    """Elo, 1978."""
    ratings, away = xp.copy(state["ratings"]), (2 * home + 1) % 5
    rows = xp.arange(len(home))
    expected = 1 / (1 + 10 ** (ratings[rows, away] - ratings[rows, home] - w[1]))
    change = w[0] * (xp.where(margin > 0, 1.0, 0.0) - expected)
    ratings[rows, home] += change
    ratings[rows, away] -= change
    return {"ratings": ratings}, expected


@starting(known=np.full(3, 0.3))
def knowledge_tracing(xp, w, state, answer, skill):
    """Corbett and Anderson, 1995."""
    known, (learn, slip, guess) = xp.copy(state["known"]), w / 2
    prior = xp.take_along_axis(known, skill[:, None], 1)
    right = prior * (1 - slip) + (1 - prior) * guess
    after = xp.where(answer[:, None] > 0, prior * (1 - slip) / right, prior * slip / (1 - right))
    xp.put_along_axis(known, skill[:, None], after + (1 - after) * learn, 1)
    return {"known": known}, right[:, 0]


@starting(stack=np.zeros((4, 2)))
def stack_rnn(xp, w, state, x, choice):
    """Joulin and Mikolov, 2015."""
    old = state["stack"]
    hidden = xp.tanh(x[:, None] * w[:2] + old[:, 0])
    push = (1 / (1 + xp.exp(-w[2] * hidden.sum(1))))[:, None, None]
    stack = xp.zeros_like(old)
    stack[:, 0] = push[:, 0] * hidden
    stack[:, 1:] = push * old[:, :-1]
    stack[:, :-1] += (1 - push) * old[:, 1:]
    return {"stack": stack}, stack[:, 0, 1]


@starting(taps=np.zeros(3), past=np.zeros(3))
def normalised_lms(xp, w, state, x, choice):
    """Nagumo and Noda, 1967, as a predictor."""
    taps, past = xp.copy(state["taps"]), state["past"]
    error = x - (taps * past).sum(1)
    taps[...] += w[0] * error[:, None] * past / (w[1] + (past**2).sum(1, keepdims=True))
    past = xp.roll(past, 1, 1)
    past[:, 0] = x
    return {"taps": taps, "past": past}, error


def looped(step, xp, w, x, choices):
    starts = {k: np.broadcast_to(v, (BATCH, *np.shape(v))) for k, v in STARTS[step].items()}
    state, outputs = {k: xp.asarray(v.copy()) for k, v in starts.items()}, []
    for time in range(TIME):
        state, output = step(xp, w, state, x[:, time], choices[:, time])
        outputs.append(output)
    return xp.stack(outputs, 1)


@pytest.mark.parametrize("step", STARTS)
def test_values_are_numpys_and_gradients_pytorchs(step, backend, torch):
    first, data = np.array([0.4, 0.7, 0.2]), normal(BATCH, TIME, dtype="float64")
    given = {"x": data, "choices": np.random.default_rng(1).integers(0, 3, data.shape)}
    w, x = tl.Parameter((3,), first, name="w"), tl.Input("x", ("batch", "time"))
    choices = tl.Input("choices", x.shape, "int64")
    _, y = tl.scan(lambda state, now: step(np, w, state, *now), STARTS[step], (x, choices))
    tape = tl.Model([x, choices], y, dtype="float64", backend=backend).tape()
    expected = looped(step, np, first, *given.values())
    np.testing.assert_allclose(tape.forward(given), expected, 1e-10, 1e-12)

    theirs = types.SimpleNamespace(**vars(torch))
    theirs.copy, theirs.take_along_axis = torch.clone, torch.take_along_dim
    theirs.put_along_axis = lambda x, at, values, axis: x.scatter_(axis, at, values)
    leaves = [torch.tensor(array, requires_grad=True) for array in (first, data)]
    seed = normal(BATCH, TIME, seed=2, dtype="float64")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        result = looped(step, theirs, *leaves, torch.tensor(given["choices"]))
    wanted = torch.autograd.grad(result, leaves, torch.tensor(seed), materialize_grads=True)
    found = tape.backward(seed)
    np.testing.assert_allclose(found.parameters["w"], wanted[0], 1e-9, 1e-12)
    np.testing.assert_allclose(found.inputs["x"], wanted[1], 1e-9, 1e-12)


@pytest.mark.parametrize("step", [comb_filter, knowledge_tracing])
def test_the_compiler_can_see_that_rows_stay_apart(step):
    independence = pytest.importorskip("tapeloom_plugins.backends.numba.nests.independence")
    w, x = tl.Parameter((3,), 0.5), tl.Input("x", ("batch", "time"))
    choices = tl.Input("choices", x.shape, "int64")
    _, y = tl.scan(lambda state, now: step(np, w, state, *now), STARTS[step], (x, choices))
    specs = {"x": x.spec(), "choices": choices.spec()}
    *_, site = infer(tl.Model([x, choices], y).graph, specs, "float32")[0]
    outputs = list(trace_layer(site).outputs.values())
    assert independence.keeps_rows_apart(outputs, specs["x"].shape[0])
