"""Element-wise operators that no single layer matches."""

import math
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.plain import chained, gelu
from tapeloom_plugins.formats.onnx.importing.operators.tensors import (
    as_tensor,
    axis_of,
    floating,
    xp,
)


def named(operator: Operator) -> Results:
    """An operator that is one of NumPy's functions."""
    name: Any = "rint" if operator.type == "Round" else operator.type.replace("A", "arc").lower()
    return operator.add(tl.layers.Elementwise(name), *operator.inputs)


def mean(operator: Operator) -> Results:
    """Mean."""
    return operator.add(tl.layers.Divide(), chained(operator), np.int64(len(operator.inputs)))


def formula(operator: Operator) -> tl.Tensor:
    """An operator that is a short formula of its inputs."""
    x, other, attribute = operator.tensor(0, 0), operator.optional(1, 0), operator.attribute
    activation = tl.layers.Activation
    match operator.type:
        case "Celu":
            alpha = attribute("alpha", 1.0)
            return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0, x) / alpha))
        case "Selu":
            function = tl.activations.ELU(attribute("alpha", 1.6732632423543772))
            return xp.multiply(attribute("gamma", 1.0507009873554805), activation(function)(x))
        case "Mish":
            return x * xp.tanh(activation("softplus")(x))
        case "Softsign":
            return x / (1 + abs(x))
        case "ThresholdedRelu":
            return xp.where(x > attribute("alpha", 1.0), x, 0)
        case "Shrink":
            bias, limit = attribute("bias", 0.0), attribute("lambd", 0.5)
            shrunk = xp.where(x < -limit, x + bias, xp.where(x > limit, x - bias, 0))
            return as_tensor(shrunk, x.dtype)
        case "Swish" | "SwiGLU":
            gate = x * activation("sigmoid")(attribute("alpha", 1.0) * x)
            return gate if other is None else gate * other
        case "GeGLU":
            return activation(gelu(operator))(x) * other
        case "Xor":
            return x ^ other
    # IsInf. Nothing equals NaN, which so stands for a sign that is not looked for.
    low = -math.inf if attribute("detect_negative", 1) else math.nan
    high = math.inf if attribute("detect_positive", 1) else math.nan
    return xp.equal(x, low) | xp.equal(x, high)


def quantization(operator: Operator) -> tl.Tensor:
    """QuantizeLinear and DequantizeLinear, where a model really takes or gives the integers."""
    operator.attribute("saturate")  # It only concerns 8-bit floats, which are refused.
    x, axis = operator.tensor(0), operator.attribute("axis", 1)
    scale, zero = operator.setting(1), operator.setting(2) if operator.input(2) else None
    offset = 0 if zero is None else floating(zero)
    if operator.known_shape(1) not in ((), (1,)):
        after = (..., *[None] * (x.ndim - axis_of(x, axis) - 1))
        scale, offset = scale[after], 0 if zero is None else floating(zero)[after]
    if operator.type == "DequantizeLinear":
        return (floating(x) - offset) * scale
    limits = np.iinfo("uint8" if zero is None else str(zero.dtype))
    rounded = xp.rint(x / scale) + offset
    return as_tensor(rounded.clip(limits.min, limits.max), limits.dtype)
