"""Pooling over the axes after the channels of (batch, channels, ...)."""

import math
import sys
from typing import Any, ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.layers.convolution.window import (
    Padding,
    Sizes,
    Window,
    overlaps,
    slide,
    sliding_axes,
    spatial_shape,
)


@attrs.frozen
class Pool(tl.Layer):
    """The base of the pooling layers that slide a window.

    Attributes:
        kernel_size: Like `stride` and `dilation`, one number or one for each spatial axis.
        stride: By default the kernel's size.
        padding: One amount; an amount or a (before, after) pair for each spatial axis; or
            `"valid"`, `"same"`, `"same_lower"` or `"causal"`.
        ceil_mode: Keep a last window that overhangs the end.
    """

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Padding = 0
    dilation: Sizes = attrs.field(default=1, kw_only=True)
    ceil_mode: bool = attrs.field(default=False, kw_only=True)

    _rank: ClassVar[int | None] = None

    def window(self, x: tl.Spec) -> Window:
        """Return where the kernel falls on the input."""
        shape, stride = spatial_shape(x, self._rank), self.stride or self.kernel_size
        return slide(shape, self.kernel_size, stride, self.dilation, self.padding, self.ceil_mode)

    def output(self, x: tl.Spec) -> tl.Spec:
        window = self.window(x)
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        if any(sizes.lowest(sizes.maximum(a.before, a.after)) >= a.span for a in window):
            raise tl.UsageError(
                f"has padding {self.padding}, which would hold whole windows. "
                "Pad by less than the kernel's size."
            )
        if (longest := max(max(sizes.lowest(a.padded), a.stride) for a in window)) > sys.maxsize:
            raise tl.UsageError(f"reaches over {longest:,} elements, more than an axis can have.")
        return x.with_shape(*x.shape[:2], *(axis.positions for axis in window))

    def mixed_axes(self, position: int, x: tl.Spec) -> tuple[int, ...]:
        return sliding_axes(self.window(x))


@attrs.frozen
class MaxPool(Pool):
    """Each window's largest element. Among equals, the first gets the gradient."""

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        shape = site.outputs[0].shape
        return {
            "unclaimed": tl.Scratch(shape, "backward", bool),
            "wins": tl.Scratch(shape, "backward", bool),
            "share": tl.Scratch(shape, "backward"),
        }

    def forward(self, call: tl.Call) -> None:
        call.output.fill(-math.inf)
        for positions, elements in overlaps(self.window(call.site.inputs[0])):
            largest = call.output[positions]
            call.xp.maximum(largest, call.input[elements], out=largest)

    def backward(self, call: tl.Call) -> None:
        xp, gradient = call.xp, call.input_gradient
        assert gradient is not None
        gradient.fill(0)
        call.scratch["unclaimed"].fill(True)
        for positions, elements in overlaps(self.window(call.site.inputs[0])):
            unclaimed, wins, share = (
                call.scratch[name][positions] for name in ("unclaimed", "wins", "share")
            )
            xp.equal(call.input[elements], call.output[positions], out=wins)
            wins &= unclaimed
            unclaimed ^= wins
            xp.multiply(call.output_gradient[positions], wins, out=share)
            xp.add(gradient[elements], share, out=gradient[elements])


@attrs.frozen
class AveragePool(Pool):
    """Each window's mean. With `count_include_pad`, padding counts as zeros, as in PyTorch."""

    count_include_pad: bool = attrs.field(default=True, kw_only=True)

    backward_reads = ()

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"share": tl.Scratch(site.outputs[0].shape, "backward")}

    def forward(self, call: tl.Call) -> None:
        xp, window = call.xp, self.window(call.site.inputs[0])
        call.output.fill(0)
        for positions, elements in overlaps(window):
            xp.add(call.output[positions], call.input[elements], out=call.output[positions])
        xp.divide(call.output, self._divisors(call, window), out=call.output)

    def backward(self, call: tl.Call) -> None:
        xp, window, gradient = call.xp, self.window(call.site.inputs[0]), call.input_gradient
        assert gradient is not None
        share = call.scratch["share"]
        xp.divide(call.output_gradient, self._divisors(call, window), out=share)
        gradient.fill(0)
        for positions, elements in overlaps(window):
            xp.add(gradient[elements], share[positions], out=gradient[elements])

    def _divisors(self, call: tl.Call, window: Window) -> Any:
        # The divisors are constant, so each call copies them to the device once. Declared
        # scratch would not do, because other layers reuse that memory between passes.
        if "divisors" not in call.scratch:
            counts = _counts(window, self.count_include_pad)
            call.scratch["divisors"] = call.xp.asarray(counts, call.site.outputs[0].dtype)
        return call.scratch["divisors"]


def _counts(window: Window, include_padding: bool) -> tl.Array:
    """Return how many elements each window averages. An overhang past the padding never counts."""
    counts = np.ones((), np.float32)
    for axis in window:
        starts = np.arange(axis.positions) * axis.stride - axis.before
        edges = (-axis.before, axis.size + axis.after) if include_padding else (0, axis.size)
        # How many of a window's elements lie before each edge: ⌈(edge − start) / dilation⌉.
        low, high = (np.clip(-((starts - e) // axis.dilation), 0, axis.kernel) for e in edges)
        counts = counts[..., None] * (high - low).astype(np.float32)
    return np.maximum(counts, 1)


@attrs.frozen
class GlobalAveragePool(tl.Layer):
    """Each channel's mean, from (batch, channels, ...) to (batch, channels, 1, ...)."""

    backward_reads = ()

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        return x.with_shape(*x.shape[:2], *[1] * len(spatial_shape(x, None)))

    def mixed_axes(self, position: int, x: tl.Spec) -> tuple[int, ...]:
        return tuple(range(2, x.ndim))

    def forward(self, call: tl.Call) -> None:
        x, y = call.input, call.output
        x.sum(axis=tuple(range(2, x.ndim)), keepdims=True, out=y)
        y /= math.prod(x.shape[2:])

    def backward(self, call: tl.Call) -> None:
        assert call.input_gradient is not None
        call.input_gradient[...] = call.output_gradient / math.prod(call.input_gradient.shape[2:])


@attrs.frozen
class MaxPool1d(MaxPool):
    """`MaxPool` on (batch, channels, length)."""

    _rank = 1


@attrs.frozen
class MaxPool2d(MaxPool):
    """`MaxPool` on (batch, channels, height, width)."""

    _rank = 2


@attrs.frozen
class AveragePool1d(AveragePool):
    """`AveragePool` on (batch, channels, length)."""

    _rank = 1


@attrs.frozen
class AveragePool2d(AveragePool):
    """`AveragePool` on (batch, channels, height, width)."""

    _rank = 2
