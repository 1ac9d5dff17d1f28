"""Mathematical functions of one tensor."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.activations import table_slope
from tapeloom_plugins.layers.activations.normal import normal_cdf

_BLOCK = 16384  # Elements at a time: temporaries stay small and in cache.


def blocks(xp: Any, *arrays: tl.Array) -> Iterator[list[tl.Array]]:
    """Yield matching flat pieces of contiguous arrays of one size."""
    flat = [array.reshape(-1) for array in arrays]
    length = _BLOCK if xp is np else max(flat[0].size, 1)
    for start in range(0, flat[0].size, length):
        yield [array[start : start + length] for array in flat]


@attrs.frozen
class Unary(tl.Layer):
    """y = function(x), for the array module's function of that name."""

    function: ClassVar[str]
    takes_integers: ClassVar[bool] = False

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind not in ("fiu" if self.takes_integers else "f"):
            raise tl.UsageError(f"cannot take {x.dtype}. Cast the input to float first.")
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def value(self, xp: Any, x: Any) -> Any:
        """Return y."""
        return getattr(xp, self.function)(x)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        """Return dy/dx."""
        return table_slope(self.function, 0, xp, y, x)

    def forward(self, call: tl.Call) -> None:
        getattr(call.xp, self.function)(call.input, out=call.output)

    def backward(self, call: tl.Call) -> None:
        xp, gradient = call.xp, call.input_gradient
        assert gradient is not None
        for x, y, error, out in blocks(xp, call.input, call.output, call.output_gradient, gradient):
            xp.multiply(error, self.slope(xp, x, y), out=out)


@attrs.frozen
class Abs(Unary):
    """|x|."""

    function = "absolute"
    takes_integers = True


@attrs.frozen
class Negate(Unary):
    """-x."""

    function = "negative"
    takes_integers = True


@attrs.frozen
class Reciprocal(Unary):
    """1 / x."""

    function = "reciprocal"


@attrs.frozen
class Sqrt(Unary):
    """√x."""

    function = "sqrt"


@attrs.frozen
class Exp(Unary):
    """exp(x)."""

    function = "exp"


@attrs.frozen
class Log(Unary):
    """ln(x)."""

    function = "log"


@attrs.frozen
class Expm1(Unary):
    """exp(x) - 1, accurate near 0."""

    function = "expm1"


@attrs.frozen
class Log1p(Unary):
    """ln(1 + x), accurate near 0."""

    function = "log1p"


@attrs.frozen
class Sin(Unary):
    """sin(x)."""

    function = "sin"


@attrs.frozen
class Cos(Unary):
    """cos(x)."""

    function = "cos"


@attrs.frozen
class Erf(Unary):
    """The error function."""

    def value(self, xp: Any, x: Any) -> Any:
        # Near 0 the subtraction would cancel most digits, so the series takes over.
        square = x * x
        series = x * (2 / math.sqrt(math.pi)) * (1 - square * (1 / 3 - square / 10))
        return xp.where(square < 1e-4, series, 2 * normal_cdf(xp, x * math.sqrt(2)) - 1)

    def forward(self, call: tl.Call) -> None:
        for x, y in blocks(call.xp, call.input, call.output):
            y[...] = self.value(call.xp, x)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return xp.exp(-x * x) * (2 / math.sqrt(math.pi))


@attrs.frozen
class Floor(Unary):
    """x rounded down. It has no gradient."""

    function = "floor"
    differentiable = False


@attrs.frozen
class Ceil(Unary):
    """x rounded up. It has no gradient."""

    function = "ceil"
    differentiable = False
