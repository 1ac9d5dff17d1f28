"""Operators that reduce, accumulate or rank along axes."""

from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.indexing import along_axis
from tapeloom_plugins.formats.onnx.importing.operators.shapes import integers
from tapeloom_plugins.formats.onnx.importing.operators.tensors import (
    as_tensor,
    axis_of,
    floating,
    length,
    positions,
    xp,
)


def _settings(operator: Operator) -> tuple[Any, bool, str | None]:
    """Return the axes, keepdims, and the input that gives the axes if they are not stored.

    No axes means all of them, unless `noop_with_empty_axes`.
    """
    axes, given = integers(operator, "axes", 1)
    if given and operator.known_shape(1) == (0,):
        given = None
    none = () if operator.attribute("noop_with_empty_axes", 0) else None
    return None if given else axes or none, bool(operator.attribute("keepdims", 1)), given


def reduction(operator: Operator) -> Results:
    """A reduction that a layer matches."""
    axes, keepdims, given = _settings(operator)
    return operator.add(getattr(tl.layers, operator.type)(axes, keepdims), operator.input(0), given)


def summed(operator: Operator) -> tl.Tensor:
    """A reduction that is a function of a sum."""
    (axes, keepdims, given), x = _settings(operator), operator.tensor(0, 0)

    def total(terms: tl.Tensor) -> tl.Tensor:
        return operator.apply(tl.layers.ReduceSum(axes, keepdims), terms, given)

    match operator.type:
        case "ReduceL1":
            return total(abs(x))
        case "ReduceSumSquare":
            return total(x * x)
        case "ReduceL2":
            return as_tensor(xp.sqrt(floating(total(x * x))), x.dtype)
        case "ReduceLogSum":
            return as_tensor(xp.log(total(x)), x.dtype)
    largest = operator.apply(tl.layers.ReduceMax(axes, keepdims=True), floating(x), given)
    # The sum is 1 or more unless every term is -inf, where the limit keeps the gradient finite.
    shifted = total(xp.exp(x - xp.where(xp.isfinite(largest), largest, 0))).clip(0.5)
    return as_tensor(total(largest) + xp.log(shifted), x.dtype)


def running_sum(operator: Operator) -> Results:
    """CumSum."""
    flags = {name: bool(operator.attribute(name, 0)) for name in ("exclusive", "reverse")}
    if (axis := operator.constant(1)) is None:
        return operator.add(tl.layers.CumSum(**flags), *operator.inputs)
    return operator.add(tl.layers.CumSum(int(axis.item()), **flags), operator.input(0))


def arg_extreme(operator: Operator) -> Results:
    """ArgMax and ArgMin."""
    x, axis = operator.input(0), operator.attribute("axis", 0)
    if operator.type == "ArgMin" and operator.dtype(0).kind == "f":
        x = operator.add(tl.layers.Negate(), x)
    elif operator.type == "ArgMin":  # Flipping every bit reverses the order, and cannot overflow.
        x = operator.add(tl.layers.Subtract(), ~np.zeros((), operator.dtype(0)), x)
    layer = tl.layers.ArgMax(axis, bool(operator.attribute("keepdims", 1)))
    if not operator.attribute("select_last_index", 0):
        return operator.add(layer, x)
    from_end = operator.add(layer, operator.add(tl.layers.Slice(axes=axis, steps=-1), x))
    size = operator.add(tl.layers.Gather(), operator.add(tl.layers.Shape(), x), axis)
    return operator.add(tl.layers.Subtract(), operator.add(tl.layers.Subtract(), size, 1), from_end)


def hard_max(operator: Operator) -> tl.Tensor:
    """Hardmax. Before opset 13, it runs over all the axes from `axis` on."""
    x = operator.tensor(0)
    axis = axis_of(x, operator.attribute("axis", -1 if operator.opset >= 13 else 1))
    rows = x if operator.opset >= 13 else x.reshape([*(length(x, at) for at in range(axis)), -1])
    places = positions(rows, axis)[(..., *[None] * (rows.ndim - axis - 1))]
    marks = as_tensor(xp.equal(places, rows.argmax(axis, keepdims=True)), float)
    return tl.layers.Reshape()(marks, tl.layers.Shape()(x))


def top_k(operator: Operator) -> Results:
    """TopK. Of equal values, the earlier comes first."""
    x = operator.tensor(0)
    axis = axis_of(x, operator.attribute("axis", -1))
    operator.attribute("sorted")  # If not, any order is right.
    order = tl.layers.ArgSort(axis, descending=bool(operator.attribute("largest", 1)))(x)
    count = operator.attribute("k") if operator.opset < 10 else operator.tensor(1, 0).reshape(())
    indices = order[(*[slice(None)] * axis, slice(count))]
    return along_axis(x, indices, axis), indices
