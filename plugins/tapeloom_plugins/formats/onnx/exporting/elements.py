"""The table for ONNX: the operators that give each element-wise operation its value in NumPy.

Each function takes a node whose dtype is that of the operands, and the operands' names.
"""

import math
from collections.abc import Callable

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.writing import Export, tensor_type

OPERATORS = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "rint": "Round",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    **{name: name.title() for name in ("add", "sign", "exp", "log", "sqrt", "floor", "ceil")},
    **{name: name.title() for name in ("erf", "less", "greater", "equal")},
    **{name + h: name.title() + h for name in ("sin", "cos", "tan") for h in ("", "h")},
    **{f"arc{name}{h}": f"A{name}{h}" for name in ("sin", "cos", "tan") for h in ("", "h")},
}


def remainder(node: Export, a: str, b: str) -> str:
    """Return the remainder that has the sign of `b`."""
    add = node.add
    if node.dtype.kind != "f":
        return add("Mod", a, b)
    # For floats ONNX has only the truncated form, which is off by b where the signs differ.
    truncated = add("Mod", a, b, fmod=1)
    opposed = add("Less", add("Mul", truncated, add("Sign", b)), 0)
    return add("Where", opposed, add("Add", truncated, b), truncated)


def _floor_divide(node: Export, a: str, b: str) -> str:
    add = node.add
    whole = add("Div", add("Sub", a, remainder(node, a, b)), b)
    if node.dtype.kind != "f":
        return whole
    return add("Where", add("Equal", b, 0), add("Div", a, b), add("Round", whole))


def _log1p(node: Export, x: str) -> str:
    """With u = 1 + x as it is rounded, ln(u)·x / (u - 1) cancels the error of that rounding."""
    add = node.add
    u = add("Add", x, 1)
    corrected = add("Mul", add("Log", u), add("Div", x, add("Sub", u, 1)))
    return add("Where", add("Or", add("Equal", u, 1), add("Equal", u, math.inf)), x, corrected)


def _expm1(node: Export, x: str) -> str:
    """Likewise, with u = exp(x), (u - 1)·x / ln(u) is accurate near 0."""
    add = node.add
    u = add("Exp", x)
    plain = add("Sub", u, 1)
    near = add("Where", add("Equal", u, 1), x, add("Mul", plain, add("Div", x, add("Log", u))))
    return add("Where", add("Less", add("Abs", x), 1), near, plain)


def _log_add_exp(node: Export, a: str, b: str) -> str:
    add = node.add
    gap = add("Neg", add("Abs", add("Sub", a, b)))
    gap = add("Where", add("Equal", a, b), 0, gap)  # Equal infinities have no difference.
    return add("Add", add("Max", a, b), _log1p(node, add("Exp", gap)))


def _arctan2(node: Export, y: str, x: str) -> str:
    add = node.add

    def is_negative(value: str) -> str:  # The reciprocal tells -0 from 0.
        return add("Less", add("Add", value, add("Reciprocal", value)), 0)

    is_diagonal = add("Equal", add("Abs", y), add("Abs", x))  # Infinities have no quotient.
    slope = add("Where", is_diagonal, add("Sign", add("Mul", y, add("Sign", x))), add("Div", y, x))
    angle = add("Atan", slope)
    turned = add("Add", angle, add("Where", is_negative(y), -math.pi, math.pi))
    return add("Where", is_negative(x), turned, angle)


def _where(node: Export, condition: str, a: str, b: str) -> str:
    add = node.add
    if node.dtype.kind != "b":
        return widened(node, lambda wide, *given: wide.add("Where", condition, *given), a, b)
    # ONNX Runtime has no Where for truth values.
    return add("Or", add("And", condition, a), add("And", add("Not", condition), b))


def _chain(node: Export, a: str, b: str) -> str:
    add = node.add
    return add("Where", add("Or", add("Equal", a, 0), add("Equal", b, 0)), 0, add("Mul", a, b))


_SPELLED_OUT: dict[str, Callable[..., str]] = {
    "clip": lambda node, x, low, high: node.add("Min", node.add("Max", x, low), high),
    "stop": lambda node, x: x,
    "surrogate": lambda node, x, other: x,
    "chain": _chain,
    # ONNX Runtime's Sigmoid is 0 below -18, which a later product or quotient would show.
    "sigmoid": lambda node, x: node.add(
        "Reciprocal", node.add("Add", node.add("Exp", node.add("Neg", x)), 1)
    ),
    "remainder": remainder,
    "floor_divide": _floor_divide,
    "log1p": _log1p,
    "expm1": _expm1,
    "logaddexp": _log_add_exp,
    "arctan2": _arctan2,
}


def element(node: Export, name: str, *operands: str) -> str:
    """Write the element-wise operation of this name."""
    if name == "where":
        return _where(node, *operands)
    if name == "not_equal":
        return node.add("Not", widened(node, "Equal", *operands))
    if name.startswith("logical"):
        return node.add(name.removeprefix("logical_").title(), *operands)
    if (operator := OPERATORS.get(name) or _SPELLED_OUT.get(name)) is None:
        raise tl.UsageError(f"uses the operation {name!r}, which has no ONNX form.")
    return widened(node, operator, *operands)


def widened(
    node: Export, operator: str | Callable[..., str], *operands: str, axes: str = "", **options: int
) -> str:
    """Add an operator, or call `operator(node, *operands)`, in a dtype that runtimes have it for.

    Narrow integers become int64. A number that results is cast back, and wraps round as in NumPy.
    """
    if node.dtype.kind == "f" or node.dtype in ("int32", "int64"):
        if callable(operator):
            return operator(node, *operands)
        return node.add(operator, *operands, axes, **options)
    wide = (node.add("Cast", operand, to=tensor_type("int64")) for operand in operands)
    result = widened(node.with_dtype("int64"), operator, *wide, axes=axes, **options)
    is_number = callable(operator) or not operator.startswith(("Less", "Greater", "Equal", "Arg"))
    return node.add("Cast", result, to=tensor_type(node.dtype)) if is_number else result
