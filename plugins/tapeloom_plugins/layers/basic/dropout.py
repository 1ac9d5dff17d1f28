"""Dropout."""

import attrs

import tapeloom as tl


@attrs.frozen
class Dropout(tl.Layer):
    """In training, zero each element with probability `rate` and scale the rest by 1/(1 - rate)."""

    rate: tl.Fraction = 0.5

    backward_reads = ()
    stochastic = True

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind != "f":
            raise tl.UsageError(f"expects floats, but got {x.dtype}.")
        return x

    def is_view(self, site: tl.Site) -> bool:
        return not site.training or self.rate == 0

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"factors": tl.Scratch(site.outputs[0].shape)}

    def forward(self, call: tl.Call) -> None:
        factors = call.scratch["factors"]
        call.random.random(factors.shape, dtype=factors.dtype, out=factors)
        call.xp.greater_equal(factors, self.rate, out=factors)
        factors *= 1 / (1 - self.rate)
        call.xp.multiply(call.input, factors, out=call.output)

    def backward(self, call: tl.Call) -> None:
        call.xp.multiply(call.output_gradient, call.scratch["factors"], out=call.input_gradient)
