"""Layers that join several tensors."""

import itertools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas.contracts import Primitive


def _common_dtype(specs: tuple[tl.Spec, ...]) -> np.dtype[Any]:
    if all(spec.dtype.kind == "f" for spec in specs):
        return np.result_type(*(spec.dtype for spec in specs))
    if len({spec.dtype for spec in specs}) != 1:
        raise tl.UsageError(
            f"expects inputs of one dtype, but got {[str(s.dtype) for s in specs]}."
        )
    return specs[0].dtype


def _is_free(size: sizes.Length) -> bool:
    return isinstance(size, sizes.Size)


@attrs.frozen
class Add(tl.Layer, Primitive):
    """The sum of the inputs, which broadcast as in NumPy."""

    backward_reads = ()

    def output(self, first: tl.Spec, second: tl.Spec, *others: tl.Spec) -> tl.Spec:
        specs = (first, second, *others)
        return tl.Spec(sizes.broadcast(*(spec.shape for spec in specs)), _common_dtype(specs))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        call.xp.add(call.inputs[0], call.inputs[1], out=call.output)
        for other in call.inputs[2:]:
            call.xp.add(call.output, other, out=call.output)


@attrs.frozen
class Concatenate(tl.Layer):
    """The inputs side by side along `axis`."""

    axis: int = -1

    backward_reads = ()

    def output(self, first: tl.Spec, *others: tl.Spec) -> tl.Spec:
        specs, axis = (first, *others), range(first.ndim)[self.axis]
        rests = [(spec.ndim, *spec.shape[:axis], *spec.shape[axis + 1 :]) for spec in specs]
        if any(sizes.differ(rest, rests[0]) for rest in rests):
            shapes = [spec.shape for spec in specs]
            raise tl.UsageError(
                f"expects shapes that differ only on axis {self.axis}, but got {shapes}."
            )
        size = sum(spec.shape[axis] for spec in specs)
        shape = [min(each, key=_is_free) for each in zip(*(s.shape for s in specs), strict=True)]
        return tl.Spec((*shape[:axis], size, *shape[axis + 1 :]), _common_dtype(specs))

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def forward(self, call: tl.Call) -> None:
        call.xp.concatenate(call.inputs, self.axis, out=call.output)

    def backward(self, call: tl.Call) -> None:
        for gradient, place in zip(call.input_gradients, self._places(call), strict=True):
            if gradient is not None:
                gradient[...] = call.output_gradient[place]

    def _places(self, call: tl.Call) -> list[tuple[slice, ...]]:
        axis = self.axis % call.output.ndim
        edges = itertools.accumulate((spec.shape[axis] for spec in call.site.inputs), initial=0)
        return [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(edges)]
