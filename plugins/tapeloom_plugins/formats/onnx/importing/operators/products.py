"""Operators that multiply by a weight."""

from typing import Any

import tapeloom as tl
from tapeloom.extend import Use
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.tensors import as_tensor, xp


def _weight_shape(operator: Operator) -> tl.Shape | None:
    """Return the shape of the second factor, if it is a matrix of weights that suits Dense."""
    shape: Any = None if operator.is_data(1) else operator.known_shape(1)
    suits = shape and len(shape) == 2 and all(shape) and operator.dtype(1).kind == "f"
    return shape if suits else None


def matmul(operator: Operator) -> Results:
    """MatMul."""
    a, b = operator.inputs
    if (shape := _weight_shape(operator)) is None:
        return operator.add(tl.layers.MatMul(), a, b)
    return operator.add(tl.layers.Dense(shape[1], bias=False), a, weight=Use(str(b), True))


def gemm(operator: Operator) -> Results:
    """Gemm: alpha·A·B + beta·C, where A and B may be stored transposed."""
    a, b, c = (operator.input(position) for position in range(3))
    alpha, beta = operator.attribute("alpha", 1.0), operator.attribute("beta", 1.0)
    transposed, c = bool(operator.attribute("transB", 0)), c if beta else None
    if operator.attribute("transA", 0):
        rank = len(operator.known_shape(0) or ()) or 2
        a = operator.add(tl.layers.Transpose((*range(rank - 2), -1, -2)), a) if rank > 1 else a

    def scaled(value: str, factor: float) -> str:
        if factor == 1:
            return value
        if operator.dtype(0).kind != "f" and factor != int(factor):
            operator.refuse("a fractional alpha or beta on integers")
        return operator.add(tl.layers.Multiply(), value, operator.dtype(0).type(factor))

    if (shape := _weight_shape(operator)) is None:
        b = operator.add(tl.layers.Transpose(), b) if transposed else b
        product = operator.add(tl.layers.MatMul(), a, b)
    else:
        units, weight = shape[0 if transposed else 1], Use(str(b), not transposed)
        plain = c and alpha == beta == 1 and not operator.is_data(2)
        if plain and operator.known_shape(2) == (units,):
            return operator.add(tl.layers.Dense(units), a, weight=weight, bias=c)
        product = operator.add(tl.layers.Dense(units, bias=False), a, weight=weight)
    product = scaled(product, alpha)
    return operator.add(tl.layers.Add(), product, scaled(c, beta)) if c else product


def prelu(operator: Operator) -> Results:
    """PRelu."""
    x, slope = operator.inputs
    return operator.add(tl.layers.PReLU(operator.shape(1)), x, weight=slope)


def einsum(operator: Operator) -> tl.Tensor:
    """Einsum."""
    operands = [operator.tensor(position) for position in range(len(operator.inputs))]
    return as_tensor(xp.einsum(operator.attribute("equation"), *operands), operands[0].dtype)
