"""Layers whose outputs depend only on shapes and constants, and so are computed just once."""

import math
from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes


def _frozen_array(value: object) -> tl.Array:
    try:
        array = np.array(value, order="C")
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise tl.UsageError(f"Constant's value must be a number or an array, not {value!r:.80}.")
    array.flags.writeable = False
    return array


def _contents(array: tl.Array) -> tuple[object, ...]:
    return array.shape, array.dtype.name, array.tobytes()


@attrs.frozen
class Constant(tl.Layer):
    """A fixed number or array: `Constant(0.5)()`. Floats get the model's type, or `dtype`."""

    value: Any = attrs.field(converter=_frozen_array, eq=_contents)
    dtype: Literal["float32", "float64"] | None = None

    def output(self) -> tl.Spec:
        own = tl.Spec.FLOAT if self.value.dtype.kind == "f" else self.value.dtype
        return tl.Spec(self.value.shape, self.dtype or own)

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.xp.asarray(self.value)


@attrs.frozen
class Shape(tl.Layer):
    """The input's sizes, `x.shape[start:stop]`, as int64."""

    start: int = 0
    stop: int | None = None

    shape_inputs = (0,)

    def output(self, x: tl.Spec) -> tl.Spec:
        return tl.Spec((len(x.shape[self.start : self.stop]),), "int64")

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.xp.asarray(call.site.inputs[0].shape[self.start : self.stop])


@attrs.frozen
class Range(tl.Layer):
    """Called on (start, stop, step): start, start + step and so on, up to but excluding stop."""

    value_inputs = (0, 1, 2)

    def output(self, start: tl.Spec, stop: tl.Spec, step: tl.Spec) -> tl.Spec:
        first, last, stride = _numbers(start, stop, step)
        if stride == 0:
            raise tl.UsageError("has a step of 0, so it would never reach its stop.")
        dtype = np.result_type(start.dtype, stop.dtype, step.dtype)
        if dtype.kind == "f" and any(spec.is_free for spec in (start, stop, step)):
            return start.with_shape(sizes.Size.unknown())
        count = (
            math.ceil((last - first) / stride) if dtype.kind == "f" else -((first - last) // stride)
        )
        return tl.Spec((sizes.maximum(count, 0),), dtype)

    def forward(self, call: tl.Call) -> None:
        first, _, stride = _numbers(*call.site.inputs)
        call.output[...] = first + stride * call.xp.arange(call.output.size)


def _numbers(*specs: Any) -> list[Any]:
    return [spec.value.item() for spec in specs]
