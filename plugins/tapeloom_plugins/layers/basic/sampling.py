"""Layers that draw samples."""

from typing import Literal

import attrs

import tapeloom as tl


@attrs.frozen
class GaussianSample(tl.Layer):
    """Of (mean, log_variance): mean + exp(log_variance / 2)·ε, where ε is standard normal noise.

    The gradient passes through the sample (Kingma and Welling, 2014). Outside training it gives
    the mean. The log-variance may be anything that broadcasts to the mean's shape, such as a
    parameter or a `Constant`.
    """

    stochastic = True

    def output(self, mean: tl.Spec, log_variance: tl.Spec) -> tl.Spec:
        sizes = zip(reversed(log_variance.shape), reversed(mean.shape), strict=False)
        fits = log_variance.ndim <= mean.ndim and all(size in (1, full) for size, full in sizes)
        if mean.dtype.kind != "f" or not fits:
            raise tl.UsageError(
                "expects a floating-point mean and a log-variance that broadcasts to it, but got "
                f"{mean.dtype} of shape {mean.shape} and a log-variance of {log_variance.shape}."
            )
        return mean.with_shape(*mean.shape)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        sample, log_variance = call.inputs
        if call.training:
            noise = call.random.standard_normal(sample.shape)
            sample = sample + call.xp.exp(log_variance / 2) * noise
        call.output[...] = sample


@attrs.frozen
class Noise(tl.Layer):
    """Random numbers in the shape of x: standard normal, or uniform on [0, 1).

    It draws in prediction too, where the numbers follow from the model's seed.
    """

    distribution: Literal["normal", "uniform"] = "normal"

    stochastic = True
    differentiable = False
    constant_inputs = (0,)

    def output(self, x: tl.Spec) -> tl.Spec:
        return tl.Spec(x.shape, tl.Spec.FLOAT)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        draw = call.random.random if self.distribution == "uniform" else call.random.standard_normal
        call.output[...] = draw(call.output.shape, dtype="float32")  # Alike at any precision.
