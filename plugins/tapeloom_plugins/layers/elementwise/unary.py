"""Mathematical functions of one tensor."""

from typing import ClassVar

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting


@attrs.frozen
class Unary(Broadcasting):
    """y = function(x)."""

    takes_integers: ClassVar[bool] = False

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.dtype.kind not in ("fiu" if self.takes_integers else "f"):
            raise tl.UsageError(f"cannot take {x.dtype}. Cast the input to float first.")
        return x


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

    function = "erf"


@attrs.frozen
class Floor(Unary):
    """x rounded down. Its slope is 0."""

    function = "floor"


@attrs.frozen
class Ceil(Unary):
    """x rounded up. Its slope is 0."""

    function = "ceil"
