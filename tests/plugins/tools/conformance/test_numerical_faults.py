"""Mixed rows, overflow, global randomness and untraceable code, beside right code like them."""

import random

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import forward_only
from support.conformance import run_checks
from tapeloom import testing


class CentredOnBatch(tl.Cell):
    def step(self, step):
        step.next[0] = step.gates[0] - step.gates[0].mean(0, keepdims=True)


class CentredOnBatchByHand(CentredOnBatch):
    def step_backward(self, step):
        error = step.next_gradient[0]
        step.gates_gradient[0] = error - error.mean(0, keepdims=True)


class PeakOfBatch(tl.Cell):
    def step(self, step):
        step.next[0] = step.xp.tanh(step.gates[0] - step.previous[0].max())


class NaiveValue(tl.Activation):
    def forward(self, xp, x):
        return xp.exp(x) / (1 + xp.exp(x))

    def slope(self, xp, x, y):
        return y * (1 - y)


class NaiveSlope(tl.Activation):
    def forward(self, xp, x):
        return 1 / (1 + xp.exp(-x))

    def slope(self, xp, x, y):
        return xp.exp(-x) * y * y


class NaiveCell(tl.Cell):
    def step(self, step):
        grown = step.xp.exp(step.gates[0])
        step.next[0] = (grown - 1) / (grown + 1)

    def step_backward(self, step):
        step.gates_gradient[0] = step.next_gradient[0] * (1 - step.next[0] ** 2) / 2


class NaiveLoss(tl.Loss):
    def measure(self, call, target, losses, weights):
        losses[...] = call.xp.log(call.xp.cosh(call.input - target))


class Exponential(tl.Layer):
    def forward(self, call):
        call.output[...] = call.xp.exp(call.input)


class Logarithm(tl.Layer):
    def forward(self, call):
        call.output[...] = call.xp.log(call.input)


class ExponentialActivation(tl.Activation):
    def forward(self, xp, x):
        return xp.exp(x)

    def slope(self, xp, x, y):
        return y


class Branching(tl.Layer):
    def forward(self, call):
        call.output[...] = call.input if call.input.sum() > 0 else -call.input


class BranchingCell(tl.Cell):
    def step(self, step):
        step.next[0] = step.xp.tanh(step.gates[0]) * max(step.previous[0].mean(), 1)


class BranchingActivation(tl.Activation):
    def forward(self, xp, x):
        return x if (x > 0).all() else 0.5 * x


class WithParameters(tl.Activation):
    def parameters(self, x):
        return {"frequency": tl.Parameter((), 1.0)}

    def forward(self, xp, x):
        return xp.sin(x)


@pytest.mark.filterwarnings("ignore:WithParameters declares parameters")
@pytest.mark.parametrize(
    ("kind", "cls", "check", "words"),
    [
        ("layers", CentredOnBatch, "independent rows", "It mixes the rows"),
        ("layers", CentredOnBatchByHand, "independent rows", "It mixes the rows"),
        ("layers", PeakOfBatch, "independent rows", "It mixes the rows"),
        ("activations", NaiveValue, "large inputs", "output_0 is nan in float32"),
        ("activations", NaiveSlope, "large inputs", "gradient of input_0 is nan in float32"),
        ("layers", NaiveCell, "large inputs", "is nan in float32"),
        ("losses", NaiveLoss, "large inputs", "is inf in float32"),
        ("layers", Branching, "gradients", r"cannot be traced.*faults.py, line \d+.*xp.where"),
        ("layers", BranchingCell, "gradients", "cannot be traced.*xp.maximum"),
        ("activations", BranchingActivation, "gradients", "cannot be traced.*xp.where"),
        ("activations", WithParameters, "settings", "an activation has none"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_mistake_is_found(register, kind, cls, check, words):
    register(**{kind: {"Wrong": cls}})
    with pytest.raises(testing.ConformanceError, match=words):
        run_checks(check)


@pytest.mark.parametrize(
    ("kind", "cls"),
    [
        ("layers", Exponential),
        ("layers", Logarithm),
        ("layers", forward_only.Minimal),
        ("layers", forward_only.Gated),
        ("activations", ExponentialActivation),
        ("activations", forward_only.Softplus),
        ("losses", forward_only.LogCosh),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_right_code_has_no_fault_at_large_inputs(register, kind, cls):
    register(**{kind: {"Right": cls}})
    run_checks("large inputs")


@pytest.mark.parametrize(
    "draw", [np.random.random, random.random, lambda: np.random.default_rng().random()]
)
def test_global_randomness_is_named_and_the_arena_is_not_blamed(register, draw):
    @attrs.frozen
    class Noisy(tl.Layer):
        def forward(self, call):
            call.output[...] = call.input + draw()

        def backward(self, call):
            if call.input_gradient is not None:
                call.input_gradient[...] = call.output_gradient

    register(layers={"Noisy": Noisy})
    with pytest.raises(testing.ConformanceError) as caught:
        testing.check("local")
    failures = str(caught.value).split("\n- ")[1:]
    assert all("global randomness" in failure for failure in failures)
    assert "old contents" not in str(caught.value)
