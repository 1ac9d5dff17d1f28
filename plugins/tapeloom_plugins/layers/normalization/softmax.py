"""Softmax and its logarithm. Both subtract the largest input first, so that nothing overflows."""

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes


@attrs.frozen
class _AlongAxis(tl.Layer):
    axis: int = -1

    backward_reads = ("outputs",)

    def output(self, x: tl.Spec) -> tl.Spec:
        checked_axes(x, self.axis)
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)


@attrs.frozen
class Softmax(_AlongAxis):
    """y = exp(x) / Σ exp(x), along `axis`."""

    def forward(self, call: tl.Call) -> None:
        xp, y = call.xp, call.output
        xp.subtract(call.input, call.input.max(axis=self.axis, keepdims=True), out=y)
        xp.exp(y, out=y)
        y /= y.sum(axis=self.axis, keepdims=True)

    def backward(self, call: tl.Call) -> None:
        xp, error, gradient = call.xp, call.output_gradient, call.input_gradient
        assert gradient is not None
        xp.multiply(error, call.output, out=gradient)
        xp.subtract(error, gradient.sum(axis=self.axis, keepdims=True), out=gradient)
        gradient *= call.output


@attrs.frozen
class LogSoftmax(_AlongAxis):
    """y = x − log Σ exp(x), along `axis`."""

    def forward(self, call: tl.Call) -> None:
        xp, y = call.xp, call.output
        largest = call.input.max(axis=self.axis, keepdims=True)
        xp.subtract(call.input, largest, out=y)
        xp.exp(y, out=y)
        # The largest input's term is 1. Adding the small terms to it would round them away.
        ones = y == 1
        y -= ones
        rest = y.sum(axis=self.axis, keepdims=True)
        rest += ones.sum(axis=self.axis, keepdims=True) - 1
        logarithm = xp.log1p(rest)
        xp.subtract(call.input, largest, out=y)
        y -= logarithm

    def backward(self, call: tl.Call) -> None:
        xp, error, gradient = call.xp, call.output_gradient, call.input_gradient
        assert gradient is not None
        xp.exp(call.output, out=gradient)
        gradient *= error.sum(axis=self.axis, keepdims=True)
        xp.subtract(error, gradient, out=gradient)
