"""An activation as a layer of its own."""

import attrs

import tapeloom as tl


@attrs.frozen
class Activation(tl.Layer):
    """y = function(x), element by element."""

    function: tl.Activation | str

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        tl.Activation.resolve(self.function).apply(call.xp, call.input, call.output)

    def backward(self, call: tl.Call) -> None:
        assert call.input_gradient is not None
        function = tl.Activation.resolve(self.function)
        function.chain(call.xp, call.input, call.output, call.output_gradient, call.input_gradient)
