"""Exporters of constants, and of the layers that rearrange, cut, pad and index."""

import numpy as np

from tapeloom.extend import sizes
from tapeloom_plugins.formats.onnx.exporting.traced import traced
from tapeloom_plugins.formats.onnx.exporting.writing import END, Export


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


def flatten(node: Export) -> str:
    """Flatten."""
    axis = len(node.specs[0].shape[: node.layer.axis])
    if axis == 1:
        return node.add("Flatten", node.input)
    return node.add("Reshape", node.input, node.integers(*[0] * axis, -1))


def with_axes(node: Export) -> str:
    """Squeeze and Unsqueeze."""
    if _count(node, 1, node.layer.axes) == 0:  # Runtimes read an empty list as all axes.
        return node.input
    return node.add(type(node.layer).__name__, node.input, argument(node, 1, node.layer.axes))


def sliced(node: Export) -> str | list[str]:
    """Slice."""
    layer = node.layer
    if all(spec is None or not spec.is_free for spec in node.specs[1:]):
        cuts = layer.cuts(*node.specs)[:-1]
        if any((cut.step or 1) < 0 and (cut.start or 0) < -1 for cut in cuts):
            return traced(node)  # ONNX clamps such a start otherwise.
    settings = list(enumerate((layer.starts, layer.stops, layer.axes, layer.steps), 1))
    starts, stops, axes, steps = (argument(node, *pair) for pair in settings)
    if not (starts and stops):
        count = max(_count(node, *pair) or 0 for pair in settings)
        given = node.specs[4].value if layer.steps is None and steps else layer.steps
        ahead = np.broadcast_to(np.greater(1 if given is None else given, 0), count)
        starts = starts or node.integers(*np.where(ahead, 0, -1))
        stops = stops or node.integers(*np.where(ahead, END, -END))
    return node.add("Slice", node.input, starts, stops, axes, steps)


def split(node: Export) -> list[str]:
    """Split."""
    count, parts, axis = len(node.outputs), node.layer.parts, node.layer.axis
    if isinstance(parts, int):
        return node.add_many("Split", count, node.input, axis=axis, num_outputs=parts)
    return node.add_many("Split", count, node.input, argument(node, 1, parts), axis=axis)


def _scalar(node: Export, position: int) -> str:
    name = node.cast(position, node.dtype)
    return node.add("Reshape", name, node.integers()) if node.specs[position].ndim else name


def pad(node: Export) -> str | list[str]:
    """Pad."""
    layer = node.layer
    if layer.mode in ("reflect", "wrap") and not any(s and s.is_free for s in node.specs[1:3]):
        amounts = layer.amounts(*node.specs[:3])
        room = (
            sizes.lowest(n - max(pair))
            for n, pair in zip(node.specs[0].shape, amounts, strict=True)
        )
        if min(map(min, amounts)) >= 0 and min(room) < 1:  # Runtimes pad only within the axis.
            return traced(node)
    given = len(node.inputs) > 3 and node.inputs[3]
    value = _scalar(node, 3) if given else layer.value
    if layer.axes is None or layer.pads is None or any(node.inputs[1:3]):
        pads, axes = argument(node, 1, layer.pads), argument(node, 2, layer.axes)
    else:  # ONNX Runtime misreads `axes` when it moves a Transpose past a Pad, so list them all.
        amounts = np.zeros((2, node.specs[0].ndim), int)
        amounts[:, np.atleast_1d(layer.axes)] = np.reshape(layer.pads, (2, -1))
        pads, axes = node.integers(*amounts.flat), ""
    return node.add("Pad", node.input, pads, value, axes, mode=layer.mode)


def short(node: Export) -> str:
    """A layer that is one operator, once its inputs have the dtypes that it takes, or a Cast."""
    add, layer, positions = node.add, node.layer, range(len(node.inputs))
    match type(layer).__name__:
        case "Constant":
            return node.constant(layer.value)
        case "Range":
            return add("Range", *(_scalar(node, at) for at in positions))
        case "Expand":
            return add("Expand", node.input, argument(node, 1, layer.shape))
        case "Concatenate":
            return add("Concat", *(node.cast(at, node.dtype) for at in positions), axis=layer.axis)
        case "Gather":
            return add("Gather", node.input, node.cast(1, "int64"), axis=layer.axis)
        case "Reshape":
            shape = argument(node, 1, layer.shape)
            return add("Reshape", node.input, shape, allowzero=int(layer.allow_zero))
        case "Transpose":
            order = [axis % node.specs[0].ndim for axis in layer.axes or ()]
            return add("Transpose", node.input, perm=order or None)
        case "ScatterND":
            reduction = {"multiply": "mul"}.get(layer.reduction, layer.reduction)
            given = node.input, node.cast(1, "int64"), node.inputs[2]
            return add("ScatterND", *given, reduction=reduction)
        case "IsNaN":
            return add("IsNaN", node.cast(0, "float32"))
    return node.cast(0, node.dtype)
