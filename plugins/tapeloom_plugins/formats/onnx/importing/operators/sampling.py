"""Operators that draw random numbers, as a policy does to choose its action."""

import numpy as np
import onnx

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator
from tapeloom_plugins.formats.onnx.importing.operators.tensors import as_tensor
from tapeloom_plugins.formats.onnx.importing.reading import element_type


def random(operator: Operator) -> tl.Tensor:
    """Bernoulli, Multinomial, and RandomNormal and RandomUniform with their Like forms."""
    kind, attribute = operator.type.removesuffix("Like"), operator.attribute
    attribute("seed")  # The model's own seed decides what is drawn.
    if operator.inputs:
        x = operator.tensor(0, 2 if kind == "Multinomial" else 0)
    else:
        x = tl.layers.Expand(attribute("shape"))(tl.layers.Constant(0.0)())
    code = attribute("dtype", onnx.TensorProto.INT32 if kind == "Multinomial" else None)
    dtype = x.dtype if code is None else element_type(code)
    uniform, normal = tl.layers.Noise("uniform"), tl.layers.Noise("normal")
    match kind:
        case "RandomNormal":
            drawn = attribute("mean", 0.0) + attribute("scale", 1.0) * normal(x)
        case "RandomUniform":
            low = attribute("low", 0.0)
            drawn = low + (attribute("high", 1.0) - low) * uniform(x)
        case "Bernoulli":
            drawn = uniform(x) < x
        case _:  # The class is the number of cumulative probabilities that a draw has passed.
            cumulative = tl.layers.Softmax()(x).cumsum(1)[:, None]
            totals = cumulative[..., -1:]
            draws = uniform(totals * np.ones((attribute("sample_size", 1), 1), "int64"))
            drawn = (cumulative / totals <= draws).sum(2)
    return as_tensor(drawn, dtype)
