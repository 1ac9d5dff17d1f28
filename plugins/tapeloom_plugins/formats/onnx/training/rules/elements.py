"""Gradients of element-wise operators, from the table of derivatives and activations' slopes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.elements import OPERATORS
from tapeloom_plugins.formats.onnx.exporting.writing import tensor_type
from tapeloom_plugins.formats.onnx.training.backward import Back, Rule
from tapeloom_plugins.formats.onnx.training.calculating import calculate
from tapeloom_plugins.formulas.derivatives import SLOPES
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.tracer import Tracer, expression_of

# The operators that a formula never gives, in the form of `SLOPES`.
_OTHER_SLOPES: dict[str, Callable[..., Any]] = {
    "Reciprocal": lambda y, x: -y * y,
    "Relu": lambda y, x: y > 0,
    "Sigmoid": SLOPES["sigmoid"],
    "PRelu": lambda y, x, weight: (np.where(x > 0, 1.0, weight), np.minimum(x, 0)),
    "Mod": lambda y, a, b: (1, (y - a) / b),
    "Sum": lambda y, *parts: (1,) * len(parts),
}


def _chained(slopes: Callable[..., Any], back: Back, position: int) -> str:
    """Multiply the output's gradient by the slope for one operand."""

    def gradient_of(gradient: Any, y: Any, *operands: Any) -> Mapping[str, Any]:
        found = slopes(y, *operands)
        slope = Tracer(expression_of(found[position] if isinstance(found, tuple) else found))
        if back.is_guarded and slope.expression.number is None:
            return {"part": np.where(gradient == 0, 0.0, gradient * slope)}
        return {"part": gradient * slope}

    inputs = back.gradient, back.y, *back.operation.inputs
    return back.narrowed(
        calculate(back.export, gradient_of, *inputs, like=slopes)["part"], position
    )


def _activate(back: Back, position: int) -> str:
    activation: tl.Activation = back.setting("setting")

    @functools.wraps(activation.slope)
    def slope(y: Any, x: Any) -> Any:
        return activation.slope(xp, x, y)

    return _chained(slope, back, position)


def _where(back: Back, position: int) -> str:
    branches: list[str | float] = [back.gradient, 0]
    chosen = back.add("Where", back.x, *branches[:: 1 if position == 1 else -1])
    return back.narrowed(chosen, position)


def _clip(back: Back, position: int) -> str:
    add, x = back.add, back.x
    # A limit gets the gradient of the elements that it moved.
    holds = add(("Equal", "Less", "Greater")[position], x, back.y)
    return back.narrowed(add("Where", holds, back.gradient, 0), position)


def _cast(back: Back, position: int) -> str | None:
    return None if position else back.add("Cast", back.gradient, to=_type(back))


def _type(back: Back) -> int:
    return tensor_type(back.values.dtype(back.x))


_BY_OPERATOR = {operator: SLOPES[name] for name, operator in OPERATORS.items() if name in SLOPES}
RULES: dict[str, Rule] = {
    **{
        name: functools.partial(_chained, slopes)
        for name, slopes in (SLOPES | _BY_OPERATOR | _OTHER_SLOPES).items()
    },
    "activate": _activate,
    "where": _where,
    "Where": _where,
    "Clip": _clip,
    "Cast": _cast,
    "CastLike": _cast,
    "Identity": lambda back, _: back.gradient,
    "scale gradient": lambda back, _: back.add("Mul", back.gradient, back.setting("setting")),
}
