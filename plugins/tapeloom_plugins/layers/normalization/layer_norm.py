"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

from typing import Any

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes


@attrs.frozen(kw_only=True)
class LayerNorm(tl.Layer):
    """y = weight·(x − mean) / √(variance + epsilon) + bias, with the moments taken over `axes`.

    The weight and the bias have the shape of those axes. `affine=False` leaves out both.
    """

    axes: int | tuple[int, ...] = -1
    epsilon: tl.NonNegative[float] = 1e-5
    affine: bool = True
    bias: bool = True

    backward_reads = ()

    def output(self, x: tl.Spec) -> tl.Spec:
        checked_axes(x, self.axes)
        return x

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        if not self.affine:
            return {}
        shape = tuple(x.shape[axis] for axis in checked_axes(x, self.axes))
        weight = {"weight": tl.Parameter(shape, 1.0)}
        return weight | {"bias": tl.Parameter(shape)} if self.bias else weight

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        x = site.outputs[0]
        axes = checked_axes(x, self.axes)
        reduced = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return {
            "normalised": tl.Scratch(x.shape),
            "reciprocal": tl.Scratch(reduced),
            "product": tl.Scratch(x.shape, "backward"),
        }

    def forward(self, call: tl.Call) -> None:
        xp, y, axes = call.xp, call.output, checked_axes(call.site.outputs[0], self.axes)
        normalised, reciprocal = call.scratch["normalised"], call.scratch["reciprocal"]
        xp.subtract(call.input, call.input.mean(axis=axes, keepdims=True), out=normalised)
        xp.multiply(normalised, normalised, out=y)
        reciprocal[...] = 1 / xp.sqrt(y.mean(axis=axes, keepdims=True) + self.epsilon)
        normalised *= reciprocal
        xp.multiply(normalised, _spread(call, "weight", axes), out=y)
        if "bias" in call.parameters:
            y += _spread(call, "bias", axes)

    def backward(self, call: tl.Call) -> None:
        xp, error, axes = (
            call.xp,
            call.output_gradient,
            checked_axes(call.site.outputs[0], self.axes),
        )
        normalised, product = call.scratch["normalised"], call.scratch["product"]
        gradients, gradient = call.parameter_gradients, call.input_gradient
        others = tuple(axis for axis in range(error.ndim) if axis not in axes)
        if "bias" in gradients:
            error.sum(axis=others, out=gradients["bias"])
        if "weight" in gradients:
            xp.multiply(error, normalised, out=product)
            product.sum(axis=others, out=gradients["weight"])
        if gradient is not None:
            xp.multiply(error, _spread(call, "weight", axes), out=gradient)
            xp.multiply(gradient, normalised, out=product)
            xp.multiply(normalised, product.mean(axis=axes, keepdims=True), out=product)
            gradient -= gradient.mean(axis=axes, keepdims=True)
            gradient -= product
            gradient *= call.scratch["reciprocal"]


def _spread(call: tl.Call, role: str, axes: tuple[int, ...]) -> Any:
    """Return a parameter in a shape that broadcasts against the input, or 1 if it is absent."""
    if role not in call.parameters:
        return 1.0
    shape = [size if axis in axes else 1 for axis, size in enumerate(call.site.outputs[0].shape)]
    return call.parameters[role].reshape(shape)
