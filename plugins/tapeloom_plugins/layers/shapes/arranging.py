"""Layers that keep every element and change how they are arranged."""

import math

import attrs

import tapeloom as tl
from tapeloom.extend import Passes, conditions, sizes
from tapeloom_plugins.layers.elementwise.broadcasting import broadcast, sum_into
from tapeloom_plugins.layers.shapes.arguments import Integers, checked_axes, optional, required


@attrs.frozen
class Identity(tl.Layer):
    """The input itself, at no cost. It gives a value a name, or a place to stop gradients."""

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def is_view(self, site: tl.Site) -> bool:
        return True


@attrs.frozen
class Reshape(tl.Layer):
    """The same elements in another `shape`, which may also be a second input.

    A size of -1 is worked out from the others. One of 0 keeps that axis, unless `allow_zero`.
    """

    shape: Integers = None
    allow_zero: bool = False

    value_inputs = (1,)

    def output(self, x: tl.Spec, shape: tl.Spec | None = None) -> tl.Spec:
        asked = required("shape", self.shape, shape)
        kept = {} if self.allow_zero else dict(enumerate(x.shape))
        with conditions.comparing_formulas():  # A size that follows a free axis is not 0 or -1.
            found = [size or kept.get(axis, 0) for axis, size in enumerate(asked)]
            if found.count(-1) == 1 and (others := -math.prod(found)):
                found[found.index(-1)] = x.size // others
        is_negative = any(isinstance(size, int) and size < 0 for size in found)
        if is_negative or sizes.differ([math.prod(found)], [x.size]):
            raise tl.UsageError(f"cannot arrange an input of shape {x.shape} as {asked}.")
        return x.with_shape(*found)

    def is_view(self, site: tl.Site) -> bool:
        return True


@attrs.frozen
class Squeeze(tl.Layer):
    """Remove `axes` of size 1, by default all of them. They may also be a second input."""

    axes: Integers = None

    value_inputs = (1,)

    def output(self, x: tl.Spec, axes: tl.Spec | None = None) -> tl.Spec:
        asked = optional("axes", self.axes, axes)
        if asked is None:
            asked = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        removed = checked_axes(asked, x.ndim)
        if any(sizes.differ([x.shape[axis]], [1]) for axis in removed):
            raise tl.UsageError(f"expects size 1 on the axes {asked}, but got shape {x.shape}.")
        return x.with_shape(*(size for axis, size in enumerate(x.shape) if axis not in removed))

    def is_view(self, site: tl.Site) -> bool:
        return True


@attrs.frozen
class Unsqueeze(tl.Layer):
    """Insert `axes` of size 1, numbered as in the output. They may also be a second input."""

    axes: Integers = None

    value_inputs = (1,)

    def output(self, x: tl.Spec, axes: tl.Spec | None = None) -> tl.Spec:
        asked, shape = required("axes", self.axes, axes), list(x.shape)
        for axis in sorted(checked_axes(asked, x.ndim + len(asked))):
            shape.insert(axis, 1)
        return x.with_shape(*shape)

    def is_view(self, site: tl.Site) -> bool:
        return True


@attrs.frozen
class Transpose(tl.Layer):
    """The input with its `axes` in another order, by default the reverse."""

    axes: tuple[int, ...] | None = None

    backward_reads = ()

    def _order(self, ndim: int) -> tuple[int, ...]:
        return checked_axes(range(ndim)[::-1] if self.axes is None else self.axes, ndim)

    def output(self, x: tl.Spec) -> tl.Spec:
        if len(order := self._order(x.ndim)) != x.ndim:
            raise tl.UsageError(f"must list every axis of shape {x.shape}, but has {self.axes}.")
        return x.with_shape(*(x.shape[axis] for axis in order))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def is_view(self, site: tl.Site) -> bool:
        shape = site.inputs[0].shape
        moved = [axis for axis in self._order(len(shape)) if shape[axis] != 1]
        return moved == sorted(moved)

    def prepare(self, call: tl.Call) -> Passes:
        order, copy = self._order(call.input.ndim), call.xp.copyto
        source, gradient = call.input.transpose(order), call.input_gradient
        target = None if gradient is None else gradient.transpose(order)
        return lambda: copy(call.output, source), lambda: copy(target, call.output_gradient)


@attrs.frozen
class Expand(tl.Layer):
    """The input broadcast against `shape`, which may also be a second input."""

    shape: Integers = None

    value_inputs = (1,)
    backward_reads = ()

    def output(self, x: tl.Spec, shape: tl.Spec | None = None) -> tl.Spec:
        return x.with_shape(*broadcast(x.shape, required("shape", self.shape, shape)))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def is_view(self, site: tl.Site) -> bool:
        return bool(site.inputs[0].size == site.outputs[0].size)

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.input

    def backward(self, call: tl.Call) -> None:
        assert call.input_gradient is not None
        sum_into(call.output_gradient, call.input_gradient)
