"""Convolutions as expressions, since the products that run them cannot be traced."""

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.convolutions import Slide
from tapeloom_plugins.formulas.expressions import Expression, make
from tapeloom_plugins.formulas.operations import broadcast, cut, reshape, resized
from tapeloom_plugins.formulas.tracer import Tracer, Value, expression_of
from tapeloom_plugins.formulas.unfolding import unfolded
from tapeloom_plugins.layers.convolution.window import Axis, Window


def shifted(x: Expression, axis: int, before: int, length: int, fill: Value = 0) -> Expression:
    """Return `length` places along an axis, in which `x` starts at `before`."""
    x, before = cut(x, axis, slice(sizes.maximum(-before, 0), None)), sizes.maximum(before, 0)
    after, value = sizes.maximum(length - before - x.shape[axis], 0), expression_of(fill)
    first, last = (broadcast(value, resized(x.shape, axis, n)) for n in (before, after))
    x = operations.concatenate([first, x, last], axis)
    x = x if x.shape[axis] == length else cut(x, axis, slice(length))
    return reshape(x, resized(x.shape, axis, length))


def reach(axis: Axis) -> int:
    """Return the distance from the first window's start to the last one's end."""
    return (axis.positions - 1) * axis.stride + axis.span


def covered(x: Expression, window: Window, fill: float = 0) -> Expression:
    """Return images from their first window's start to the last one's end, padded with `fill`."""
    for at, axis in enumerate(window, 2):
        x = shifted(x, at, axis.before, reach(axis), fill)
    return x


def slide_of(window: Window, groups: int = 1) -> Slide:
    """Return a window as the setting of a primitive."""
    return Slide(tuple(a.stride for a in window), tuple(a.dilation for a in window), groups)


def convolved(
    call: tl.Call, window: Window, groups: int, *, transposed: bool, unfold: bool
) -> Expression:
    """Return a traced call's output. Without `unfold`, only an ONNX file can run it."""
    x, weight = expression_of(call.input), expression_of(call.parameters["weight"])
    if transposed:
        name, shape = "spread", (*call.output.shape[:2], *map(reach, window))
    else:
        name, shape, x = "convolve", call.output.shape, covered(x, window)
    y = make(name, (x, weight), shape, x.dtype, slide_of(window, groups))
    y = unfolded({name: y}, given=(x, weight))[name] if unfold else y
    for at, axis in enumerate(window if transposed else (), 2):
        y = shifted(y, at, -axis.before, axis.size)
    bias = call.parameters.get("bias")
    return y if bias is None else expression_of(Tracer(y) + bias.reshape(-1, *[1] * len(window)))
