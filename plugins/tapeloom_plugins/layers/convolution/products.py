"""The three products of a convolution, each as matrix multiplications over unfolded windows.

To *unfold* an image is to copy each window into a column (im2col). To *fold* is to add them back.

A convolution relates an *image* (batch, channels, *sizes), a *weight* (filters, channels / groups,
*kernel) and a *response* (batch, filters, *positions). Any two give the third or its gradient,
so the plain and the transposed layer use the same products in different passes.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import attrs

import tapeloom as tl
from tapeloom.internal import ArrayModule
from tapeloom_plugins.layers.convolution.window import Window, overlaps

_WIDE_ENOUGH = 768  # Columns, to give BLAS a wide matrix where images are small.


@attrs.frozen
class Products:
    """A convolution's sizes. To run, it also needs the array module and one pass's buffers."""

    window: Window
    batch: int
    channels: int
    filters: int
    groups: int
    chunk_elements: int
    xp: Any = None
    buffers: dict[str, tl.Array] = attrs.Factory(dict)

    @property
    def _kernel(self) -> tl.Shape:
        return tuple(axis.kernel for axis in self.window)

    @property
    def _positions(self) -> tl.Shape:
        return tuple(axis.positions for axis in self.window)

    @property
    def _pointwise(self) -> bool:
        """Whether unfolding would leave the image as it is, as with a 1×1 kernel."""
        return all(
            a.kernel == a.stride == 1 and a.padded == a.size == a.positions for a in self.window
        )

    @property
    def _chunk(self) -> int:
        positions = math.prod(self._positions)
        unfolded = max(self.channels * math.prod(self._kernel), self.filters) * positions
        samples = max(self.chunk_elements // unfolded, _WIDE_ENOUGH // positions)
        return max(1, min(self.batch, samples))

    def scratch(
        self, phase: Literal["forward", "backward"], *, weight_gradient: bool = False
    ) -> dict[str, tl.Scratch]:
        """Ask for one pass's working memory."""
        chunk, rows = self._chunk, self.channels * math.prod(self._kernel)
        width = chunk * math.prod(self._positions)
        shapes: dict[str, tl.Shape] = {}
        if chunk > 1 or not self._pointwise:
            shapes["columns"] = (rows * width,)
        if chunk > 1:
            shapes["responses"] = (self.filters * width,)
        if any(axis.padded > axis.size for axis in self.window):
            shapes["padded"] = (chunk, self.channels, *(axis.padded for axis in self.window))
        if weight_gradient and chunk < self.batch:
            shapes["part"] = (self.groups, self.filters // self.groups, rows // self.groups)
        return {f"{phase}_{name}": tl.Scratch(shape, phase) for name, shape in shapes.items()}

    def on(self, call: tl.Call, phase: Literal["forward", "backward"]) -> "Products":
        """Return it ready to run in one pass of a call, on the buffers that `scratch` asked for."""
        prefix = f"{phase}_"
        own = {k.removeprefix(prefix): v for k, v in call.scratch.items() if k.startswith(prefix)}
        return attrs.evolve(self, xp=call.xp, buffers=own)

    def respond(self, image: tl.Array, weight: tl.Array, response: tl.Array, /) -> None:
        """Fill `response` with weight · unfold(image)."""
        matrices = self._grouped(weight, self.filters)
        for rows, columns in self._unfolded(image):
            target = response[rows]
            if len(target) == 1:
                _multiply(self.xp, matrices, columns, self._grouped(target, self.filters))
            else:
                staged = _front(self.buffers["responses"], target.swapaxes(0, 1).shape)
                _multiply(self.xp, matrices, columns, self._grouped(staged, self.filters))
                self.xp.copyto(target, staged.swapaxes(0, 1))

    def spread(self, response: tl.Array, weight: tl.Array, image: tl.Array, /) -> None:
        """Fill `image` with fold(weightᵀ · response), the adjoint of `respond`."""
        matrices = self._grouped(weight, self.filters).swapaxes(1, 2)
        taps = math.prod(self._kernel)
        for rows in self._chunks():
            target, responses = image[rows], self._responses(response[rows])
            if self._pointwise and len(target) == 1:
                _multiply(self.xp, matrices, responses, self._grouped(target, self.channels))
                continue
            shape = (self.channels, taps, len(target), *self._positions)
            columns = _front(self.buffers["columns"], shape)
            _multiply(self.xp, matrices, responses, self._grouped(columns, self.channels * taps))
            target.fill(0)
            for tap, (positions, elements) in enumerate(overlaps(self.window, every_tap=True)):
                covered = target.swapaxes(0, 1)[elements]
                covered += columns[:, tap][positions]

    def correlate(self, image: tl.Array, response: tl.Array, weight: tl.Array) -> None:
        """Fill `weight` with response · unfold(image)ᵀ, summed over the batch."""
        total = self._grouped(weight, self.filters)
        for rows, columns in self._unfolded(image):
            responses = self._responses(response[rows])
            if rows.start == 0:
                _multiply(self.xp, responses, columns.swapaxes(1, 2), total)
            else:
                _multiply(self.xp, responses, columns.swapaxes(1, 2), self.buffers["part"])
                total += self.buffers["part"]

    def _chunks(self) -> list[slice]:
        chunk = self._chunk
        return [slice(start, start + chunk) for start in range(0, self.batch, chunk)]

    def _grouped(self, array: tl.Array, rows: int) -> tl.Array:
        return array.reshape(self.groups, rows // self.groups, -1)

    def _responses(self, samples: tl.Array) -> tl.Array:
        """Return samples as (groups, filters / groups, samples · positions)."""
        if len(samples) == 1:
            return self._grouped(samples, self.filters)
        staged = _front(self.buffers["responses"], samples.swapaxes(0, 1).shape)
        self.xp.copyto(staged, samples.swapaxes(0, 1))
        return self._grouped(staged, self.filters)

    def _unfolded(self, image: tl.Array) -> Iterator[tuple[slice, tl.Array]]:
        """Yield each chunk's windows as (groups, channels / groups · taps, samples · positions)."""
        window, kernel, padded = self.window, self._kernel, self.buffers.get("padded")
        if padded is not None:
            padded.fill(0)
        for rows in self._chunks():
            source = image[rows]
            count = len(source)
            if self._pointwise and count == 1:
                yield rows, self._grouped(source, self.channels)
                continue
            if padded is not None:
                inside = (slice(axis.before, axis.before + axis.size) for axis in window)
                padded[(slice(count), slice(None), *inside)] = source
                source = padded
            sample, channel, *steps = source.strides
            shape = (self.channels, *kernel, count, *self._positions)
            strides = (
                channel,
                *(step * axis.dilation for step, axis in zip(steps, window, strict=True)),
                sample,
                *(step * axis.stride for step, axis in zip(steps, window, strict=True)),
            )
            columns = _front(self.buffers["columns"], shape)
            self.xp.copyto(columns, self.xp.lib.stride_tricks.as_strided(source, shape, strides))
            yield rows, self._grouped(columns, self.channels * math.prod(kernel))


def _front(buffer: tl.Array, shape: tl.Shape) -> tl.Array:
    return buffer[: math.prod(shape)].reshape(shape)


def _multiply(xp: ArrayModule, left: tl.Array, right: tl.Array, out: tl.Array) -> None:
    # A depthwise layer has outer products, for which NumPy's matmul does not use BLAS.
    (xp.multiply if left.shape[-1] == 1 else xp.matmul)(left, right, out=out)
