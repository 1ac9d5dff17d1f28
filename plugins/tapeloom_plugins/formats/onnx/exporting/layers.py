"""Exporters of the dense, embedding and normalising layers."""

import numpy as np

from tapeloom_plugins.formats.onnx.exporting.writing import Export, exporters, tensor_type


def _dense(node: Export) -> str:
    weight, bias = node.parameters["weight"], node.parameters.get("bias", "")
    if node.specs[0].ndim == 2:
        sums = node.add("Gemm", node.input, weight, bias, transB=1)
    else:
        sums = node.add("MatMul", node.input, node.add("Transpose", weight))
        sums = node.add("Add", sums, bias) if bias else sums
    if node.layer.activation == "softmax":
        return node.add("Softmax", sums, axis=-1)
    return node.activate(node.layer.activation, sums)


def _batch_norm(node: Export) -> str:
    layer, given, x = node.layer, node.parameters, node.specs[0]
    ones = np.ones(x.shape[layer.axis])
    affine = [given["weight"], given["bias"]] if layer.affine else [ones, 0 * ones]
    names = [name if isinstance(name, str) else node.constant(name) for name in affine]
    names += [given["running_mean"], given["running_var"]]
    source, order = node.input, list(range(max(x.ndim, 2)))
    axis = layer.axis % x.ndim if x.ndim > 1 else 1
    order[1], order[axis] = axis, 1  # A swap undoes itself.
    if x.ndim == 1:
        source = node.add("Unsqueeze", source, node.integers(0))
    if axis != 1:
        source = node.add("Transpose", source, perm=order)
    result = node.add(
        "BatchNormalization", source, *names, epsilon=layer.epsilon, momentum=1 - layer.momentum
    )
    if axis != 1:
        result = node.add("Transpose", result, perm=order)
    return node.add("Squeeze", result, node.integers(0)) if x.ndim == 1 else result


def _layer_norm(node: Export) -> str:
    add, layer, ndim = node.add, node.layer, node.specs[0].ndim
    axes = sorted(int(axis) % ndim for axis in np.atleast_1d(layer.axes))
    if layer.affine and axes == list(range(axes[0], ndim)):
        affine = node.parameters["weight"], node.parameters.get("bias", "")
        return add("LayerNormalization", node.input, *affine, axis=axes[0], epsilon=layer.epsilon)
    centred = add("Sub", node.input, add("ReduceMean", node.input, node.integers(*axes)))
    variance = add("ReduceMean", add("Mul", centred, centred), node.integers(*axes))
    result = add("Div", centred, add("Sqrt", add("Add", variance, layer.epsilon)))
    others = [axis for axis in range(ndim) if axis not in axes]
    for role, operator in (("weight", "Mul"), ("bias", "Add")):
        if role in node.parameters:
            spread = add("Unsqueeze", node.parameters[role], node.integers(*others))
            result = add(operator, result, spread)
    return result


def _noise(node: Export) -> str:
    operator = f"Random{node.layer.distribution.title()}Like"
    return node.add(operator, node.input, dtype=tensor_type(node.dtype))


EXPORTERS = exporters(
    {
        "Dense": _dense,
        "Activation": lambda node: node.activate(node.layer.function, node.input),
        "Embedding": lambda node: node.add(
            "Gather", node.parameters["weight"], node.cast(0, "int64")
        ),
        "Dropout": lambda node: node.input,
        "Noise": _noise,
        "BatchNorm": _batch_norm,
        "LayerNorm": _layer_norm,
        "Softmax": lambda node: node.add("Softmax", node.input, axis=node.layer.axis),
        "LogSoftmax": lambda node: node.add("LogSoftmax", node.input, axis=node.layer.axis),
    }
)
