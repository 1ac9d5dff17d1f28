"""Exporters of element-wise maths and reductions. ONNX promotes no types, so these cast."""

import functools

from tapeloom_plugins.formats.onnx.exporting.elements import ELEMENTS, widening
from tapeloom_plugins.formats.onnx.exporting.shapes import argument
from tapeloom_plugins.formats.onnx.exporting.writing import Export, exporters
from tapeloom_plugins.layers.elementwise.broadcasting import promoted

_NAMED = (
    "Subtract Multiply Divide Power Maximum Minimum Negate Abs Sqrt Exp Expm1 Log Log1p Sin Cos "
    "Erf Floor Ceil Equal Greater GreaterOrEqual Less LessOrEqual And Or Not"
)
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def _operands(node: Export, start: int = 0) -> list[str]:
    return [node.cast(position, node.dtype) for position in range(start, len(node.inputs))]


def _named(node: Export) -> str:
    """Write an element-wise layer from the table, at the dtype that holds all its inputs."""
    function = node.layer.function
    typed = node.with_dtype(bool if function.startswith("logical") else promoted(*node.specs))
    return ELEMENTS[function](typed, *_operands(typed))


def _sum(node: Export) -> str:
    return functools.reduce(functools.partial(ELEMENTS["add"], node), _operands(node))


def _remainder(node: Export) -> str:
    if not node.layer.truncated:
        return _named(node)
    return widening(node, lambda wide, *given: wide.add("Mod", *given, fmod=1), *_operands(node))


def _clip(node: Export) -> str:
    limits = (node.layer.minimum, node.layer.maximum)
    return node.add("Clip", node.input, *("" if limit is None else limit for limit in limits))


def _reduction(operator: str, node: Export) -> str:
    axes, keepdims = argument(node, 1, node.layer.axes), int(node.layer.keepdims)
    options = {"keepdims": keepdims, "noop_with_empty_axes": int(bool(axes))}
    return widening(node, lambda wide, x: wide.add(operator, x, axes, **options), node.input)


def _arg_max(node: Export) -> str:
    options = {"axis": node.layer.axis, "keepdims": int(node.layer.keepdims)}
    typed = node.with_dtype(node.specs[0].dtype)
    return widening(typed, lambda wide, x: wide.add("ArgMax", x, **options), node.input, back=False)


def _arg_sort(node: Export) -> str:
    axis, largest = node.layer.axis % node.specs[0].ndim, int(node.layer.descending)
    count = node.add("Shape", node.input, start=axis, end=axis + 1)
    return node.add_many("TopK", 2, node.input, count, axis=axis, largest=largest)[1]


def _sum_of_squares(node: Export) -> str:
    sums = [node.add("ReduceSumSquare", name, keepdims=0) for name in node.inputs]
    return node.add("Reshape", node.add("Sum", *sums), node.integers(1))


EXPORTERS = exporters(
    {
        **dict.fromkeys(_NAMED.split(), _named),
        **{name: functools.partial(_reduction, name) for name in _REDUCTIONS},
        "Add": _sum,
        "Reciprocal": lambda node: node.add("Reciprocal", node.input),
        "MatMul": lambda node: widening(
            node, lambda wide, *given: wide.add("MatMul", *given), *_operands(node)
        ),
        "Remainder": _remainder,
        "CumSum": lambda node: node.add(
            "CumSum",
            node.input,
            node.inputs[1] if len(node.inputs) > 1 else node.constant(node.layer.axis, "int64"),
            exclusive=int(node.layer.exclusive),
            reverse=int(node.layer.reverse),
        ),
        "IsNaN": lambda node: node.add("IsNaN", node.cast(0, "float32")),
        "Where": lambda node: ELEMENTS["where"](node, node.input, *_operands(node, 1)),
        "Cast": lambda node: node.cast(0, node.dtype),
        "Clip": _clip,
        "PReLU": lambda node: node.add("PRelu", node.input, node.parameters["weight"]),
        "ArgMax": _arg_max,
        "ArgSort": _arg_sort,
        "SumOfSquares": _sum_of_squares,
    }
)
