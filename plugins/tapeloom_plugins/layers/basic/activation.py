"""An activation as a layer of its own."""

from collections.abc import Mapping
from typing import Literal

import attrs

import tapeloom as tl
from tapeloom.extend import Shared
from tapeloom.internal import Operand
from tapeloom_plugins.formulas.contracts import Primitive, has_own_forward


@attrs.frozen
class Activation(tl.Layer, Primitive):
    """y = function(x), element by element. `"softmax"` wires a `Softmax` instead."""

    function: Literal["softmax"] | tl.Activation | str

    def __call__(
        self,
        *inputs: Operand | None,
        name: str | None = None,
        parameters: Mapping[str, Operand | Shared] | None = None,
    ) -> tl.Tensor:
        is_softmax = self.function == "softmax" and not has_own_forward(self)
        layer = tl.layers.Softmax() if is_softmax else self
        return tl.Layer.__call__(layer, *inputs, name=name, parameters=parameters)

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        if self.function == "softmax":
            tl.layers.Softmax().forward(call)
        else:
            tl.Activation.resolve(self.function).apply(call.xp, call.input, call.output)

    def backward(self, call: tl.Call) -> None:
        assert call.input_gradient is not None
        function = tl.Activation.resolve(self.function)
        function.chain(call.xp, call.input, call.output, call.output_gradient, call.input_gradient)
