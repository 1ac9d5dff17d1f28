"""Layers that change the type or the range of values."""

from typing import Any, Literal, TypeAlias

import attrs

import tapeloom as tl
from tapeloom_plugins.formulas.contracts import Primitive
from tapeloom_plugins.layers.elementwise.broadcasting import (
    Broadcasting,
    blocks,
    broadcast,
    sum_into,
)

_Signed: TypeAlias = Literal["int8", "int16", "int32", "int64"]
_Unsigned: TypeAlias = Literal["uint8", "uint16", "uint32", "uint64"]


@attrs.frozen
class Cast(tl.Layer, Primitive):
    """x as another `dtype`. `"float"` is the model's own. Integers are rounded toward zero."""

    dtype: Literal["float", "float16", "float32", "float64", "bool", _Signed, _Unsigned] = "float"

    backward_reads = ()

    def output(self, x: tl.Spec) -> tl.Spec:
        return tl.Spec(x.shape, tl.Spec.FLOAT if self.dtype == "float" else self.dtype)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def is_view(self, site: tl.Site) -> bool:
        return bool(site.inputs[0].dtype == site.outputs[0].dtype)

    def forward(self, call: tl.Call) -> None:
        call.xp.copyto(call.output, call.input, casting="unsafe")


@attrs.frozen
class Clip(Broadcasting):
    """min(max(x, `minimum`), `maximum`). For limits that are tensors, use Maximum and Minimum."""

    minimum: float | None = None
    maximum: float | None = None

    function = "clip"

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}. Use Maximum and Minimum.")
        return x

    def value(self, xp: Any, *inputs: Any) -> Any:
        return xp.clip(*inputs, self.minimum, self.maximum)

    def is_view(self, site: tl.Site) -> bool:
        return self.minimum is None and self.maximum is None

    def compute(self, call: tl.Call) -> None:
        call.xp.clip(call.input, self.minimum, self.maximum, out=call.output)


@attrs.frozen
class PReLU(tl.Layer):
    """x above 0, and weight·x otherwise (He and others, 2015).

    The weight has the given `shape` and broadcasts: (channels, 1, 1) suits images.
    """

    shape: tuple[tl.Positive[int], ...] = (1,)

    backward_reads = ("inputs",)

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f" or broadcast(x.shape, self.shape) != x.shape:
            raise tl.UsageError(
                f"expects floats that its weight of shape {self.shape} broadcasts to, "
                f"but got {x.dtype} of shape {x.shape}."
            )
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        return {"weight": tl.Parameter(self.shape, 0.25)}

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"full": tl.Scratch(site.outputs[0].shape, "backward")}

    def forward(self, call: tl.Call) -> None:
        call.xp.minimum(call.input, 0, out=call.output)
        call.xp.multiply(call.output, call.parameters["weight"], out=call.output)
        for x, y in blocks(call.xp, call.input, call.output):
            y += call.xp.maximum(x, 0)

    def backward(self, call: tl.Call) -> None:
        xp, full, error = call.xp, call.scratch["full"], call.output_gradient
        if "weight" in call.parameter_gradients:
            xp.minimum(call.input, 0, out=full)
            full *= error
            sum_into(full, call.parameter_gradients["weight"])
        if call.input_gradient is not None:
            xp.multiply(error, call.parameters["weight"], out=call.input_gradient)
            for x, incoming, outgoing in blocks(xp, call.input, error, call.input_gradient):
                xp.copyto(outgoing, incoming, where=x > 0)
