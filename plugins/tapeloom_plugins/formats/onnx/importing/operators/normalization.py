"""Batch norm, layer norm and softmax."""

from typing import Any

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, UnknownValueError

_MOST_AXES = 64  # NumPy's limit.


def batch_norm(operator: Operator) -> Any:
    """BatchNormalization. ONNX's momentum is the share of the old statistics, ours of the new."""
    for name, usual in (("spatial", 1), ("training_mode", 0)):
        if (found := operator.attribute(name, usual)) != usual:
            operator.refuse(f"{name}={found}")
    layer = tl.layers.BatchNorm(
        momentum=round(1 - operator.attribute("momentum", 0.9), 7),
        epsilon=operator.attribute("epsilon", 1e-5),
        biased_variance=True,
    )
    x, weight, bias, mean, variance = operator.inputs
    return operator.add(layer, x, weight=weight, bias=bias, running_mean=mean, running_var=variance)


def layer_norm(operator: Operator) -> Any:
    """LayerNormalization, over the axes from `axis` on."""
    x, weight, bias = (operator.input(position) for position in range(3))
    first, epsilon = operator.attribute("axis", -1), operator.attribute("epsilon", 1e-5)
    operator.attribute("stash_type")  # The moments always have the input's precision.
    shape = operator.known_shape(0)
    if first >= 0 and shape is None:
        raise UnknownValueError(f"needs the number of axes of {x!r} to be known.")
    if abs(first) > (_MOST_AXES if shape is None else len(shape)):
        raise tl.UsageError(f"has axis={first}, which its input lacks.")
    axes = tuple(range(first if first < 0 else first - len(shape or ()), 0))
    affine = [operator.known_shape(at) for at in (1, 2) if operator.input(at)]
    if shape is not None and all(found == shape[first:] for found in affine):
        layer = tl.layers.LayerNorm(axes=axes, epsilon=epsilon, bias=bias is not None)
        y = operator.add(layer, x, weight=weight, bias=bias)
    else:  # The scale and the bias broadcast.
        y = operator.add(tl.layers.LayerNorm(axes=axes, epsilon=epsilon, affine=False), x)
        y = operator.add(tl.layers.Multiply(), y, weight)
        y = operator.add(tl.layers.Add(), y, bias) if bias else y
    if operator.used <= {0}:
        return y
    average = tl.layers.ReduceMean(axes, keepdims=True)
    mean = operator.add(average, x)
    centred = operator.add(tl.layers.Subtract(), x, mean)
    variance = operator.add(average, operator.add(tl.layers.Multiply(), centred, centred))
    variance = operator.add(tl.layers.Add(), variance, operator.dtype(0).type(epsilon))
    return y, mean, operator.add(tl.layers.Reciprocal(), operator.add(tl.layers.Sqrt(), variance))


def softmax(operator: Operator) -> Any:
    """Softmax and LogSoftmax. Before opset 13, they run over all the axes from `axis` on."""
    x, layer = operator.input(0), getattr(tl.layers, operator.type)
    axis = operator.attribute("axis", -1 if operator.opset >= 13 else 1)
    if operator.opset >= 13 or axis in (-1, len(operator.known_shape(0) or ()) - 1):
        return operator.add(layer(axis), x)
    flat = operator.add(layer(-1), operator.add(tl.layers.Flatten(axis), x))
    return operator.add(tl.layers.Reshape(), flat, operator.add(tl.layers.Shape(), x))
