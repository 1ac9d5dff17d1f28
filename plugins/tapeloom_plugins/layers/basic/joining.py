"""Layers that join several tensors."""

import itertools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl


def _common_dtype(specs: tuple[tl.Spec, ...]) -> Any:
    if len({spec.dtype for spec in specs}) != 1:
        raise tl.UsageError(
            f"expects inputs of one dtype, but got {[str(s.dtype) for s in specs]}."
        )
    return specs[0].dtype


@attrs.frozen
class Add(tl.Layer):
    """The sum of the inputs, which broadcast as in NumPy."""

    backward_reads = ()

    def output(self, first: tl.Spec, second: tl.Spec, *others: tl.Spec) -> tl.Spec:
        specs = (first, second, *others)
        shape = np.broadcast_shapes(*(spec.shape for spec in specs))
        # An input's own shape, where it is the result, still has the names of its free axes.
        return tl.Spec(
            next((s.shape for s in specs if s.shape == shape), shape), _common_dtype(specs)
        )

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        call.xp.add(call.inputs[0], call.inputs[1], out=call.output)
        for other in call.inputs[2:]:
            call.xp.add(call.output, other, out=call.output)

    def backward(self, call: tl.Call) -> None:
        error = call.output_gradient
        for gradient in call.input_gradients:
            if gradient is None:
                continue
            padded = (1,) * (error.ndim - gradient.ndim) + gradient.shape
            if spread := tuple(
                axis for axis, size in enumerate(padded) if size != error.shape[axis]
            ):
                error.sum(axis=spread, keepdims=True, out=gradient.reshape(padded))
            else:
                gradient[...] = error.reshape(gradient.shape)


@attrs.frozen
class Concatenate(tl.Layer):
    """The inputs side by side along `axis`."""

    axis: int = -1

    backward_reads = ()

    def output(self, first: tl.Spec, *others: tl.Spec) -> tl.Spec:
        specs, axis = (first, *others), range(first.ndim)[self.axis]
        if len({(spec.ndim, spec.shape[:axis], spec.shape[axis + 1 :]) for spec in specs}) > 1:
            shapes = [spec.shape for spec in specs]
            raise tl.UsageError(
                f"expects shapes that differ only on axis {self.axis}, but got {shapes}."
            )
        size = sum(spec.shape[axis] for spec in specs)
        return tl.Spec((*first.shape[:axis], size, *first.shape[axis + 1 :]), _common_dtype(specs))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        for array, place in zip(call.inputs, self._places(call), strict=True):
            call.output[place] = array

    def backward(self, call: tl.Call) -> None:
        for gradient, place in zip(call.input_gradients, self._places(call), strict=True):
            if gradient is not None:
                gradient[...] = call.output_gradient[place]

    def _places(self, call: tl.Call) -> list[tuple[slice, ...]]:
        axis = self.axis % call.output.ndim
        edges = itertools.accumulate((spec.shape[axis] for spec in call.site.inputs), initial=0)
        return [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(edges)]
