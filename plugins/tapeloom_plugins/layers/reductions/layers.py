"""The reductions."""

import math
from typing import Any, ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.formulas.contracts import shortcut
from tapeloom_plugins.layers.shapes.arguments import Integers, along, checked_axes, optional


def _reduced(shape: tl.Shape, axes: tuple[int, ...], *, keepdims: bool) -> tl.Shape:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@attrs.frozen
class Reduction(tl.Layer):
    """Reduce `axes`, by default all. They may also be a second input.

    With `keepdims`, they stay in the output with size 1.
    """

    axes: Integers = None
    keepdims: bool = False

    value_inputs = (1,)
    backward_reads: ClassVar[tuple[str, ...]] = ()

    def _axes(self, x: tl.Spec, axes: tl.Spec | None = None) -> tuple[int, ...]:
        asked = optional("axes", self.axes, axes)
        return checked_axes(range(x.ndim) if asked is None else asked, x.ndim)

    def output(self, x: tl.Spec, axes: tl.Spec | None = None) -> tl.Spec:
        return x.with_shape(*_reduced(x.shape, self._axes(x, axes), keepdims=self.keepdims))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return self._axes(*inputs)

    def reduce(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array) -> None:
        """Fill `y`, the output with its axes kept."""
        raise NotImplementedError

    def spread(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array, error: tl.Array) -> None:
        """Fill the input's gradient from `error`, the gradient of `y`."""
        raise NotImplementedError

    @shortcut
    def prepare(self, call: tl.Call) -> Passes:
        axes = self._axes(*call.site.inputs)
        y = call.output.reshape(_reduced(call.input.shape, axes, keepdims=True))
        return (
            lambda: self.reduce(call, axes, y),
            lambda: self.spread(call, axes, y, call.output_gradient.reshape(y.shape)),
        )


@attrs.frozen
class ReduceSum(Reduction):
    """The sum over `axes`."""

    def output(self, x: tl.Spec, axes: tl.Spec | None = None) -> tl.Spec:
        if x.dtype.kind == "b":
            raise tl.UsageError("expects numbers, but got booleans. Cast them first.")
        return super().output(x, axes)

    def reduce(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array) -> None:
        call.input.sum(axis=axes, dtype=y.dtype, keepdims=True, out=y)

    def spread(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array, error: tl.Array) -> None:
        call.xp.copyto(call.input_gradient, error)


@attrs.frozen
class ReduceMean(ReduceSum):
    """The mean over `axes`. That of integers is rounded toward zero."""

    def reduce(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array) -> None:
        super().reduce(call, axes, y)
        call.xp.divide(y, _count(call, axes), out=y, casting="unsafe")

    def spread(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array, error: tl.Array) -> None:
        call.xp.divide(error, _count(call, axes), out=call.input_gradient)


def _count(call: tl.Call, axes: tuple[int, ...]) -> int:
    return math.prod(call.input.shape[axis] for axis in axes)


@attrs.frozen
class ReduceProd(ReduceSum):
    """The product over `axes`."""

    def forward(self, call: tl.Call) -> None:
        axes = self._axes(*call.site.inputs)
        call.output[...] = call.input.prod(axis=axes, keepdims=self.keepdims)

    mixed_axes = Reduction.mixed_axes


@attrs.frozen
class ReduceMax(Reduction):
    """The largest value over `axes`. Elements that tie share the gradient."""

    function: ClassVar[str] = "max"
    backward_reads = ("inputs", "outputs")

    def output(self, x: tl.Spec, axes: tl.Spec | None = None) -> tl.Spec:
        _refuse_empty(x, self._axes(x, axes))
        return super().output(x, axes)

    def reduce(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array) -> None:
        y[...] = getattr(call.xp, self.function)(call.input, axis=axes, keepdims=True)

    def spread(self, call: tl.Call, axes: tuple[int, ...], y: tl.Array, error: tl.Array) -> None:
        gradient: Any = call.input_gradient
        call.xp.equal(call.input, y, out=gradient)
        gradient *= error / gradient.sum(axis=axes, keepdims=True)


@attrs.frozen
class ReduceMin(ReduceMax):
    """The smallest value over `axes`. Elements that tie share the gradient."""

    function = "min"


@attrs.frozen
class ArgMax(tl.Layer):
    """The first position of the largest value along `axis`, as int64."""

    axis: int = -1
    keepdims: bool = False

    def output(self, x: tl.Spec) -> tl.Spec:
        axes = checked_axes([self.axis], x.ndim)
        _refuse_empty(x, axes)
        return tl.Spec(_reduced(x.shape, axes, keepdims=self.keepdims), "int64")

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.xp.argmax(call.input, axis=self.axis, keepdims=self.keepdims)


@attrs.frozen
class ArgSort(tl.Layer):
    """The positions that sort `axis`, as int64. Equal values keep their order."""

    axis: int = -1
    descending: bool = False

    def output(self, x: tl.Spec) -> tl.Spec:
        checked_axes([self.axis], x.ndim)
        if x.dtype.kind == "b":
            raise tl.UsageError("expects numbers, but got booleans. Cast them first.")
        return tl.Spec(x.shape, "int64")

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        x = call.input
        if self.descending:  # Inverting the bits reverses the order of integers of any type.
            x = -x if x.dtype.kind == "f" else ~x
        stable = {"kind": "stable"} if call.xp is np else {}  # CuPy's sort always is.
        call.output[...] = call.xp.argsort(x, axis=self.axis, **stable)


@attrs.frozen
class CumSum(tl.Layer):
    """The running sum along `axis`, which may also be a second input.

    Attributes:
        exclusive: Leave each element out of its own sum.
        reverse: Add up from the end.
    """

    axis: int = -1
    exclusive: bool = False
    reverse: bool = False

    value_inputs = (1,)

    def _axis(self, x: tl.Spec, axis: tl.Spec | None = None) -> int:
        return checked_axes(optional("axis", None, axis) or [self.axis], x.ndim)[0]

    def output(self, x: tl.Spec, axis: tl.Spec | None = None) -> tl.Spec:
        self._axis(x, axis)
        if x.dtype.kind == "b":
            raise tl.UsageError("expects numbers, but got booleans. Cast them first.")
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self._axis(*inputs),)

    def forward(self, call: tl.Call) -> None:
        axis = self._axis(*call.site.inputs)
        order = along(axis, slice(None, None, -1 if self.reverse else 1))
        x, y = call.input[order], call.output[order]
        if self.exclusive:
            y[along(axis, slice(1))] = 0
            x, y = x[along(axis, slice(-1))], y[along(axis, slice(1, None))]
        y[...] = call.xp.cumsum(x, axis)


@attrs.frozen
class CumProd(tl.Layer):
    """The running product along `axis`."""

    axis: int = -1

    def output(self, x: tl.Spec) -> tl.Spec:
        return CumSum(self.axis).output(x)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.xp.cumprod(call.input, self.axis)


@attrs.frozen
class CumMax(tl.Layer):
    """The running maximum along `axis`."""

    axis: int = -1

    def output(self, x: tl.Spec) -> tl.Spec:
        return CumSum(self.axis).output(x)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.xp.maximum.accumulate(call.input, self.axis)


def _refuse_empty(x: tl.Spec, axes: tuple[int, ...]) -> None:
    if not all(x.shape[axis] for axis in axes):
        raise tl.UsageError(f"has nothing to choose from on axes {axes} of shape {x.shape}.")
