"""Padding."""

from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes, sizes
from tapeloom_plugins.layers.shapes.arguments import (
    Integers,
    along,
    checked_axes,
    optional,
    required,
)


class _Margins(NamedTuple):
    """How many elements are added at each end of one axis. A negative amount removes some."""

    before: int
    after: int


@attrs.frozen
class Pad(tl.Layer):
    """Add elements at the ends of `axes`, by default all. A negative amount removes some.

    Attributes:
        pads: The amount before each axis, and then the amount after each.
        axes: The axes that `pads` is about.
        mode: What the new elements are, as in `numpy.pad`.
        value: Their value in the constant mode.

    `pads`, `axes` and `value` may also be inputs, in this order.
    """

    pads: tuple[int, ...] | None = None
    axes: Integers = None
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    value: float = 0.0

    value_inputs = (1, 2)
    backward_reads = ()

    def amounts(
        self, x: tl.Spec, pads: tl.Spec | None = None, axes: tl.Spec | None = None
    ) -> list[_Margins]:
        """Return what is added at the two ends of each axis."""
        numbers, chosen = required("pads", self.pads, pads), optional("axes", self.axes, axes)
        chosen = checked_axes(range(x.ndim) if chosen is None else chosen, x.ndim)
        if len(numbers) != 2 * len(chosen):
            raise tl.UsageError(f"expects two pads for each of axes {chosen}, but got {numbers}.")
        amounts = {axis: (numbers[at], numbers[at + len(chosen)]) for at, axis in enumerate(chosen)}
        is_cut = self.mode == "constant" and not sizes.free_axes((*numbers, *x.shape))
        for axis, (before, after) in amounts.items() if is_cut else ():
            # What is removed beyond the input comes out of the other end's padding.
            if (excess := x.shape[axis] + min(before, after)) < 0 < max(before, after) + excess:
                amounts[axis] = (-x.shape[axis], max(before, after) + excess)
        return [_Margins(*amounts.get(axis, (0, 0))) for axis in range(x.ndim)]

    def output(
        self,
        x: tl.Spec,
        pads: tl.Spec | None = None,
        axes: tl.Spec | None = None,
        value: tl.Spec | None = None,
    ) -> tl.Spec:
        if value is not None and value.size != 1:
            raise tl.UsageError(f"expects one value to pad with, but got shape {value.shape}.")
        shape = []
        for size, (before, after) in zip(x.shape, self.amounts(x, pads, axes), strict=True):
            left = size + sizes.minimum(before, 0) + sizes.minimum(after, 0)
            is_copied = self.mode != "constant" and sizes.lowest(sizes.maximum(before, after)) > 0
            if isinstance(left, int) and left < is_copied:
                raise tl.UsageError(f"has too little of shape {x.shape} for pads {before, after}.")
            shape.append(size + before + after)
        return x.with_shape(*shape)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        amounts = [] if position else self.amounts(*inputs[:3])
        return tuple(axis for axis, margins in enumerate(amounts) if any(margins))

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        if self.mode == "constant":
            return {}
        return {"folded": tl.Scratch(site.outputs[0].shape, "backward")}

    def prepare(self, call: tl.Call) -> Passes:
        amounts = self.amounts(*call.site.inputs[:3])
        kept = _between(call.input.shape, [_Margins(-before, -after) for before, after in amounts])
        middle = _between(call.output.shape, amounts)
        copies = self._copies(call.output.shape, middle)
        value = call.inputs[3] if len(call.inputs) > 3 else None

        def forward() -> None:
            if self.mode == "constant":
                call.output[...] = self.value if value is None else value.reshape(())
            call.output[middle] = call.input[kept]
            for target, source in copies:
                call.output[target] = call.output[source]

        def backward() -> None:
            error = call.output_gradient
            if value is not None and (gradient := call.input_gradients[3]) is not None:
                gradient[...] = 0 if copies else error.sum() - error[middle].sum()
            if call.input_gradient is None:
                return
            if copies:
                error = call.scratch["folded"]
                error[...] = call.output_gradient
            for target, source in reversed(copies):
                error[source] += error[target]
            call.input_gradient.fill(0)
            call.input_gradient[kept] = error[middle]

        return forward, backward

    def _copies(self, shape: tl.Shape, middle: tuple[slice, ...]) -> list[tuple[Any, Any]]:
        """Return the subscripts of each new row of the output and of the row that it repeats."""
        copies = []
        for axis, (size, inner) in enumerate(zip(shape, middle, strict=True)):
            if self.mode != "constant" and inner != slice(0, size):
                rows = np.arange(inner.start, inner.stop)
                sources = np.pad(rows, (inner.start, size - inner.stop), self.mode).tolist()
                copies += [
                    (along(axis, target), along(axis, source))
                    for target, source in enumerate(sources)
                    if target != source
                ]
        return copies


def _between(shape: tl.Shape, margins: list[_Margins]) -> tuple[slice, ...]:
    """Return the subscript that leaves out the margins that are above 0."""
    return tuple(
        slice(max(before, 0), size - max(after, 0))
        for size, (before, after) in zip(shape, margins, strict=True)
    )
