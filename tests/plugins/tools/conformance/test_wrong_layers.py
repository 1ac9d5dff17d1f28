"""Each layer has one mistake, and the check for that mistake says what and where it is."""

import itertools

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support.conformance import run_checks
from tapeloom import testing


@attrs.frozen
class Right(tl.Layer):
    """y = x²·w."""

    def parameters(self, x):
        return {"weight": tl.Parameter(x.shape[-1:], 1.0)}

    def forward(self, call):
        call.output[...] = call.input**2 * call.parameters["weight"]

    def backward(self, call):
        if "weight" in call.parameter_gradients:
            call.parameter_gradients["weight"][...] = weight_gradient(call)
        if call.input_gradient is not None:
            call.input_gradient[...] = input_gradient(call, call.input)


def weight_gradient(call):
    return (call.output_gradient * call.input**2).reshape(-1, call.input.shape[-1]).sum(axis=0)


def input_gradient(call, x):
    return 2 * call.output_gradient * x * call.parameters["weight"]


class SlightlyWrongInputGradient(Right):
    def backward(self, call):
        super().backward(call)
        if call.input_gradient is not None:
            call.input_gradient[..., 2] *= 1.001


class AveragedWeightGradient(Right):
    def backward(self, call):
        super().backward(call)
        for gradient in call.parameter_gradients.values():
            gradient /= len(call.input)


class CannotBeFrozen(Right):
    def backward(self, call):
        call.parameter_gradients["weight"][...] = weight_gradient(call)
        super().backward(call)


class AlwaysFloat64(Right):
    def output(self, x):
        return tl.Spec(x.shape, "float64")


class NeedsTwoRows(Right):
    def forward(self, call):
        call.output[1] = 0
        super().forward(call)

    backward = Right.backward


class WritesToInput(Right):
    def forward(self, call):
        super().forward(call)
        call.input[...] *= -1

    backward = Right.backward


class WritesToOutputGradient(Right):
    def backward(self, call):
        super().backward(call)
        call.output_gradient[...] *= 2


class AddsToOutput(Right):
    def forward(self, call):
        call.output[...] += call.input**2 * call.parameters["weight"]

    backward = Right.backward


class ForgetsItsStatistic(Right):
    def parameters(self, x):
        return super().parameters(x) | {"mean": tl.Parameter((), statistic=True)}


class HidesWhatItReads(Right):
    backward_reads = ()


class AddsToGradient(Right):
    def backward(self, call):
        if "weight" in call.parameter_gradients:
            call.parameter_gradients["weight"] += weight_gradient(call)
        if call.input_gradient is not None:
            call.input_gradient[...] = input_gradient(call, call.input)


class RemembersInput(Right):
    def forward(self, call):
        super().forward(call)
        object.__setattr__(self, "last", call.input.copy())

    def backward(self, call):
        super().backward(call)
        if call.input_gradient is not None:
            call.input_gradient[...] = input_gradient(call, self.last)


class CachesWeight(Right):
    def prepare(self, call):
        weight = call.parameters["weight"].copy()
        return super().prepare(attrs.evolve(call, parameters={"weight": weight}))


class OwnRandomness(Right):
    random = np.random.default_rng(0)

    def forward(self, call):
        super().forward(call)
        call.output[...] += self.random.random()

    backward = Right.backward


class UndeclaredRandomness(Right):
    def forward(self, call):
        super().forward(call)
        call.output[...] += call.random.random()


class CountsItsCalls(Right):
    def prepare(self, call):
        counter = itertools.count()

        def forward():
            self.forward(call)
            call.output[...] += next(counter)

        return forward, lambda: self.backward(call)


@attrs.frozen
class ConvertsTwice(Right):
    size: int = attrs.field(default=1, converter=lambda size: 2 * size)


class SettingWithoutAttrs(Right):
    size: int = 1


class ForgetsState(tl.Layer):
    """A running sum over time."""

    differentiable = False

    def output(self, x):
        if x.ndim != 3:
            raise tl.UsageError("expects a sequence.")
        return x

    def state(self, x):
        return {"total": (x.shape[0], x.shape[2])}

    def forward(self, call):
        call.output[...] = call.input.cumsum(axis=1)
        for total in call.next_state.values():
            total[...] = call.output[:, -1]


