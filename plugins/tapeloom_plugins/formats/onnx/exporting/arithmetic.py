"""Exporters of element-wise maths and reductions. ONNX promotes no types, so these cast."""

import functools

from tapeloom_plugins.formats.onnx.exporting.elements import ELEMENTS, remainder
from tapeloom_plugins.formats.onnx.exporting.shapes import argument
from tapeloom_plugins.formats.onnx.exporting.writing import Export, exporters
from tapeloom_plugins.layers.elementwise.broadcasting import promoted

_SAME_NAME = ("Abs", "Reciprocal", "Sqrt", "Exp", "Log", "Sin", "Cos", "Erf", "Floor", "Ceil")
_OPERATORS = {
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Divide": "Div",
    "Power": "Pow",
    "Maximum": "Max",
    "Minimum": "Min",
    "Negate": "Neg",
    **{name: name for name in (*_SAME_NAME, "MatMul", "And", "Or", "Not")},
}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def _operands(node: Export, start: int = 0) -> list[str]:
    return [node.cast(position, node.dtype) for position in range(start, len(node.inputs))]


def _operator(operator: str, node: Export) -> str:
    return node.add(operator, *_operands(node))


def _comparison(operator: str, node: Export) -> str:
    common = promoted(*node.specs)
    if common.kind == "b" and operator != "Equal":
        common = "int32"
    return node.add(operator, node.cast(0, common), node.cast(1, common))


def _remainder(node: Export) -> str:
    if node.layer.truncated:
        return node.add("Mod", *_operands(node), fmod=1)
    return remainder(node, *_operands(node))


def _clip(node: Export) -> str:
    limits = (node.layer.minimum, node.layer.maximum)
    return node.add("Clip", node.input, *("" if limit is None else limit for limit in limits))


def _reduction(operator: str, node: Export) -> str:
    axes, keepdims = argument(node, 1, node.layer.axes), int(node.layer.keepdims)
    return node.add(
        operator, node.input, axes, keepdims=keepdims, noop_with_empty_axes=int(bool(axes))
    )


def _arg_sort(node: Export) -> str:
    axis, largest = node.layer.axis % node.specs[0].ndim, int(node.layer.descending)
    count = node.add("Shape", node.input, start=axis, end=axis + 1)
    return node.add_many("TopK", 2, node.input, count, axis=axis, largest=largest)[1]


def _sum_of_squares(node: Export) -> str:
    sums = [node.add("ReduceSumSquare", name, keepdims=0) for name in node.inputs]
    return node.add("Reshape", node.add("Sum", *sums), node.integers(1))


EXPORTERS = exporters(
    {
        **{name: functools.partial(_operator, operator) for name, operator in _OPERATORS.items()},
        **{name: functools.partial(_comparison, name) for name in _COMPARISONS},
        **{name: functools.partial(_reduction, name) for name in _REDUCTIONS},
        "Add": lambda node: functools.reduce(functools.partial(node.add, "Add"), node.inputs),
        "Remainder": _remainder,
        "Log1p": lambda node: ELEMENTS["log1p"](node, *_operands(node)),
        "Expm1": lambda node: ELEMENTS["expm1"](node, *_operands(node)),
        "CumSum": lambda node: node.add(
            "CumSum",
            node.input,
            node.inputs[1] if len(node.inputs) > 1 else node.constant(node.layer.axis, "int64"),
            exclusive=int(node.layer.exclusive),
            reverse=int(node.layer.reverse),
        ),
        "IsNaN": lambda node: node.add("IsNaN", node.cast(0, "float32")),
        "Where": lambda node: node.add("Where", node.input, *_operands(node, 1)),
        "Cast": lambda node: node.cast(0, node.dtype),
        "Clip": _clip,
        "PReLU": lambda node: node.add("PRelu", node.input, node.parameters["weight"]),
        "ArgMax": lambda node: node.add(
            "ArgMax", node.input, axis=node.layer.axis, keepdims=int(node.layer.keepdims)
        ),
        "ArgSort": _arg_sort,
        "SumOfSquares": _sum_of_squares,
    }
)
