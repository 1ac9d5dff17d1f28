"""The reductions."""

import math
import operator
from typing import ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.contracts import Primitive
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

    function: ClassVar[str]
    value_inputs = (1,)

    def _axes(self, x: tl.Spec, axes: tl.Spec | None = None) -> tuple[int, ...]:
        asked = optional("axes", self.axes, axes)
        return checked_axes(range(x.ndim) if asked is None else asked, x.ndim)

    def output(self, x: tl.Spec, axes: tl.Spec | None = None) -> tl.Spec:
        reduced = self._axes(x, axes)
        if self.function in ("max", "min"):
            _refuse_empty(x, reduced)
        else:
            _refuse_booleans(x)
        return x.with_shape(*_reduced(x.shape, reduced, keepdims=self.keepdims))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return self._axes(*inputs)

    def forward(self, call: tl.Call) -> None:
        x, axes = call.input, self._axes(*call.site.inputs)
        if self.function == "mean":  # NumPy's own is slower, and warns of an empty input.
            count = math.prod(x.shape[axis] for axis in axes)
            call.xp.divide(
                x.sum(axes, keepdims=self.keepdims), count, call.output, casting="unsafe"
            )
        else:
            call.output[...] = getattr(x, self.function)(axes, keepdims=self.keepdims)


@attrs.frozen
class ReduceSum(Reduction, Primitive):
    """The sum over `axes`."""

    function = "sum"
    backward_reads = ()


@attrs.frozen
class ReduceMean(ReduceSum):
    """The mean over `axes`. That of integers is rounded toward zero."""

    function = "mean"


@attrs.frozen
class ReduceProd(Reduction):
    """The product over `axes`."""

    function = "prod"


@attrs.frozen
class ReduceMax(Reduction, Primitive):
    """The largest value over `axes`. Elements that tie share the gradient."""

    function = "max"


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
        _refuse_booleans(x)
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
        _refuse_booleans(x)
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
class _Accumulation(tl.Layer):
    axis: int = -1

    function: ClassVar[str]

    def output(self, x: tl.Spec) -> tl.Spec:
        return CumSum(self.axis).output(x)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        call.output[...] = operator.attrgetter(self.function)(call.xp)(call.input, self.axis)


@attrs.frozen
class CumProd(_Accumulation):
    """The running product along `axis`."""

    function = "cumprod"


@attrs.frozen
class CumMax(_Accumulation):
    """The running maximum along `axis`."""

    function = "maximum.accumulate"


def _refuse_booleans(x: tl.Spec) -> None:
    if x.dtype.kind == "b":
        raise tl.UsageError("expects numbers, but got booleans. Cast them first.")


def _refuse_empty(x: tl.Spec, axes: tuple[int, ...]) -> None:
    if not all(x.shape[axis] for axis in axes):
        raise tl.UsageError(f"has nothing to choose from on axes {axes} of shape {x.shape}.")
