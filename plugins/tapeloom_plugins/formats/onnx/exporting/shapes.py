"""Exporters of constants, and of the layers that rearrange, cut, pad and index."""

from collections.abc import Callable

import numpy as np

from tapeloom.extend import sizes
from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import END, Export, exporters
from tapeloom_plugins.formulas.expressions import leaf
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.tracer import Tracer


def argument(node: Export, position: int, setting: tuple[int, ...] | int | None) -> str:
    """Return whole numbers, given as an input or a setting, as a vector; `""` if there are none."""
    if position < len(node.inputs) and node.inputs[position]:
        name = node.cast(position, "int64")
        return name if node.specs[position].ndim else node.add("Reshape", name, node.integers(1))
    return "" if setting is None else node.integers(*np.atleast_1d(setting))


def _count(node: Export, position: int, setting: tuple[int, ...] | int | None) -> int | None:
    if position < len(node.inputs) and node.inputs[position]:
        return int(node.specs[position].size)
    return None if setting is None else int(np.size(setting))


def _traced(node: Export, function: Callable[[Tracer], Tracer]) -> str:
    """Write a function of the first input that only moves its elements."""
    result = function(Tracer(leaf("x", node.specs[0].shape)))
    return translate(node, {"y": result.expression}, {"x": node.input})["y"]


def _flatten(node: Export) -> str:
    axis = len(node.specs[0].shape[: node.layer.axis])
    if axis == 1:
        return node.add("Flatten", node.input)
    return node.add("Reshape", node.input, node.integers(*[0] * axis, -1))


def _reshape(node: Export) -> str:
    shape = argument(node, 1, node.layer.shape)
    return node.add("Reshape", node.input, shape, allowzero=int(node.layer.allow_zero))


def _with_axes(operator: str, node: Export) -> str:
    if _count(node, 1, node.layer.axes) == 0:  # Runtimes read an empty list as all axes.
        return node.input
    return node.add(operator, node.input, argument(node, 1, node.layer.axes))


def _transpose(node: Export) -> str:
    axes, ndim = node.layer.axes, node.specs[0].ndim
    return node.add("Transpose", node.input, perm=[axis % ndim for axis in axes] if axes else None)


def _slice(node: Export) -> str:
    layer = node.layer
    if all(spec is None or not spec.is_free for spec in node.specs[1:]):
        cuts = layer.cuts(*node.specs)[:-1]
        if any((cut.step or 1) < 0 and (cut.start or 0) < -1 for cut in cuts):
            return _traced(node, lambda x: x[tuple(cuts)])  # ONNX clamps such a start otherwise.
    settings = list(enumerate((layer.starts, layer.stops, layer.axes, layer.steps), 1))
    starts, stops, axes, steps = (argument(node, *pair) for pair in settings)
    if not (starts and stops):
        count = max(_count(node, *pair) or 0 for pair in settings)
        given = node.specs[4].value if layer.steps is None and steps else layer.steps
        ahead = np.broadcast_to(np.greater(1 if given is None else given, 0), count)
        starts = starts or node.integers(*np.where(ahead, 0, -1))
        stops = stops or node.integers(*np.where(ahead, END, -END))
    return node.add("Slice", node.input, starts, stops, axes, steps)


def _split(node: Export) -> list[str]:
    count, parts, axis = len(node.outputs), node.layer.parts, node.layer.axis
    if isinstance(parts, int):
        return node.add_many("Split", count, node.input, axis=axis, num_outputs=parts)
    return node.add_many("Split", count, node.input, argument(node, 1, parts), axis=axis)


def _scalar(node: Export, position: int) -> str:
    name = node.cast(position, node.dtype)
    return node.add("Reshape", name, node.integers()) if node.specs[position].ndim else name


def _pad(node: Export) -> str:
    layer = node.layer
    if layer.mode in ("reflect", "wrap") and not any(s and s.is_free for s in node.specs[1:3]):
        amounts = layer.amounts(*node.specs[:3])
        room = (
            sizes.lowest(n - max(pair))
            for n, pair in zip(node.specs[0].shape, amounts, strict=True)
        )
        if min(map(min, amounts)) >= 0 and min(room) < 1:  # Runtimes pad only within the axis.
            return _traced(node, lambda x: xp.pad(x, amounts, layer.mode))
    given = len(node.inputs) > 3 and node.inputs[3]
    value = _scalar(node, 3) if given else layer.value
    if layer.axes is None or layer.pads is None or any(node.inputs[1:3]):
        pads, axes = argument(node, 1, layer.pads), argument(node, 2, layer.axes)
    else:  # ONNX Runtime misreads `axes` when it moves a Transpose past a Pad, so list them all.
        amounts = np.zeros((2, node.specs[0].ndim), int)
        amounts[:, np.atleast_1d(layer.axes)] = np.reshape(layer.pads, (2, -1))
        pads, axes = node.integers(*amounts.flat), ""
    return node.add("Pad", node.input, pads, value, axes, mode=layer.mode)


def _scatter(node: Export) -> str:
    reduction = {"multiply": "mul"}.get(node.layer.reduction, node.layer.reduction)
    x, _, updates = node.inputs
    return node.add("ScatterND", x, node.cast(1, "int64"), updates, reduction=reduction)


def _repeat_rows(node: Export) -> str:
    axis, trailing = node.layer.like_axis, node.specs[0].ndim - node.layer.axis - 1
    rows = node.add("Shape", node.inputs[1], start=axis, end=axis + 1)
    if trailing:
        rows = node.add("Concat", rows, node.integers(*[1] * trailing), axis=0)
    return node.add("Expand", node.input, rows)


EXPORTERS = exporters(
    {
        "Constant": lambda node: node.constant(node.layer.value),
        "Shape": lambda node: node.add(
            "Shape", node.input, start=node.layer.start or None, end=node.layer.stop
        ),
        "Range": lambda node: node.add("Range", *(_scalar(node, at) for at in range(3))),
        "Flatten": _flatten,
        "Reshape": _reshape,
        "Squeeze": lambda node: _with_axes("Squeeze", node),
        "Unsqueeze": lambda node: _with_axes("Unsqueeze", node),
        "Transpose": _transpose,
        "Expand": lambda node: node.add("Expand", node.input, argument(node, 1, node.layer.shape)),
        "RepeatRows": _repeat_rows,
        "Concatenate": lambda node: node.add(
            "Concat",
            *(node.cast(at, node.dtype) for at in range(len(node.inputs))),
            axis=node.layer.axis,
        ),
        "Slice": _slice,
        "Split": _split,
        "Pad": _pad,
        "Gather": lambda node: node.add(
            "Gather", node.input, node.cast(1, "int64"), axis=node.layer.axis
        ),
        "ScatterND": _scatter,
    }
)
