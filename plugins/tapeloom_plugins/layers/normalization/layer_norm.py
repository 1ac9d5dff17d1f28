"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes, spread


@attrs.frozen(kw_only=True)
class LayerNorm(tl.Layer):
    """y = weight·(x − mean) / √(variance + epsilon) + bias, with the moments taken over `axes`.

    The weight and the bias have the shape of those axes. `affine=False` leaves out both.
    """

    axes: int | tuple[int, ...] = -1
    epsilon: tl.NonNegative[float] = 1e-5
    affine: bool = True
    bias: bool = True

    def output(self, x: tl.Spec) -> tl.Spec:
        checked_axes(x, self.axes)
        return x

    def mixed_axes(self, position: int, x: tl.Spec) -> tuple[int, ...]:
        return checked_axes(x, self.axes)

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        if not self.affine:
            return {}
        shape = tuple(x.shape[axis] for axis in checked_axes(x, self.axes))
        weight = {"weight": tl.Parameter(shape, 1.0)}
        return weight | {"bias": tl.Parameter(shape)} if self.bias else weight

    def forward(self, call: tl.Call) -> None:
        axes = checked_axes(call.site.outputs[0], self.axes)
        centred = call.input - call.input.mean(axis=axes, keepdims=True)
        variance = (centred * centred).mean(axis=axes, keepdims=True)
        y = centred * (1 / call.xp.sqrt(variance + self.epsilon)) * spread(call, "weight", axes)
        call.output[...] = y + spread(call, "bias", axes) if "bias" in call.parameters else y
