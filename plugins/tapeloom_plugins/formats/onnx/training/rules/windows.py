"""Gradients of convolution and pooling, at any size of the spatial axes.

Each operator slides windows over a padded array, and has one result for each window. The
*covered* array is the part of the padded one from the first window's start to the last one's end.
Between that and the results there is no padding or remainder, so each gradient is one convolution.
"""

import numpy as np

from tapeloom_plugins.formats.onnx.training.backward import Back, Rule
from tapeloom_plugins.formats.onnx.training.rules.moving import scattered


class _Windows:
    """The windows of an operator over the value `plain`, one for each position of `results`."""

    def __init__(self, back: Back, plain: str, results: str) -> None:
        add, integers = back.add, back.integers
        self._back, self._groups = back, back.setting("group", 1)
        self.kernel = back.setting("kernel_shape") or back.axes(back.input(1))[2:]
        self._rank = rank = len(self.kernel)
        self._strides = back.setting("strides", [1] * rank)
        self._dilations = back.setting("dilations", [1] * rank)
        beyond = (np.array(self.kernel) - 1) * self._dilations + 1 - self._strides
        covered = add("Mul", back.shape(results, 2), integers(*self._strides))
        total = add("Sub", add("Add", covered, integers(*beyond)), back.shape(plain, 2))
        if (mode := back.setting("auto_pad", "")).startswith("SAME"):
            padding = add("Add", add("Max", total, integers(0)), integers(mode == "SAME_LOWER"))
            before = add("Div", padding, integers(2))
        else:
            before = integers(*back.setting("pads", [0] * rank)[:rank])
        self._pads = back.sizes(0, 0, before, 0, 0, add("Sub", total, before))

    def _resized(self, value: str, pads: str) -> str:
        """Pad and then cut, since runtimes differ on a Pad that cuts off all there is."""
        add, zero = self._back.add, self._back.integers(0)
        padded = add("Pad", value, add("Max", pads, zero))
        starts, ends = self._back.export.add_many("Split", 2, add("Min", pads, zero), num_outputs=2)
        return add("Slice", padded, add("Neg", starts), add("Add", self._back.shape(padded), ends))

    def covered(self, plain: str) -> str:
        """Return the covered array."""
        return self._resized(plain, self._pads)

    def gathered(self, covered: str, weight: str) -> str:
        """Return each window's weighted sum."""
        return self._slide("Conv", covered, weight)

    def spread(self, results: str, weight: str) -> str:
        """Add each result, times the weights, to the plain elements in its window."""
        covered = self._slide("ConvTranspose", results, weight)
        return self._resized(covered, self._back.add("Neg", self._pads))

    def _slide(self, operator: str, x: str, weight: str) -> str:
        steps = {"strides": self._strides, "dilations": self._dilations}
        return self._back.add(operator, x, weight, group=self._groups, **steps)

    def weight_gradient(self, covered: str, results: str) -> str:
        """Slide the results over the covered array as a kernel, with the rows as channels."""
        back, spatial = self._back, range(2, self._rank + 2)

        def swapped(value: str) -> str:
            return back.add("Transpose", value, perm=[1, 0, *spatial])

        if self._groups == 1:
            x = swapped(covered)
        else:  # (rows, groups·channels, ...) → (channels, groups·rows, ...).
            sizes = back.shape(covered, 2)
            x = back.reshape(covered, 0, self._groups, -1, sizes)
            x = back.add("Transpose", x, perm=[2, 1, 0, *(axis + 1 for axis in spatial)])
            x = back.reshape(x, 0, -1, sizes)
        steps = {"strides": self._dilations, "dilations": self._strides}
        return swapped(back.add("Conv", x, swapped(results), group=self._groups, **steps))


def _convolution(back: Back, position: int) -> str:
    is_transposed, weight = back.operation.name == "ConvTranspose", back.input(1)
    if position == 2:
        others = back.integers(0, *range(2, len(back.axes(weight))))
        return back.add("ReduceSum", back.gradient, others, keepdims=0)
    windows = _Windows(back, *((back.y, back.x) if is_transposed else (back.x, back.y)))
    plain, results = (back.gradient, back.x) if is_transposed else (back.x, back.gradient)
    if position == 1:
        return windows.weight_gradient(windows.covered(plain), results)
    if is_transposed:
        return windows.gathered(windows.covered(plain), weight)
    return windows.spread(results, weight)


def _max_pool(back: Back, position: int) -> str:
    """Among equals, the first gets the gradient."""
    _, places = back.export.add_many("MaxPool", 2, back.x, **back.operation.settings)
    return scattered(back, places)


def _average_pool(back: Back, position: int) -> str:
    add, windows = back.add, _Windows(back, back.x, back.y)
    kernel = add("Expand", 1, back.integers(1, 1, *windows.kernel))
    # On ones, the pool gives a window's real elements over its divisor, whatever that counts.
    ones = add("Expand", 1, back.sizes(1, 1, back.shape(back.x, 2)))
    real = add("Max", windows.gathered(windows.covered(ones), kernel), 1)
    shares = add("Div", add("AveragePool", ones, **back.operation.settings), real)
    planes = back.reshape(add("Mul", back.gradient, shares), -1, 1, back.shape(back.y, 2))
    return back.reshape(windows.spread(planes, kernel), back.shape(back.x))


RULES: dict[str, Rule] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
}
