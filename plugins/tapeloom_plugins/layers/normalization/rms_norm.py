"""Root-mean-square normalisation (Zhang and Sennrich, 2019)."""

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes, spread


@attrs.frozen(kw_only=True)
class RMSNorm(tl.Layer):
    """y = weight·x / √(mean(x²) + epsilon), with the mean taken over `axes`.

    The weight has the shape of those axes, and `affine=False` leaves it out. By default `epsilon`
    is the machine epsilon of the model's type, as in PyTorch.
    """

    axes: int | tuple[int, ...] = -1
    epsilon: tl.NonNegative[float] | None = None
    affine: bool = True

    def output(self, x: tl.Spec) -> tl.Spec:
        checked_axes(x, self.axes)
        return x

    def mixed_axes(self, position: int, x: tl.Spec) -> tuple[int, ...]:
        return checked_axes(x, self.axes)

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        shape = tuple(x.shape[axis] for axis in checked_axes(x, self.axes))
        return {"weight": tl.Parameter(shape, 1.0)} if self.affine else {}

    def forward(self, call: tl.Call) -> None:
        x, spec = call.input, call.site.outputs[0]
        axes = checked_axes(spec, self.axes)
        epsilon = float(np.finfo(spec.dtype).eps) if self.epsilon is None else self.epsilon
        mean_square = (x * x).mean(axis=axes, keepdims=True)
        call.output[...] = x / call.xp.sqrt(mean_square + epsilon) * spread(call, "weight", axes)
