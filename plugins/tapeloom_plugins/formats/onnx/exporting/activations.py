"""Exporters of the activations."""

import math

from tapeloom_plugins.formats.onnx.exporting.writing import Export, exporters


def _gelu(node: Export) -> str:
    add, x = node.add, node.input
    if node.layer.approximate:
        cubic = add("Add", x, add("Mul", add("Pow", x, 3), 0.044715))
        squashed = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        squashed = add("Erf", add("Div", x, math.sqrt(2)))
    return add("Mul", add("Mul", x, add("Add", squashed, 1)), 0.5)


def _rectified_plus_one(node: Export) -> str:
    return node.add("Add", node.add("Relu", node.input), 1)


def _rectified_tanh(node: Export) -> str:
    squashed = node.add("Tanh", node.add("Add", node.input, 1))
    return node.add("Where", node.add("LessOrEqual", node.input, 0), 0, squashed)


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
        "SiLU": lambda node: node.add("Mul", node.input, node.add("Sigmoid", node.input)),
        "Softplus": lambda node: node.add("Softplus", node.input),
        "RectifiedSqrt": lambda node: node.add(
            "Sub", node.add("Sqrt", _rectified_plus_one(node)), 1
        ),
        "RectifiedLog": lambda node: node.add("Log", _rectified_plus_one(node)),
        "RectifiedTanh": _rectified_tanh,
        "ClippedReLU": lambda node: node.add("Clip", node.input, 0, node.layer.ceiling),
        "ELU": lambda node: node.add("Elu", node.input, alpha=node.layer.alpha),
        "HardSigmoid": lambda node: node.add(
            "HardSigmoid", node.input, alpha=node.layer.alpha, beta=node.layer.beta
        ),
        "HardSwish": lambda node: node.add("HardSwish", node.input),
    }
)
