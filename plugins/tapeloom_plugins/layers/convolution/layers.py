"""Convolution layers, with PyTorch's weight layouts."""

import math
from typing import TYPE_CHECKING, ClassVar, TypeVar

import attrs

import tapeloom as tl
from tapeloom.extend import Symbolic, conditions
from tapeloom_plugins.layers.convolution.products import Products
from tapeloom_plugins.layers.convolution.window import (
    Padding,
    Sizes,
    Window,
    per_axis,
    slide,
    slide_transposed,
    sliding_axes,
    spatial_shape,
)

if TYPE_CHECKING:
    from tapeloom_plugins.formulas.expressions import Expression

_Side = TypeVar("_Side")


@attrs.frozen
class Convolution(tl.Layer):
    """What plain and transposed convolutions share.

    Attributes:
        channels: The number of output channels.
        kernel_size: Like `stride` and `dilation`, one number or one for each spatial axis.
        padding: One amount; an amount or a (before, after) pair for each spatial axis; or
            `"valid"`, `"same"`, `"same_lower"` or `"causal"`.
        groups: Split the channels into this many groups that do not mix.
    """

    channels: tl.Positive[int]
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = attrs.field(default=1, kw_only=True)
    groups: tl.Positive[int] = attrs.field(default=1, kw_only=True)
    bias: bool = attrs.field(default=True, kw_only=True)
    initializer: tl.Initializer | str = attrs.field(default="fan_in_uniform", kw_only=True)

    backward_reads = ("inputs",)
    _rank: ClassVar[int | None] = None
    _is_transposed: ClassVar[bool] = False
    _chunk_elements: ClassVar[int] = 1 << 18  # How much is unfolded at a time: what stays in cache.

    def window(self, x: tl.Spec) -> Window:
        """Return where the kernel falls."""
        raise NotImplementedError

    def mixed_axes(self, position: int, x: tl.Spec) -> tuple[int, ...]:
        return (1, *sliding_axes(self.window(x)))

    def check(self) -> None:
        if self.channels % self.groups:
            raise tl.UsageError(
                f"{type(self).__name__} cannot split {self.channels} channels into "
                f"{self.groups} equal groups."
            )

    def _spatial_shape(self, x: tl.Spec) -> tl.Shape:
        shape = spatial_shape(x, self._rank)
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        if x.shape[1] % self.groups:
            raise tl.UsageError(
                f"cannot split the channels of shape {x.shape} into {self.groups} equal groups."
            )
        return shape

    def _sides(self, of_input: _Side, of_output: _Side) -> tuple[_Side, _Side]:
        """Return what belongs to the image, on which the kernel falls, and to the response."""
        return (of_output, of_input) if self._is_transposed else (of_input, of_output)

    def output(self, x: tl.Spec) -> tl.Spec:
        sizes = (axis.size if self._is_transposed else axis.positions for axis in self.window(x))
        return x.with_shape(x.shape[0], self.channels, *sizes)

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        columns, rows = self._sides(x.shape[1], self.channels)
        kernel = per_axis("kernel_size", self.kernel_size, x.ndim - 2)
        weight = tl.Parameter((rows, columns // self.groups, *kernel), self.initializer)
        if not self.bias:
            return {"weight": weight}
        start = tl.initializers.FanInUniform(math.prod(weight.shape[1:]))
        return {"weight": weight, "bias": tl.Parameter((self.channels,), start)}

    def _products(self, site: tl.Site) -> Products:
        x = site.inputs[0]
        channels = self._sides(x.shape[1], self.channels)
        return Products(self.window(x), x.shape[0], *channels, self.groups, self._chunk_elements)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        if site.inputs[0].is_free or site.outputs[0].is_free:  # It is only being traced.
            return {}
        products, weight = self._products(site), site.node.parameters.get("weight")
        learning = weight is None or weight.name in site.wanted
        return products.scratch("forward") | products.scratch("backward", weight_gradient=learning)

    def formula(self, call: tl.Call, *, unfold: bool = False) -> "Expression":
        """Return the output of a traced call."""
        from tapeloom_plugins.layers.convolution.formulas import convolved

        with conditions.comparing_formulas():
            window, transposed = self.window(call.site.inputs[0]), self._is_transposed
            return convolved(call, window, self.groups, transposed=transposed, unfold=unfold)

    def forward(self, call: tl.Call) -> None:
        if isinstance(call.output, Symbolic):  # A subclass's forward pass calls this one.
            call.output[...] = self.formula(call, unfold=True)
            return
        products = self._products(call.site).on(call, "forward")
        onward, _ = self._sides(products.respond, products.spread)
        onward(call.input, call.parameters["weight"], call.output)
        if self.bias:
            rows = call.output.reshape(len(call.output), self.channels, -1)
            rows += call.parameters["bias"][:, None]

    def backward(self, call: tl.Call) -> None:
        products = self._products(call.site).on(call, "backward")
        gradients, error = call.parameter_gradients, call.output_gradient
        if "bias" in gradients:
            error.sum(axis=(0, *range(2, error.ndim)), out=gradients["bias"])
        if "weight" in gradients:
            products.correlate(*self._sides(call.input, error), gradients["weight"])
        if call.input_gradient is not None:
            _, back = self._sides(products.respond, products.spread)
            back(error, call.parameters["weight"], call.input_gradient)


@attrs.frozen
class Conv(Convolution):
    """Cross-correlation over every axis after the channels of (batch, in, ...).

    The weight has shape (channels, in / groups, *kernel).
    """

    def window(self, x: tl.Spec) -> Window:
        """Return where the kernel falls on the input."""
        shape = self._spatial_shape(x)
        return slide(shape, self.kernel_size, self.stride, self.dilation, self.padding)


@attrs.frozen
class ConvTranspose(Convolution):
    """The adjoint of `Conv`, which enlarges (batch, in, ...) by the stride.

    The weight has shape (in, channels / groups, *kernel). `padding` is cut off the output, and
    `output_padding` is added at its end. With `"same"`, the output is `stride` times the input.
    """

    output_padding: tl.NonNegative[int] | tuple[tl.NonNegative[int], ...] = attrs.field(
        default=0, kw_only=True
    )

    _is_transposed = True

    def window(self, x: tl.Spec) -> Window:
        """Return where the kernel falls on the output."""
        settings = self.kernel_size, self.stride, self.dilation, self.padding, self.output_padding
        return slide_transposed(self._spatial_shape(x), *settings)


@attrs.frozen
class Conv1d(Conv):
    """`Conv` on (batch, in, length)."""

    _rank = 1


@attrs.frozen
class Conv2d(Conv):
    """`Conv` on (batch, in, height, width)."""

    _rank = 2


@attrs.frozen
class ConvTranspose1d(ConvTranspose):
    """`ConvTranspose` on (batch, in, length)."""

    _rank = 1


@attrs.frozen
class ConvTranspose2d(ConvTranspose):
    """`ConvTranspose` on (batch, in, height, width)."""

    _rank = 2
