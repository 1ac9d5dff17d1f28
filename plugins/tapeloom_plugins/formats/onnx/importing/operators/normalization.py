"""Norms and softmax."""

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.tensors import axes_of, length, xp
from tapeloom_plugins.formats.onnx.importing.translation import ScopedOperator

_MOST_AXES = 64  # NumPy's limit.


def batch_norm(operator: ScopedOperator) -> Results:
    """BatchNormalization. ONNX's momentum is the share of the old statistics, ours of the new."""
    is_training = operator.attribute("training_mode", operator.output_count > 1)
    if not operator.attribute("spatial", 1):
        operator.refuse("spatial=0")
    layer = tl.layers.BatchNorm(
        momentum=round(1 - operator.attribute("momentum", 0.9), 7),
        epsilon=operator.attribute("epsilon", 1e-5),
        biased_variance=True,
    )
    x, weight, bias, mean, variance = operator.inputs
    if is_training and _keeps_no_statistics(operator):
        axes, spread = (0, *range(2, operator.rank(0))), (..., *[None] * (operator.rank(0) - 2))
        even = tl.layers.LayerNorm(axes=axes, epsilon=layer.epsilon, affine=False)(
            operator.tensor(0)
        )
        return even * operator.tensor(1)[spread] + operator.tensor(2)[spread]
    # Otherwise the trainer decides the mode, as for any batch norm.
    return operator.add(layer, x, weight=weight, bias=bias, running_mean=mean, running_var=variance)


def _keeps_no_statistics(operator: ScopedOperator) -> bool:
    """Whether they are the placeholders that PyTorch writes for `track_running_stats=False`."""
    makers = {operator.scope.makers.get(str(name)) for name in operator.inputs[3:]}
    return makers == {"Constant"} and all(np.all(operator.constant(3 + n) == n) for n in (0, 1))


def layer_norm(operator: Operator) -> Results:
    """LayerNormalization and RMSNormalization, over the axes from `axis` on."""
    x, weight, bias = (operator.input(position) for position in range(3))
    first, epsilon = operator.attribute("axis", -1), operator.attribute("epsilon", 1e-5)
    operator.attribute("stash_type")  # The moments always have the input's precision.
    shape = operator.known_shape(0)
    start = first if first < 0 else first - operator.rank(0)
    if abs(first) > (_MOST_AXES if shape is None else len(shape)):
        raise tl.UsageError(f"has axis={first}, which its input lacks.")
    axes = tuple(range(start, 0))
    affine = [operator.known_shape(at) for at in (1, 2) if operator.input(at)]
    layer: tl.layers.LayerNorm | tl.layers.RMSNorm = tl.layers.LayerNorm(
        axes=axes, epsilon=epsilon, bias=bias is not None
    )
    if operator.type == "RMSNormalization":
        layer = tl.layers.RMSNorm(axes=axes, epsilon=epsilon)
    if shape is not None and all(found == shape[first:] for found in affine):
        y = operator.add(layer, x, weight=weight, bias=bias)
    else:  # The scale and the bias broadcast.
        y = operator.add(attrs.evolve(layer, affine=False), x)
        y = operator.add(tl.layers.Multiply(), y, weight)
        y = operator.add(tl.layers.Add(), y, bias) if bias else y
    if operator.used <= {0}:
        return y
    mean, variance = (f(operator.tensor(0), axes, keepdims=True) for f in (xp.mean, xp.var))
    return y, mean, 1 / xp.sqrt(variance + epsilon)


def group_norm(operator: Operator) -> Results:
    """GroupNormalization. Before opset 21, its scale and bias have one element for each group."""
    operator.attribute("stash_type")
    x, weight, bias = operator.inputs
    layer = tl.layers.GroupNorm(
        operator.attribute("num_groups"), operator.attribute("epsilon", 1e-5)
    )
    if operator.opset < 21:
        members = length(operator.tensor(0, 2), 1) // layer.groups
        scales, shifts = (xp.repeat(operator.tensor(at), members) for at in (1, 2))
        return operator.add(layer, x, weight=scales, bias=shifts)
    return operator.add(layer, x, weight=weight, bias=bias)


def instance_norm(operator: Operator) -> tl.Tensor:
    """InstanceNormalization.

    PyTorch also writes group norms with it, and then its scale and bias are Constant nodes that
    were never learned. As plain operands and not a layer's weights, those stay fixed.
    """
    x, epsilon = operator.tensor(0), operator.attribute("epsilon", 1e-5)
    layer = tl.layers.LayerNorm(axes=tuple(range(2, x.ndim)), epsilon=epsilon, affine=False)
    weight, bias = (operator.tensor(at)[(..., *[None] * (x.ndim - 2))] for at in (1, 2))
    return layer(x) * weight + bias


def standardised(operator: Operator) -> tl.Tensor:
    """MeanVarianceNormalization."""
    x = operator.tensor(0)
    axes = axes_of(x, operator.attribute("axes", (0, 2, 3)) or None)
    deviation: tl.Tensor = x.std(axes, keepdims=True) + operator.attribute("epsilon", 1e-9)
    return (x - x.mean(axes, keepdims=True)) / deviation


def unit_norm(operator: Operator) -> tl.Tensor:
    """LpNormalization. A vector of zeros stays so."""
    x, degree = operator.tensor(0, 0), operator.attribute("p", 2)
    if degree not in (1, 2):
        operator.refuse(f"p={degree}")
    layer = tl.layers.ReduceSum(operator.attribute("axis", -1), keepdims=True)
    norm = operator.apply(layer, abs(x)) if degree == 1 else xp.sqrt(operator.apply(layer, x * x))
    return x / xp.where(xp.equal(norm, 0), 1, norm)


def local_response(operator: Operator) -> tl.Tensor:
    """LRN: a division by the mean square of the neighbouring channels."""
    x, size, attribute = operator.tensor(0), operator.attribute("size"), operator.attribute
    squares = tl.layers.Pad(((size - 1) // 2, size // 2), (1,))(x * x)
    total = sum(squares[:, at : at + 1 - size or None] for at in range(size))
    base = attribute("bias", 1.0) + attribute("alpha", 1e-4) / size * total
    return x / xp.power(base, attribute("beta", 0.75))


def softmax(operator: Operator) -> Results:
    """Softmax and LogSoftmax. Before opset 13, they run over all the axes from `axis` on."""
    x, layer = operator.input(0), getattr(tl.layers, operator.type)
    axis = operator.attribute("axis", -1 if operator.opset >= 13 else 1)
    if operator.opset >= 13 or axis in (-1, len(operator.known_shape(0) or ()) - 1):
        return operator.add(layer(axis), x)
    flat = operator.add(layer(-1), operator.add(tl.layers.Flatten(axis), x))
    return operator.add(tl.layers.Reshape(), flat, operator.add(tl.layers.Shape(), x))
