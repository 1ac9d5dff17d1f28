"""Arithmetic on two tensors."""

from typing import ClassVar

import attrs

import tapeloom as tl
from tapeloom_plugins.formulas.activations import table_slope
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting, broadcast, promoted


@attrs.frozen
class Arithmetic(Broadcasting):
    """y = function(a, b), for the array module's function of that name."""

    function: ClassVar[str]
    backward_reads: ClassVar[tuple[str, ...]] = ("inputs",)

    def output(self, a: tl.Spec, b: tl.Spec) -> tl.Spec:
        if promoted(a, b).kind == "b":
            raise tl.UsageError("expects numbers, but got two boolean inputs. Cast them first.")
        return tl.Spec(broadcast(a.shape, b.shape), promoted(a, b))

    def forward(self, call: tl.Call) -> None:
        getattr(call.xp, self.function)(*call.inputs, out=call.output, dtype=call.output.dtype)

    def partial(self, call: tl.Call, position: int, out: tl.Array) -> None:
        slope = table_slope(self.function, position, call.xp, call.output, *call.inputs)
        call.xp.multiply(call.output_gradient, slope, out=out)


def _refuse_zero(divisor: tl.Array) -> None:
    if not divisor.all():
        raise tl.UsageError("was asked to divide an integer by zero.")


@attrs.frozen
class Subtract(Arithmetic):
    """a - b."""

    function = "subtract"
    backward_reads = ()


@attrs.frozen
class Multiply(Arithmetic):
    """a · b."""

    function = "multiply"


@attrs.frozen
class Divide(Arithmetic):
    """a / b. The quotient of two integers is rounded toward zero."""

    function = "divide"

    def forward(self, call: tl.Call) -> None:
        if call.output.dtype.kind == "f":
            super().forward(call)
            return
        a, b = call.inputs
        _refuse_zero(b)
        call.xp.floor_divide(a - call.xp.fmod(a, b), b, out=call.output)

    def partial(self, call: tl.Call, position: int, out: tl.Array) -> None:
        a, b = call.inputs
        call.xp.divide(call.output_gradient, b, out=out)
        if position:
            out *= a
            out /= b
            call.xp.negative(out, out=out)


@attrs.frozen
class Power(Arithmetic):
    """a to the power b."""

    function = "power"
    backward_reads = ("inputs", "outputs")

    def forward(self, call: tl.Call) -> None:
        if call.output.dtype.kind != "f" and (call.inputs[1] < 0).any():
            raise tl.UsageError("cannot raise an integer to a negative power. Cast it to float.")
        super().forward(call)


@attrs.frozen
class Remainder(Arithmetic):
    """a modulo b, with the sign of b or, if `truncated`, that of a."""

    truncated: bool = False

    backward_reads = ("inputs", "outputs")

    def forward(self, call: tl.Call) -> None:
        if call.output.dtype.kind != "f":
            _refuse_zero(call.inputs[1])
        (call.xp.fmod if self.truncated else call.xp.remainder)(*call.inputs, out=call.output)

    def partial(self, call: tl.Call, position: int, out: tl.Array) -> None:
        a, b = call.inputs
        call.xp.multiply(call.output_gradient, (call.output - a) / b if position else 1, out=out)


@attrs.frozen
class Maximum(Arithmetic):
    """The larger of a and b. Where they tie, they share the gradient."""

    function = "maximum"
    backward_reads = ("inputs", "outputs")

    def partial(self, call: tl.Call, position: int, out: tl.Array) -> None:
        call.xp.equal(*call.inputs, out=out)
        out *= -0.5
        out += call.inputs[position] == call.output
        out *= call.output_gradient


@attrs.frozen
class Minimum(Maximum):
    """The smaller of a and b. Where they tie, they share the gradient."""

    function = "minimum"
