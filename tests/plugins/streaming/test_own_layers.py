"""Layers that declare nothing stream by what their code computes, at every length."""

from collections.abc import Callable

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support.streaming import assert_refused, model_of, streamed, wave, windowed_error
from tapeloom import layers


@attrs.frozen
class Code(tl.Layer):
    function: Callable

    def forward(self, call):
        call.output[...] = self.function(call.xp, call.input)


def echo(delay):
    def function(xp, x):
        y = x.copy()
        y[:, delay:] += 0.5 * x[:, :-delay]
        return y

    return function


STEPWISE = {
    "centred": lambda xp, x: x - x.mean(-1, keepdims=True),
    "merged": lambda xp, x: xp.tanh(x.reshape(-1, 2) @ np.ones((2, 2))).reshape(x.shape),
    "picked": lambda xp, x: x - xp.take_along_axis(x, x.argmax(-1)[..., None], -1),
}
CAUSAL = {
    "echo": echo(5),
    "difference": lambda xp, x: xp.diff(x, axis=1, prepend=0),
    "emphasis": lambda xp, x: xp.concatenate([x[:, :1], x[:, 1:] - 0.9 * x[:, :-1]], 1),
    "padded": lambda xp, x: x * xp.pad(x, ((0, 0), (3, 0), (0, 0)))[:, :-3],
    "baseline": lambda xp, x: x - x[:, :1] * x[:, 0, :1, None],
    "drift": lambda xp, x: x * (1 + 1e-2 * np.arange(x.shape[1]))[:, None],
    "running mean": lambda xp, x: x.cumsum(1) / xp.arange(1, x.shape[1] + 1)[:, None],
}


@pytest.mark.parametrize("name", STEPWISE | CAUSAL)
def test_causal_code_streams(name):
    model, x = model_of(lambda x: layers.GRU(3)(Code((STEPWISE | CAUSAL)[name])(x))), wave()
    stream = model.stream()
    np.testing.assert_allclose(streamed(stream, x, [1, 2, 4, 11]), model.predict(x), atol=2e-5)
    assert windowed_error(model, x[:1], 4) < 1e-5
    assert (list(stream.state) == ["gru.hidden"]) == (name in STEPWISE)


def test_a_reach_of_any_length_is_found():
    model, x = model_of(Code(echo(4800))), wave(6000, 1)
    got = streamed(model.stream(), x, range(0, 6000, 1000))
    np.testing.assert_allclose(got, model.predict(x), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda xp, x: xp.pad(x[:, 9000:], ((0, 0), (0, 9000), (0, 0))), ""),
        (lambda xp, x: x - x.mean(1, keepdims=True), "mixes steps"),
        (lambda xp, x: x / x.shape[1], "sequence's length"),
        (lambda xp, x: x[:, ::-1], "looks ahead"),
        (lambda xp, x: x.reshape(x.shape[0], 4, -1).swapaxes(1, 2), "one step to another"),
        (lambda xp, x: x * (2 if x.shape[1] > 100_000 else 1), "depends on whether.*mixed_axes"),
        (lambda xp, x: xp.stack([x[:, t] for t in range(x.shape[1])], 1), "traced.*mixed_axes"),
    ],
)
def test_other_code_is_refused(function, reason):
    assert_refused(
        model_of(lambda x: Code(function)(x, name="culprit")), f"culprit.*{reason}", None
    )


def test_a_parent_s_declaration_does_not_speak_for_new_code():
    @attrs.frozen
    class Smoothed(layers.Dense):
        def forward(self, call):
            super().forward(call)
            call.output[...] -= call.output.mean(axis=1, keepdims=True)

    assert_refused(model_of(lambda x: Smoothed(4)(x, name="culprit")), "culprit.*mixes", None)


def test_a_layer_that_reaches_back_trains_its_own_weights():
    @attrs.frozen
    class Filter(tl.Layer):
        def parameters(self, x):
            return {"weight": tl.Parameter((4, 4), "normal")}

        def forward(self, call):
            earlier = call.xp.pad(call.input, ((0, 0), (1, 0), (0, 0)))[:, :-1]
            call.output[...] = call.input + earlier @ call.parameters["weight"]

    trainer, x, y = tl.Trainer(model_of(Filter()), "mse"), wave(), wave(seed=1)
    whole, windowed = (trainer.gradients(tl.Batch(x, y, reset=reset))[1] for reset in (None, True))
    for name, gradient in whole.items():
        np.testing.assert_allclose(windowed[name], gradient, atol=1e-5)


@attrs.frozen
class RunningSum(tl.Layer):
    peeks: bool = False

    def state(self, x):
        return {"total": (x.shape[0], x.shape[2])}

    def forward(self, call):
        start = call.state["total"][:, None] if call.state else 0
        sums = start + call.input.cumsum(1)
        call.output[...] = sums / sums.max(1, keepdims=True) if self.peeks else sums
        for total in call.next_state.values():
            total[...] = sums[:, -1]


def test_a_layer_with_state_streams_unless_it_sums_up_the_chunk():
    model = model_of(RunningSum())
    got = streamed(model.stream(), wave(), [1, 9])
    np.testing.assert_allclose(got, model.predict(wave()), atol=2e-5)
    assert_refused(model_of(RunningSum(peeks=True)), "looks ahead", None)
