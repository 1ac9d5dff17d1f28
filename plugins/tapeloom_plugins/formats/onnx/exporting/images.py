"""Exporters of convolution and pooling.

Runtimes differ on `auto_pad` with dilation or with gaps between windows, so padding is written
as numbers wherever it does not depend on a free size, and is otherwise computed in the graph.
"""

import math
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formats.onnx.exporting.traced import traced
from tapeloom_plugins.formats.onnx.exporting.translating import shape_vector
from tapeloom_plugins.formats.onnx.exporting.writing import Export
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


def _padded(node: Export, window: Window, value: float) -> str:
    """Pad the input with an operator of its own."""
    amounts = [0, 0, *(axis.before for axis in window), 0, 0, *(axis.after for axis in window)]
    return node.add("Pad", node.input, shape_vector(node, amounts), value)


def convolution(node: Export) -> str:
    """Conv."""
    window = node.layer.window(node.specs[0])
    padding = _padding(node, window)
    return node.add(
        "Conv",
        node.input if padding else _padded(node, window, 0),
        node.parameters["weight"],
        node.parameters.get("bias", ""),
        group=node.layer.groups,
        **_geometry(window),
        **padding or {},
    )


def transposed_convolution(node: Export) -> str | list[str]:
    """ConvTranspose."""
    window = node.layer.window(node.specs[0])
    # How far the output goes on past the last window, whatever the input's size.
    tails = [a.before + a.size - (a.positions - 1) * a.stride - a.span for a in window]
    if any(tail >= axis.stride for tail, axis in zip(tails, window, strict=True)):
        return traced(node)
    return node.add(
        "ConvTranspose",
        node.input,
        node.parameters["weight"],
        node.parameters.get("bias", ""),
        group=node.layer.groups,
        pads=[*(axis.before for axis in window), *(max(-tail, 0) for tail in tails)],
        output_padding=[max(tail, 0) for tail in tails],
        **_geometry(window),
    )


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


def pool(node: Export) -> str | list[str]:
    """MaxPool and AveragePool."""
    layer, window, cut = node.layer, node.layer.window(node.specs[0]), node
    averaging, settings = isinstance(node.layer, tl.layers.AveragePool), _geometry(window)
    if layer.ceil_mode and layer.padding not in _AUTO_PAD:
        cut, window = _without_remainders(node, window)
        pairs = zip(window, node.shapes[0][2:], strict=True)
        settings["ceil_mode"] = int(
            any(not isinstance(size, int) or _overhang(axis) > axis.after for axis, size in pairs)
        )
    padding = _padding(node, window)
    widest = (-sizes.lowest(-sizes.maximum(axis.before, axis.after)) for axis in window)
    if not padding or any(most >= axis.kernel for most, axis in zip(widest, window, strict=True)):
        if averaging:
            return traced(node)
        return node.add("MaxPool", _padded(cut, window, -math.inf), **settings)
    if averaging:
        settings["count_include_pad"] = int(layer.count_include_pad)
    return node.add("AveragePool" if averaging else "MaxPool", cut.input, **settings, **padding)
