"""The layers that apply one of NumPy's element-wise functions."""

from typing import Literal

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting, broadcast, promoted


def _layer(
    name: str, function: str, summary: str, reads: tuple[str, ...] = tl.Layer.backward_reads
) -> type[Broadcasting]:
    """Return a class with no settings. `reads` is what its gradient needs."""
    members = {"__module__": __name__, "__doc__": summary, "backward_reads": reads}
    return attrs.frozen(type(name, (Broadcasting,), {"function": function, **members}))


Subtract = _layer("Subtract", "subtract", "a - b.", ())
Multiply = _layer("Multiply", "multiply", "a · b.", ("inputs",))
Divide = _layer("Divide", "divide", "a / b. The quotient of two integers is rounded toward zero.")
Power = _layer("Power", "power", "a to the power b.")
Maximum = _layer("Maximum", "maximum", "The larger of two. Ties share the gradient.", ("inputs",))
Minimum = _layer("Minimum", "minimum", "The smaller of two. Ties share the gradient.", ("inputs",))

Abs = _layer("Abs", "absolute", "|x|.")
Negate = _layer("Negate", "negative", "-x.")
Reciprocal = _layer("Reciprocal", "reciprocal", "1 / x.")
Sqrt = _layer("Sqrt", "sqrt", "√x.")
Exp = _layer("Exp", "exp", "exp(x).")
Expm1 = _layer("Expm1", "expm1", "exp(x) - 1, accurate near 0.")
Log = _layer("Log", "log", "ln(x).")
Log1p = _layer("Log1p", "log1p", "ln(1 + x), accurate near 0.")
Sin = _layer("Sin", "sin", "sin(x).")
Cos = _layer("Cos", "cos", "cos(x).")
Erf = _layer("Erf", "erf", "The error function.")
Floor = _layer("Floor", "floor", "x rounded down. Its slope is 0.")
Ceil = _layer("Ceil", "ceil", "x rounded up. Its slope is 0.")

Equal = _layer("Equal", "equal", "Whether a = b.")
Greater = _layer("Greater", "greater", "Whether a > b.")
GreaterOrEqual = _layer("GreaterOrEqual", "greater_equal", "Whether a ≥ b.")
Less = _layer("Less", "less", "Whether a < b.")
LessOrEqual = _layer("LessOrEqual", "less_equal", "Whether a ≤ b.")
And = _layer("And", "logical_and", "Whether a and b are both true.")
Or = _layer("Or", "logical_or", "Whether a or b is true.")
Not = _layer("Not", "logical_not", "Whether x is false.")
IsNaN = _layer("IsNaN", "isnan", "Whether x is NaN.")


@attrs.frozen
class Elementwise(Broadcasting):
    """NumPy's or SciPy's `function` of its inputs. `"stop"` is the input, with a slope of 0."""

    function: Literal[  # type: ignore[misc]
        "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh",
        "sign", "rint", "gammaln", "stop",
        "arctan2", "logaddexp", "floor_divide", "not_equal", "logical_xor", "clip",
    ]  # fmt: skip


@attrs.frozen
class Remainder(Broadcasting):
    """a modulo b, with the sign of b or, if `truncated`, that of a."""

    truncated: bool = False

    @property
    def function(self) -> str:  # type: ignore[override]
        return "fmod" if self.truncated else "remainder"


@attrs.frozen
class Where(Broadcasting):
    """Called on (condition, a, b): a where the condition holds, and b elsewhere."""

    function = "where"

    def output(self, condition: tl.Spec, a: tl.Spec, b: tl.Spec) -> tl.Spec:
        if condition.dtype.kind != "b":
            raise tl.UsageError(f"expects a boolean condition first, but got {condition.dtype}.")
        return tl.Spec(broadcast(condition.shape, a.shape, b.shape), promoted(a, b))

    def compute(self, call: tl.Call) -> None:
        condition, a, b = call.inputs
        call.output[...] = b
        call.xp.copyto(call.output, a, where=condition)
