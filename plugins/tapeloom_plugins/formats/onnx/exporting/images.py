"""Exporters of convolution and pooling.

Runtimes differ on `auto_pad` with dilation or with gaps between windows, so padding is written
as numbers wherever it does not depend on a free size, and is otherwise computed in the graph.
"""

import math
from typing import Any

import attrs

from tapeloom.extend import sizes
from tapeloom_plugins.formats.onnx.exporting.writing import Export, Exporter, exporters
from tapeloom_plugins.layers.convolution.window import Axis, Window

_AUTO_PAD = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}


def _geometry(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": [axis.kernel for axis in window],
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation for axis in window],
    }


def _pads(window: Window) -> list[int]:
    return [*(axis.before for axis in window), *(axis.after for axis in window)]


def _padding(node: Export, window: Window) -> dict[str, Any] | None:
    """Return the attributes that give the padding, or None if none can."""
    if not sizes.free_axes(_pads(window)):
        return {"pads": _pads(window)}
    if all(axis.dilation == 1 and axis.kernel >= axis.stride for axis in window):
        return {"auto_pad": _AUTO_PAD[node.layer.padding]}
    return None


def _padded(node: Export, window: Window, source: str, value: float) -> str:
    """Pad with an operator of its own."""
    add, integers = node.add, node.integers
    if node.layer.padding in _AUTO_PAD:
        last = add("Sub", add("Shape", source, start=2), integers(1))
        reach = add("Mod", last, integers(*(axis.stride for axis in window)))
        total = add("Sub", integers(*(axis.span - 1 for axis in window)), reach)
        total = add("Max", total, integers(0))
        half = add("Div", total, integers(2))
        ends = [half, add("Sub", total, half)][:: 1 if node.layer.padding == "same" else -1]
        pads = add("Concat", integers(0, 0), ends[0], integers(0, 0), ends[1], axis=0)
    else:
        pads = integers(0, 0, *_pads(window)[: len(window)], 0, 0, *_pads(window)[len(window) :])
    return add("Pad", source, pads, value)


def _convolution(node: Export) -> str:
    window = node.layer.window(node.specs[0])
    padding = _padding(node, window)
    return node.add(
        "Conv",
        node.input if padding else _padded(node, window, node.input, 0),
        node.parameters["weight"],
        node.parameters.get("bias", ""),
        group=node.layer.groups,
        **_geometry(window),
        **padding or {},
    )


def _transposed_convolution(node: Export) -> str:
    window, bias = node.layer.window(node.specs[0]), node.parameters.get("bias", "")
    # How far the output goes on past the last window, whatever the input's size.
    tails = [a.before + a.size - (a.positions - 1) * a.stride - a.span for a in window]
    extras = [max(tail, 0) for tail in tails]
    allowed = all(extra < axis.stride for extra, axis in zip(extras, window, strict=True))
    result = node.add(
        "ConvTranspose",
        node.input,
        node.parameters["weight"],
        bias if allowed else "",
        group=node.layer.groups,
        pads=[*(axis.before for axis in window), *(max(-tail, 0) for tail in tails)],
        output_padding=extras if allowed else None,
        **_geometry(window),
    )
    if allowed:
        return result
    result = node.add("Pad", result, node.integers(*[0] * (len(window) + 4), *extras))
    if not bias:
        return result
    return node.add("Add", result, node.add("Reshape", bias, node.integers(-1, *[1] * len(window))))


def _overhang(axis: Axis) -> int:
    """Return how far the last window goes past the input's end."""
    return (axis.positions - 1) * axis.stride + axis.span - axis.before - axis.size


def _without_remainders(node: Export, window: Window) -> tuple[Export, Window]:
    """End each fixed axis with its last window.

    With `ceil_mode`, shape inference at this opset would count one more there, which runtimes drop.
    """
    x, axes = node.input, list(window)
    for at, axis in enumerate(window):
        if isinstance(node.shapes[0][at + 2], int):
            axes[at] = attrs.evolve(axis, after=min(axis.after, max(_overhang(axis), 0)))
            if _overhang(axis) < 0:
                x = node.add("Slice", x, *map(node.integers, (0, _overhang(axis), at + 2)))
    return attrs.evolve(node, inputs=(x,)), tuple(axes)


def _pool(operator: str, node: Export) -> str:
    layer, window = node.layer, node.layer.window(node.specs[0])
    settings = _geometry(window)
    if layer.ceil_mode and layer.padding not in _AUTO_PAD:
        node, window = _without_remainders(node, window)
        pairs = zip(window, node.shapes[0][2:], strict=True)
        settings["ceil_mode"] = int(
            any(not isinstance(size, int) or _overhang(axis) > axis.after for axis, size in pairs)
        )
    padding = _padding(node, window)
    averaging = operator == "AveragePool"
    widest = (-sizes.lowest(-sizes.maximum(axis.before, axis.after)) for axis in window)
    if padding and all(most < axis.kernel for most, axis in zip(widest, window, strict=True)):
        counting = int(layer.count_include_pad) if averaging else None
        return node.add(operator, node.input, count_include_pad=counting, **settings, **padding)
    fill = 0 if averaging else -math.inf
    result = node.add(operator, _padded(node, window, node.input, fill), **settings)
    if averaging and not layer.count_include_pad:
        ones = node.add("Expand", 1, node.add("Shape", node.input))
        result = node.add(
            "Div", result, node.add(operator, _padded(node, window, ones, 0), **settings)
        )
    return result


_FAMILIES: dict[str, Exporter] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": lambda node: _pool("MaxPool", node),
    "AveragePool": lambda node: _pool("AveragePool", node),
}
EXPORTERS = exporters(
    {
        **{
            name + rank: exporter
            for name, exporter in _FAMILIES.items()
            for rank in ("", "1d", "2d")
        },
        "GlobalAveragePool": lambda node: node.add("GlobalAveragePool", node.input),
    }
)
