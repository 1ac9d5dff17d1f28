"""Group normalisation (Wu and He, 2018)."""

import math

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes, spread


@attrs.frozen
class GroupNorm(tl.Layer):
    """y = weight·(x − mean) / √(variance + epsilon) + bias, in each row and group of channels.

    The moments are taken over a group's channels and all other axes but the batch. The weight and
    the bias have one element for each channel. `affine=False` leaves out both.

    Attributes:
        axis: The axis of the channels.
    """

    groups: tl.Positive[int]
    epsilon: tl.NonNegative[float] = 1e-5
    affine: bool = True
    axis: int = 1

    def output(self, x: tl.Spec) -> tl.Spec:
        (axis,) = checked_axes(x, self.axis)
        if axis == 0 or x.shape[axis] % self.groups:
            raise tl.UsageError(
                f"needs channels that {self.groups} groups share equally, after the batch, but "
                f"got axis {self.axis} of shape {x.shape}."
            )
        return x

    def mixed_axes(self, position: int, x: tl.Spec) -> tuple[int, ...]:
        return tuple(range(1, x.ndim))

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        if not self.affine:
            return {}
        channels = (x.shape[self.axis],)
        return {"weight": tl.Parameter(channels, 1.0), "bias": tl.Parameter(channels)}

    def forward(self, call: tl.Call) -> None:
        axes = checked_axes(call.site.outputs[0], self.axis)
        x = call.input.swapaxes(1, axes[0])
        grouped = x.reshape(x.shape[0], self.groups, math.prod(x.shape[1:]) // self.groups)
        centred = grouped - grouped.mean(axis=2, keepdims=True)
        variance = (centred * centred).mean(axis=2, keepdims=True)
        y = (centred / call.xp.sqrt(variance + self.epsilon)).reshape(x.shape).swapaxes(1, axes[0])
        if self.affine:
            y = y * spread(call, "weight", axes) + spread(call, "bias", axes)
        call.output[...] = y
