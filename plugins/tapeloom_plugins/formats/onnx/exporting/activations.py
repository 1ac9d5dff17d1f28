"""Exporters of the activations."""

import math

from tapeloom_plugins.formats.onnx.exporting.traced import traced_activation
from tapeloom_plugins.formats.onnx.exporting.writing import Export, exporters

_TRACED = ("SiLU", "RectifiedSqrt", "RectifiedLog", "RectifiedTanh")


def _gelu(node: Export) -> str:
    add, x = node.add, node.input
    if node.layer.approximate:
        cubic = add("Add", x, add("Mul", add("Pow", x, 3), 0.044715))
        squashed = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        squashed = add("Erf", add("Div", x, math.sqrt(2)))
    return add("Mul", add("Mul", x, add("Add", squashed, 1)), 0.5)


EXPORTERS = exporters(
    {
        "Identity": lambda node: node.input,
        "ReLU": lambda node: node.add("Relu", node.input),
        "LeakyReLU": lambda node: node.add(
            "LeakyRelu", node.input, alpha=node.layer.negative_slope
        ),
        "Tanh": lambda node: node.add("Tanh", node.input),
        "Sigmoid": lambda node: node.add("Sigmoid", node.input),
        "GELU": _gelu,
        "Softplus": lambda node: node.add("Softplus", node.input),
        **dict.fromkeys(_TRACED, traced_activation),
        "ClippedReLU": lambda node: node.add("Clip", node.input, 0, node.layer.ceiling),
        "ELU": lambda node: node.add("Elu", node.input, alpha=node.layer.alpha),
        "HardSigmoid": lambda node: node.add(
            "HardSigmoid", node.input, alpha=node.layer.alpha, beta=node.layer.beta
        ),
        "HardSwish": lambda node: node.add("HardSwish", node.input),
    }
)