@attrs.frozen
class Unguessable(Right):
    label: str


class LeakWithoutGradient(tl.Cell):
    def step(self, step):
        step.next[0] = step.gates[0] + 0.5 * step.previous[0]

    def step_backward(self, step):
        step.gates_gradient[0] = step.next_gradient[0]


def test_the_right_layer_passes(register):
    register(layers={"Right": Right})
    testing.check("local")
    testing.check(Right)
    testing.check(testing.Example(Right(), ("batch", 2, 3)))


@pytest.mark.parametrize(
    ("cls", "check", "words"),
    [
        (SlightlyWrongInputGradient, "gradients", r"gradient of input_0 at \[\d, 2\], but finite"),
        (AveragedWeightGradient, "gradients", "gradient of layer.weight at"),
        (LeakWithoutGradient, "gradients", "but finite differences"),
        (CannotBeFrozen, "frozen gradients", "When only input_0 needs a gradient"),
        (AlwaysFloat64, "shapes and dtypes", "In a float32 model, output_0 is float64"),
        (NeedsTwoRows, "changing batch size", r"'batch': 1.*IndexError.*in forward"),
        (CachesWeight, "changing batch size", "Keep nothing from one call"),
        (WritesToInput, "untouched inputs", r"call.inputs\[0\] in the forward pass"),
        (WritesToOutputGradient, "untouched inputs", r"call.output_gradients\[0\] in the backward"),
        (AddsToOutput, "stale arena", r"old contents of call.outputs\[0\]"),
        (ForgetsItsStatistic, "stale arena", r"old contents of call.updates\['mean'\]"),
        (HidesWhatItReads, "stale arena", "which backward_reads omits"),
        (AddsToGradient, "input used twice", "Overwrite gradient buffers"),
        (RemembersInput, "input used twice", "never on the layer"),
        (OwnRandomness, "repeatability", "With the same seed"),
        (UndeclaredRandomness, "repeatability", "set stochastic = True"),
        (CountsItsCalls, "exact resume", "After a resume"),
        (ConvertsTwice, "save and load", "settings/size is 8, not 4"),
        (SettingWithoutAttrs, "settings", "under @attrs.frozen"),
        (ForgetsState, "streaming", "chunk|step"),
        (Unguessable, "examples", "tapeloom_examples"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_mistake_is_found_and_placed(register, cls, check, words):
    register(layers={"Wrong": cls})
    with pytest.raises(testing.ConformanceError, match=words) as caught:
        run_checks(check)
    assert str(caught.value).startswith("layers.Wrong")
    assert f"See {__file__}:" in str(caught.value)


@attrs.frozen
class SumsGroups(tl.Layer):
    size: int

    differentiable = False

    def output(self, x):
        if x.shape[-1] % self.size:
            raise tl.UsageError("expects whole groups.")
        return x.with_shape(*x.shape[:-1], x.shape[-1] // self.size)

    def forward(self, call):
        call.output[...] = call.input.reshape(*call.output.shape, -1).sum(axis=-1)


class AddsContext(tl.Layer):
    differentiable = False

    def output(self, sequence, context):
        if (sequence.ndim, context.ndim) != (3, 2):
            raise tl.UsageError("expects a sequence and a row.")
        return sequence

    def forward(self, call):
        call.output[...] = call.inputs[0] + call.inputs[1][:, None]


@pytest.mark.parametrize("cls", [SumsGroups, AddsContext])
def test_examples_are_found_for_a_choosy_layer(register, cls):
    register(layers={"Choosy": cls})
    run_checks("stale arena")
    testing.check("local")


def test_stated_examples_replace_guessed_ones(register):
    example = testing.Example(Unguessable("name"), ("batch", 2))
    register(layers={"Mine": Unguessable}, examples={"mine": lambda: [example]})
    assert "layers.Mine(label='name') on (batch, 2): gradients" in map(str, testing.checks("local"))
    testing.check("local")


def test_check_reports_every_failure(register):
    register(layers={"First": WritesToInput, "Second": AlwaysFloat64})
    with pytest.raises(testing.ConformanceError, match=r"(?s)layers.First.*layers.Second"):
        testing.check("local")
