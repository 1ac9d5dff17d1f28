"""The formulas of the built-in layers whose own code cannot be traced, or not to their gradient.

Where the layer has an exporter, a file takes the value from that, and only the gradient from here.
"""

from collections.abc import Callable
from typing import Any

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.convolutions import Slide
from tapeloom_plugins.formulas.expressions import INTEGER, Expression, constant, make
from tapeloom_plugins.formulas.operations import broadcast, cut, reshape, resized
from tapeloom_plugins.formulas.tracer import Tracer, Value, expression_of
from tapeloom_plugins.layers.convolution.layers import Conv, ConvTranspose
from tapeloom_plugins.layers.convolution.window import Axis, Window
from tapeloom_plugins.layers.elementwise.limits import PReLU
from tapeloom_plugins.layers.pooling.layers import AveragePool, MaxPool
from tapeloom_plugins.layers.shapes.indexing import ScatterND
from tapeloom_plugins.layers.shapes.padding import Pad


def _shifted(x: Expression, axis: int, before: int, length: int, fill: Value = 0) -> Expression:
    """Return `length` places along an axis, in which `x` starts at `before`."""
    x, before = cut(x, axis, slice(sizes.maximum(-before, 0), None)), sizes.maximum(before, 0)
    after, value = sizes.maximum(length - before - x.shape[axis], 0), expression_of(fill)
    first, last = (broadcast(value, resized(x.shape, axis, n)) for n in (before, after))
    x = operations.concatenate([first, x, last], axis)
    x = x if x.shape[axis] == length else cut(x, axis, slice(length))
    return reshape(x, resized(x.shape, axis, length))


def _reach(axis: Axis) -> int:
    return (axis.positions - 1) * axis.stride + axis.span


def covered(x: Expression, window: Window, fill: float = 0) -> Expression:
    """Return images from their first window's start to the last one's end, padded with `fill`."""
    for at, axis in enumerate(window, 2):
        x = _shifted(x, at, axis.before, _reach(axis), fill)
    return x


def _slide(window: Window, groups: int = 1) -> Slide:
    return Slide(tuple(a.stride for a in window), tuple(a.dilation for a in window), groups)


def _with_bias(y: Expression, call: tl.Call) -> Value:
    bias = call.parameters.get("bias")
    return y if bias is None else Tracer(y) + bias.reshape(-1, *[1] * (y.ndim - 2))


def _convolution(layer: Conv, call: tl.Call) -> Value:
    window, x = layer.window(call.site.inputs[0]), expression_of(call.input)
    operands = covered(x, window), expression_of(call.parameters["weight"])
    y = make("convolve", operands, call.output.shape, x.dtype, _slide(window, layer.groups))
    return _with_bias(y, call)


def _transposed_convolution(layer: ConvTranspose, call: tl.Call) -> Value:
    window, x = layer.window(call.site.inputs[0]), expression_of(call.input)
    operands = x, expression_of(call.parameters["weight"])
    shape = (*call.output.shape[:2], *map(_reach, window))
    y = make("spread", operands, shape, x.dtype, _slide(window, layer.groups))
    for at, axis in enumerate(window, 2):
        y = _shifted(y, at, -axis.before, axis.size)
    return _with_bias(y, call)


def _max_pool(layer: MaxPool, call: tl.Call) -> Value:
    window = layer.window(call.site.inputs[0])
    padded = covered(expression_of(call.input), window, float("-inf"))
    slide = _slide(window)._replace(kernel=tuple(axis.kernel for axis in window))
    places = make("window_argmax", [padded], call.output.shape, INTEGER, slide)
    return operations.gather(reshape(padded, (padded.size,)), [places])


def _average_pool(layer: AveragePool, call: tl.Call) -> Value:
    window, (rows, channels, *positions) = layer.window(call.site.inputs[0]), call.output.shape
    kernel = expression_of(call.xp.ones((1, 1, *(axis.kernel for axis in window))))

    def sums(planes: Expression) -> Tracer:
        shape = (*planes.shape[:2], *positions)
        return Tracer(make("convolve", [planes, kernel], shape, planes.dtype, _slide(window)))

    counted = broadcast(constant(1.0), (1, 1, *(axis.size for axis in window)))
    for at, axis in enumerate(window, 2):
        if layer.count_include_pad:
            padded = resized(counted.shape, at, axis.before + axis.size + axis.after)
            counted = _shifted(counted, at, axis.before, padded[at], 1)
        counted = _shifted(counted, at, 0 if layer.count_include_pad else axis.before, _reach(axis))
    planes = reshape(expression_of(call.input), (rows * channels, 1, *call.input.shape[2:]))
    means = sums(covered(planes, window)) / call.xp.maximum(sums(counted), 1)
    return reshape(means.expression, call.output.shape)


def _pad(layer: Pad, call: tl.Call) -> Value:
    x, amounts = expression_of(call.input), layer.amounts(*call.site.inputs[:3])
    fill = layer.value if (given := (*call.inputs, *[None] * 3)[3]) is None else given.reshape(())
    for axis, ((before, after), length) in enumerate(zip(amounts, call.output.shape, strict=True)):
        if layer.mode != "constant":  # Only cut here, and add what is left to add at the end.
            before = sizes.minimum(before, 0)
            length = before + x.shape[axis] + sizes.minimum(after, 0)
        x = _shifted(x, axis, before, length, fill)
    widths = [[sizes.maximum(amount, 0) for amount in pair] for pair in amounts]
    return x if layer.mode == "constant" else call.xp.pad(Tracer(x), widths, layer.mode)


def _scatter(layer: ScatterND, call: tl.Call) -> Value:
    if layer.reduction not in (None, "add"):
        raise tl.UsageError(f"has no gradient in a file with the reduction {layer.reduction!r}.")
    x, indices, updates = call.inputs
    place = [expression_of(indices[..., at].astype("int64")) for at in range(indices.shape[-1])]

    def placed(values: Tracer) -> Tracer:
        return Tracer(operations.scatter(values.expression, place, x.shape))

    kept = x if layer.reduction else call.xp.where(placed(call.xp.ones_like(updates)) > 0, 0, x)
    return expression_of(kept + placed(updates))


def _prelu(layer: PReLU, call: tl.Call) -> Value:
    x = call.input
    return expression_of(call.xp.where(x > 0, x, x * call.parameters["weight"]))


_FORMULAS: dict[type[tl.Layer], Callable[[Any, tl.Call], Value]] = {
    Conv: _convolution,
    ConvTranspose: _transposed_convolution,
    MaxPool: _max_pool,
    AveragePool: _average_pool,
    Pad: _pad,
    ScatterND: _scatter,
    PReLU: _prelu,
}


def formula_for(layer: tl.Layer) -> Callable[[Any, tl.Call], Value] | None:
    """Return the function from a layer and its traced call to its output, if there is one."""
    own = type(layer).forward, type(layer).prepare
    alike = (cls for cls in _FORMULAS if (cls.forward, cls.prepare) == own)
    return next((_FORMULAS[cls] for cls in alike if isinstance(layer, cls)), None)
