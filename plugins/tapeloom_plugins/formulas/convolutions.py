"""The primitives that slide a window over (batch, channels, ...), and their gradients.

They take a *covered* array, which runs from the first window's start to the last one's end. Between
that and the results there is no padding or remainder, so each gradient is one more convolution.

| Operation | Operands | Gives |
|---|---|---|
| `convolve` | covered, weight | each window's weighted sum |
| `spread`, its adjoint | results, weight | each result times the weights, added over its window |
| `window_argmax` | covered | where each window's first largest element is in the flattened array |

Only ONNX files run them. A layer has kernels of its own, and a scan's step uses `unfolding`.
"""

from typing import NamedTuple

import tapeloom as tl
from tapeloom_plugins.formulas.expressions import Expression, make
from tapeloom_plugins.formulas.operations import reshape, transpose


class Slide(NamedTuple):
    """The setting of a window. `kernel` is given only where no weight shows it."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int = 1
    kernel: tuple[int, ...] = ()


def window_gradient(node: Expression, gradient: Expression, position: int) -> Expression:
    """Return the gradient of an operand of `convolve` or `spread`."""
    (x, weight), is_plain = node.operands, node.operation == "convolve"
    if position == 0:
        adjoint = "spread" if is_plain else "convolve"
        return make(adjoint, [gradient, weight], x.shape, x.dtype, node.setting)
    covered, results = (x, gradient) if is_plain else (gradient, x)
    return _correlate(covered, results, weight.shape, node.setting)


def _correlate(x: Expression, results: Expression, shape: tl.Shape, slide: Slide) -> Expression:
    """Slide the results over the covered array `x` as a kernel, with the rows as channels."""
    (rows, _, *covered), (outputs, inputs, *kernel) = x.shape, shape
    swapped = [1, 0, *range(2, x.ndim)]
    if slide.groups == 1:
        x = transpose(x, swapped)
    else:  # (rows, groups·inputs, ...) → (inputs, groups·rows, ...).
        x = reshape(x, (rows, slide.groups, inputs, *covered))
        x = transpose(x, [2, 1, 0, *range(3, x.ndim)])
        x = reshape(x, (inputs, slide.groups * rows, *covered))
    operands, turned = [x, transpose(results, swapped)], (inputs, outputs, *kernel)
    steps = Slide(slide.dilations, slide.strides, slide.groups)
    return transpose(make("convolve", operands, turned, x.dtype, steps), swapped)
