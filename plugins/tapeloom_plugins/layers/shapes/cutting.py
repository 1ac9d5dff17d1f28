"""Layers that take regular parts of a tensor."""

import itertools
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Passes, sizes
from tapeloom_plugins.layers.shapes.arguments import Integers, along, checked_axes, optional

ENDLESS = 2**31 - 1
"""A stop this large means the end, whatever the size. Exporters write `x[:]` so."""


@attrs.frozen
class Slice(tl.Layer):
    """`x[start:stop:step]` on each of `axes`, by default the first ones.

    As in Python, positions are clamped, and those left out are the ends.
    The four settings may also be inputs, in this order.
    """

    starts: Integers = None
    stops: Integers = None
    axes: Integers = None
    steps: Integers = None

    value_inputs = (1, 2, 3, 4)
    backward_reads = ()

    def cuts(self, x: tl.Spec, *inputs: tl.Spec | None) -> tuple[Any, ...]:
        """Return the subscript: a slice for each axis, with its bounds as they were given."""
        names = ("starts", "stops", "axes", "steps")
        given = {
            name: numbers
            for name, spec in itertools.zip_longest(names, inputs)
            if (numbers := optional(name, getattr(self, name), spec)) is not None
        }
        counts = {len(numbers) for numbers in given.values()}
        if len(counts) != 1 or 0 in given.get("steps", ()):
            raise tl.UsageError(
                f"expects as many starts, stops, axes and non-zero steps, but got {given}."
            )
        cuts = [slice(None)] * x.ndim
        for at, axis in enumerate(checked_axes(given.get("axes", range(*counts)), x.ndim)):
            start, stop, _, step = (given[name][at] if name in given else None for name in names)
            cuts[axis] = slice(start, stop, step)
        return (*cuts, ...)

    def output(self, x: tl.Spec, *inputs: tl.Spec | None) -> tl.Spec:
        cuts = zip(x.shape, self.cuts(x, *inputs), strict=False)
        return x.with_shape(*(sizes.sliced(size, cut)[1] for size, cut in cuts))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return tuple(
            axis
            for axis, cut in enumerate(self.cuts(*inputs)[:-1])
            if cut.start
            or cut.step not in (None, 1)
            or (cut.stop is not None and cut.stop < ENDLESS)
        )

    def prepare(self, call: tl.Call) -> Passes:
        cuts = self.cuts(*call.site.inputs)
        part = call.input[cuts]

        def backward() -> None:
            assert call.input_gradient is not None
            call.input_gradient.fill(0)
            call.input_gradient[cuts] = call.output_gradient

        return lambda: call.xp.copyto(call.output, part), backward


@attrs.frozen
class Split(tl.Layer):
    """Cut `axis` into `parts`, and return them all.

    `parts` gives their sizes, which may also be a second input, or their number: then they are
    equal, except that the last may be shorter.
    """

    parts: tuple[tl.NonNegative[int], ...] | tl.Positive[int] | None = None
    axis: int = -1

    value_inputs = (1,)
    backward_reads = ()

    def output(self, x: tl.Spec, parts: tl.Spec | None = None) -> tuple[tl.Spec, ...]:
        (axis,) = checked_axes([self.axis], x.ndim)
        each, length = optional("parts", self.parts, parts), x.shape[axis]
        if isinstance(self.parts, int):
            each = (-(-length // self.parts),) * (self.parts - 1)
            each += (length - sum(each),)
        if not each or any(size < 0 for size in each) or sum(each) != length:
            raise tl.UsageError(
                f"cannot cut axis {self.axis} of shape {x.shape} into parts {self.parts or each}."
            )
        return tuple(x.with_shape(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in each)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        for output, place in zip(call.outputs, self._places(call), strict=True):
            output[...] = call.input[place]

    def backward(self, call: tl.Call) -> None:
        assert call.input_gradient is not None
        for error, place in zip(call.output_gradients, self._places(call), strict=True):
            call.input_gradient[place] = error

    def _places(self, call: tl.Call) -> list[tuple[Any, ...]]:
        axis = self.axis % call.input.ndim
        edges = itertools.accumulate((part.shape[axis] for part in call.outputs), initial=0)
        return [along(axis, slice(*pair)) for pair in itertools.pairwise(edges)]


@attrs.frozen
class Windows(tl.Layer):
    """Runs of `width` places along `axis`, which start `step` apart.

    That axis then counts them, and each lies on a new last axis, as with `sliding_window_view`.
    """

    width: tl.Positive[int]
    step: tl.Positive[int] = 1
    axis: int = -1

    def output(self, x: tl.Spec) -> tl.Spec:
        (axis,) = checked_axes([self.axis], x.ndim)
        if x.shape[axis] < self.width:
            raise tl.UsageError(f"needs {self.width} places on axis {axis}, but got {x.shape}.")
        count = (x.shape[axis] - self.width) // self.step + 1
        return x.with_shape(*x.shape[:axis], count, *x.shape[axis + 1 :], self.width)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        every = call.xp.lib.stride_tricks.sliding_window_view(call.input, self.width, self.axis)
        call.output[...] = every[along(self.axis % call.input.ndim, slice(None, None, self.step))]
