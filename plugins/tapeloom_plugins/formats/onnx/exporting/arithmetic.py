"""Exporters of element-wise maths and reductions. ONNX promotes no types, so these cast."""

import functools

from tapeloom_plugins.formats.onnx.exporting.elements import element, widened
from tapeloom_plugins.formats.onnx.exporting.shapes import argument
from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.layers.elementwise.broadcasting import promoted


def _operands(node: Export, start: int = 0) -> list[str]:
    return [node.cast(position, node.dtype) for position in range(start, len(node.inputs))]


def named(node: Export) -> str:
    """An element-wise layer from the table, at the dtype that holds all its inputs."""
    function = node.layer.function
    typed = node.with_dtype(bool if function.startswith("logical") else promoted(*node.specs))
    if function == "fmod":
        return widened(typed, "Mod", *_operands(typed), fmod=1)
    return element(typed, function, *_operands(typed))


def total(node: Export) -> str:
    """Add."""
    return functools.reduce(functools.partial(element, node, "add"), _operands(node))


def where(node: Export) -> str:
    """Where."""
    return element(node, "where", node.input, *_operands(node, 1))


def product(node: Export) -> str:
    """MatMul."""
    return widened(node, "MatMul", *_operands(node))


def reduction(node: Export) -> str:
    """A reduction, which has the name of its operator."""
    axes, keepdims = argument(node, 1, node.layer.axes), int(node.layer.keepdims)
    options = {"keepdims": keepdims, "noop_with_empty_axes": int(bool(axes))}
    return widened(node, type(node.layer).__name__, node.input, axes=axes, **options)


def running_sum(node: Export) -> str:
    """CumSum."""
    layer = node.layer
    axis = node.inputs[1] if len(node.inputs) > 1 else node.constant(layer.axis, "int64")
    flags = {"exclusive": int(layer.exclusive), "reverse": int(layer.reverse)}
    return widened(node, "CumSum", node.input, axes=axis, **flags)


def arg_max(node: Export) -> str:
    """ArgMax."""
    typed, keepdims = node.with_dtype(node.specs[0].dtype), int(node.layer.keepdims)
    return widened(typed, "ArgMax", node.input, axis=node.layer.axis, keepdims=keepdims)


def arg_sort(node: Export) -> str:
    """ArgSort."""
    axis, largest = node.layer.axis % node.specs[0].ndim, int(node.layer.descending)
    count = node.add("Shape", node.input, start=axis, end=axis + 1)
    return node.add_many("TopK", 2, node.input, count, axis=axis, largest=largest)[1]
