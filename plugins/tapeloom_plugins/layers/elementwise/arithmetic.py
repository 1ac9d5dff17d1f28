"""Arithmetic on two tensors."""

from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting, broadcast, promoted


@attrs.frozen
class Arithmetic(Broadcasting):
    """y = function(a, b)."""

    def output(self, a: tl.Spec, b: tl.Spec) -> tl.Spec:
        if promoted(a, b).kind == "b":
            raise tl.UsageError("expects numbers, but got two boolean inputs. Cast them first.")
        return tl.Spec(broadcast(a.shape, b.shape), promoted(a, b))

    def forward(self, call: tl.Call) -> None:
        if call.site.outputs[0].dtype.kind == "f":
            super().forward(call)
        else:
            call.output[...] = self.on_integers(call.xp, *call.inputs)

    def on_integers(self, xp: Any, a: tl.Array, b: tl.Array) -> Any:
        """Return y for integers, or refuse them."""
        return getattr(xp, self.function)(a, b)

    backward = Broadcasting.backward
    mixed_axes = Broadcasting.mixed_axes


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
    backward_reads = ("inputs",)


@attrs.frozen
class Divide(Arithmetic):
    """a / b. The quotient of two integers is rounded toward zero."""

    function = "divide"

    def on_integers(self, xp: Any, a: tl.Array, b: tl.Array) -> Any:
        _refuse_zero(b)
        return a // b + xp.where((a < 0) != (b < 0), a % b, 0).astype(bool)


@attrs.frozen
class Power(Arithmetic):
    """a to the power b."""

    function = "power"

    def on_integers(self, xp: Any, a: tl.Array, b: tl.Array) -> Any:
        if (b < 0).any():
            raise tl.UsageError("cannot raise an integer to a negative power. Cast it to float.")
        return a**b


@attrs.frozen
class Remainder(Arithmetic):
    """a modulo b, with the sign of b or, if `truncated`, that of a."""

    truncated: bool = False

    @property
    def function(self) -> str:  # type: ignore[override]
        return "fmod" if self.truncated else "remainder"

    def on_integers(self, xp: Any, a: tl.Array, b: tl.Array) -> Any:
        _refuse_zero(b)
        return super().on_integers(xp, a, b)


@attrs.frozen
class Maximum(Arithmetic):
    """The larger of a and b. Where they tie, they share the gradient."""

    function = "maximum"
    backward_reads = ("inputs",)

    def on_integers(self, xp: Any, a: tl.Array, b: tl.Array) -> Any:
        if a.dtype == object or b.dtype == object:  # Sizes, which need not say which is larger.
            return np.frompyfunc(getattr(sizes, self.function), 2, 1)(a, b)
        return super().on_integers(xp, a, b)


@attrs.frozen
class Minimum(Maximum):
    """The smaller of a and b. Where they tie, they share the gradient."""

    function = "minimum"
