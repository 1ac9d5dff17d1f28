"""Dropout."""

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes


@attrs.frozen
class Dropout(tl.Layer):
    """In training, zero each element with probability `rate` and scale the rest by 1/(1 - rate).

    Attributes:
        shared_axes: Axes along which the mask is the same. On sequences, 1 drops a feature at
            every step. On images, (2, 3) drops whole channels.
    """

    rate: tl.Fraction = 0.5
    shared_axes: int | tuple[int, ...] = attrs.field(default=(), kw_only=True)

    backward_reads = ()
    stochastic = True

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        self._mask_shape(x)
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def is_view(self, site: tl.Site) -> bool:
        return not site.training or self.rate == 0

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"factors": tl.Scratch(self._mask_shape(site.outputs[0]))}

    def _mask_shape(self, x: tl.Spec) -> tl.Shape:
        shared = () if self.shared_axes == () else checked_axes(x, self.shared_axes)
        return tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))

    def forward(self, call: tl.Call) -> None:
        if not call.training:  # Only a subclass's forward pass gets here.
            call.output[...] = call.input
            return
        factors = call.scratch["factors"]
        call.random.random(factors.shape, dtype=factors.dtype, out=factors)
        call.xp.greater_equal(factors, self.rate, out=factors)
        factors *= 1 / (1 - self.rate)
        call.xp.multiply(call.input, factors, out=call.output)

    def backward(self, call: tl.Call) -> None:
        call.xp.multiply(call.output_gradient, call.scratch["factors"], out=call.input_gradient)
