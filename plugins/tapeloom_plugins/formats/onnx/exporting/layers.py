"""Exporters of the activations, and of the dense, embedding and normalising layers."""

import math

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.traced import traced
from tapeloom_plugins.formats.onnx.exporting.writing import Export, tensor_type

# Our name for each, and ONNX's operator with the setting behind each of its attributes.
_ALIKE: dict[str, tuple[str, dict[str, str]]] = {
    "ReLU": ("Relu", {}),
    "LeakyReLU": ("LeakyRelu", {"alpha": "negative_slope"}),
    "PReLU": ("PRelu", {}),
    "ELU": ("Elu", {"alpha": "alpha"}),
    "HardSigmoid": ("HardSigmoid", {"alpha": "alpha", "beta": "beta"}),
    "Softmax": ("Softmax", {"axis": "axis"}),
    "LogSoftmax": ("LogSoftmax", {"axis": "axis"}),
    "Shape": ("Shape", {"start": "start", "end": "stop"}),
}


def one_operator(node: Export) -> str:
    """A layer or activation that an operator matches: by default the one of the same name."""
    name = type(node.layer).__name__
    operator, settings = _ALIKE.get(name, (name, {}))
    attributes = {key: getattr(node.layer, setting) for key, setting in settings.items()}
    return node.add(operator, *node.inputs, *node.parameters.values(), **attributes)


def clip(node: Export) -> str:
    """Clip and ClippedReLU."""
    layer = node.layer
    is_layer = isinstance(layer, tl.Layer)
    limits = (node.layer.minimum, node.layer.maximum) if is_layer else (0, layer.ceiling)
    return node.add("Clip", node.input, *("" if limit is None else limit for limit in limits))


def gelu(node: Export) -> str:
    """GELU, in the operators that runtimes know how to fuse."""
    add, x = node.add, node.input
    if node.layer.approximate:
        cubic = add("Add", x, add("Mul", add("Pow", x, 3), 0.044715))
        squashed = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        squashed = add("Erf", add("Div", x, math.sqrt(2)))
    return add("Mul", add("Mul", x, add("Add", squashed, 1)), 0.5)


def activation(node: Export) -> str:
    """Activation."""
    return node.activate(node.layer.function, node.input)


def embedding(node: Export) -> str:
    """Embedding."""
    return node.add("Gather", node.parameters["weight"], node.cast(0, "int64"))


def dense(node: Export) -> str:
    """Dense."""
    weight, bias = node.parameters["weight"], node.parameters.get("bias", "")
    if node.specs[0].ndim == 2:
        sums = node.add("Gemm", node.input, weight, bias, transB=1)
    else:
        sums = node.add("MatMul", node.input, node.add("Transpose", weight))
        sums = node.add("Add", sums, bias) if bias else sums
    return node.activate(node.layer.activation, sums)


def batch_norm(node: Export) -> str | list[str]:
    """BatchNorm."""
    layer, given, x = node.layer, node.parameters, node.specs[0]
    if x.ndim == 1:
        return traced(node)
    ones, axis, order = np.ones(x.shape[layer.axis]), layer.axis % x.ndim, list(range(x.ndim))
    order[1], order[axis] = axis, 1

    def swapped(value: str) -> str:
        return value if axis == 1 else node.add("Transpose", value, perm=order)

    affine = (
        [given["weight"], given["bias"]] if layer.affine else map(node.constant, (ones, 0 * ones))
    )
    inputs = swapped(node.input), *affine, given["running_mean"], given["running_var"]
    settings = {"epsilon": layer.epsilon, "momentum": 1 - layer.momentum}
    return swapped(node.add("BatchNormalization", *inputs, **settings))


def layer_norm(node: Export) -> str | list[str]:
    """LayerNorm. The operator takes a weight, and the last axes."""
    layer, ndim = node.layer, node.specs[0].ndim
    axes = sorted(int(axis) % ndim for axis in np.atleast_1d(layer.axes))
    if not layer.affine or axes != list(range(axes[0], ndim)):
        return traced(node)
    affine = node.parameters["weight"], node.parameters.get("bias", "")
    return node.add("LayerNormalization", node.input, *affine, axis=axes[0], epsilon=layer.epsilon)


def noise(node: Export) -> str:
    """Noise."""
    operator = f"Random{node.layer.distribution.title()}Like"
    return node.add(operator, node.input, dtype=tensor_type(node.dtype))
