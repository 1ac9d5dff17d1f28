"""The formulas of the built-in layers whose own code cannot be traced, or not to their gradient.

Where the layer has an exporter, a file takes the value from that, and only the gradient from here.
"""

from collections.abc import Callable
from typing import Any

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import INTEGER, Expression, constant, make
from tapeloom_plugins.formulas.operations import broadcast, reshape, resized
from tapeloom_plugins.formulas.tracer import Tracer, Value, expression_of
from tapeloom_plugins.layers.convolution.formulas import covered, reach, shifted, slide_of
from tapeloom_plugins.layers.convolution.layers import Convolution
from tapeloom_plugins.layers.elementwise.limits import PReLU
from tapeloom_plugins.layers.pooling.layers import AveragePool, MaxPool
from tapeloom_plugins.layers.shapes.indexing import ScatterND
from tapeloom_plugins.layers.shapes.padding import Pad


def _max_pool(layer: MaxPool, call: tl.Call) -> Value:
    window = layer.window(call.site.inputs[0])
    padded = covered(expression_of(call.input), window, float("-inf"))
    slide = slide_of(window)._replace(kernel=tuple(axis.kernel for axis in window))
    places = make("window_argmax", [padded], call.output.shape, INTEGER, slide)
    return operations.gather(reshape(padded, (padded.size,)), [places])


def _average_pool(layer: AveragePool, call: tl.Call) -> Value:
    window, (rows, channels, *positions) = layer.window(call.site.inputs[0]), call.output.shape
    kernel = expression_of(call.xp.ones((1, 1, *(axis.kernel for axis in window))))

    def sums(planes: Expression) -> Tracer:
        shape = (*planes.shape[:2], *positions)
        return Tracer(make("convolve", [planes, kernel], shape, planes.dtype, slide_of(window)))

    counted = broadcast(constant(1.0), (1, 1, *(axis.size for axis in window)))
    for at, axis in enumerate(window, 2):
        if layer.count_include_pad:
            padded = resized(counted.shape, at, axis.before + axis.size + axis.after)
            counted = shifted(counted, at, axis.before, padded[at], 1)
        counted = shifted(counted, at, 0 if layer.count_include_pad else axis.before, reach(axis))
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
        x = shifted(x, axis, before, length, fill)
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
    Convolution: Convolution.formula,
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
