"""Operators that read, write and mark positions."""

from typing import Literal

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results, UnknownValueError
from tapeloom_plugins.formats.onnx.importing.operators.tensors import (
    as_tensor,
    axis_of,
    count_to,
    positions,
    xp,
)
from tapeloom_plugins.formats.onnx.importing.reading import element_type

_REDUCTIONS: dict[str, Literal["add", "multiply", "max", "min"] | None] = {
    "none": None,
    "add": "add",
    "mean": "add",
    "mul": "multiply",
    "max": "max",
    "min": "min",
}


def _grid(x: tl.Tensor, axis: int) -> tl.Tensor:
    """Return the positions along an axis, shaped to broadcast against `x`."""
    return positions(x, axis)[(..., *[None] * (x.ndim - axis - 1))]


def _places(indices: tl.Tensor, axis: int) -> tuple[tl.Tensor, ...]:
    """Return the subscript that is `indices` on `axis`, and their own position on the others."""
    indices = as_tensor(indices, "int64")
    return tuple(indices if at == axis else _grid(indices, at) for at in range(indices.ndim))


def along_axis(x: tl.Tensor, indices: tl.Tensor, axis: int) -> tl.Tensor:
    """Return `take_along_axis`, for indices that may be shorter than `x` on the other axes."""
    if indices.ndim != x.ndim:
        raise tl.UsageError(f"needs indices with {x.ndim} axes, but they have {indices.ndim}.")
    return x[_places(indices, axis)]


def gather_elements(operator: Operator) -> tl.Tensor:
    """GatherElements."""
    x = operator.tensor(0)
    return along_axis(x, operator.tensor(1), axis_of(x, operator.attribute("axis", 0)))


def gather_nd(operator: Operator) -> tl.Tensor:
    """GatherND."""
    if (depth := (operator.known_shape(1) or (None,))[-1]) is None:
        raise UnknownValueError(f"needs the last axis of {operator.input(1)!r} to be fixed.")
    x, indices = operator.tensor(0), operator.tensor(1, last=depth)
    columns = [indices[..., at] for at in range(depth)]
    batch = [_grid(columns[0], at) for at in range(operator.attribute("batch_dims", 0))]
    return x[(*batch, *columns)]


def scatter(operator: Operator) -> tl.Tensor:
    """ScatterND, and ScatterElements with its old name Scatter."""
    if (reduction := operator.attribute("reduction", "none")) not in _REDUCTIONS:
        operator.refuse(f"reduction={reduction!r}")
    rows: str | tl.Tensor | None = operator.input(1)
    if operator.type != "ScatterND":
        indices = operator.tensor(1)
        places = _places(indices, axis_of(indices, operator.attribute("axis", 0)))
        shape = tl.layers.Shape()(indices)
        rows = xp.stack([tl.layers.Expand()(place, shape) for place in places], -1)
    layer, x = tl.layers.ScatterND(_REDUCTIONS.get(reduction)), operator.tensor(0, 0)
    y = operator.apply(layer, x, rows, operator.input(2))
    if reduction != "mean":
        return y
    counts = operator.apply(layer, xp.ones_like(x), rows, xp.ones_like(operator.tensor(2, 0)))
    return y / counts if x.dtype is None else y // xp.maximum(counts, 1)


def one_hot(operator: Operator) -> tl.Tensor:
    """OneHot. An index that is out of range marks nothing."""
    values = operator.setting(2, 1)
    indices = as_tensor(operator.tensor(0), "int64")
    depth = as_tensor(operator.tensor(1, 0), "int64").reshape(())
    if operator.opset >= 11:
        indices = xp.where(indices < 0, indices + depth, indices)
    marks = xp.equal(indices[..., None], count_to(depth))
    marks = xp.moveaxis(marks, -1, operator.attribute("axis", -1))
    return xp.where(marks, values[1], values[0])


def triangle(operator: Operator) -> tl.Tensor:
    """Trilu."""
    x, offset = operator.tensor(0), operator.optional(1, 0)
    above = _grid(x, x.ndim - 1) - _grid(x, x.ndim - 2) - (0 if offset is None else offset)
    return xp.where(
        above >= 0 if operator.attribute("upper", 1) else above <= 0, x, as_tensor(0, x.dtype)
    )


def eye(operator: Operator) -> Results:
    """EyeLike."""
    x, code = operator.tensor(0, 2), operator.attribute("dtype")
    marks = xp.equal(_grid(x, 1) - _grid(x, 0), operator.attribute("k", 0))
    dtype = operator.dtype(0) if code is None else element_type(code)
    return operator.add(tl.layers.Cast(operator.type_name(dtype)), marks)


def reverse_sequence(operator: Operator) -> tl.Tensor:
    """ReverseSequence."""
    x, lengths = operator.tensor(0), operator.tensor(1, 1)
    batch, time = operator.attribute("batch_axis", 1), operator.attribute("time_axis", 0)
    if {batch, time} != {0, 1}:
        raise tl.UsageError(f"needs the axes 0 and 1, but has {batch} and {time}.")
    rows, steps = positions(x, batch), positions(x, time)
    rows, steps, lengths = (
        xp.expand_dims(vector, axis)
        for vector, axis in ((rows, time), (steps, batch), (lengths, time))
    )
    steps = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return x[steps, rows] if time == 0 else x[rows, steps]
