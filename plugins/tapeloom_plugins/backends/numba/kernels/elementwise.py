"""Kernels for element-wise layers that broadcast, and for the sums and means that undo that."""

import functools
import operator
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.programs import Program, in_turn
from tapeloom_plugins.backends.numba.blocks.walks import MOST_SOURCES, walk
from tapeloom_plugins.backends.numba.kernels.base import INSTRUCTIONS, Kernel
from tapeloom_plugins.formulas.activations import element_gradient, element_value, operations_in
from tapeloom_plugins.layers.basic.joining import Add
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting
from tapeloom_plugins.layers.elementwise.limits import PReLU
from tapeloom_plugins.layers.reductions.layers import ReduceMean, ReduceSum

_MOST_TERMS = 1 << 16  # NumPy adds in pairs, which keeps longer sums more accurate.


def _value(layer: Any, *inputs: Any) -> Any:
    if isinstance(layer, Add):
        return functools.reduce(operator.add, inputs)
    if isinstance(layer, PReLU):
        x, weight = inputs
        return np.where(x > 0, x, weight * x)
    return element_value(layer.value, np, *inputs)


def _partial(layer: Any, position: int, error: Any, y: Any, *inputs: Any) -> Any:
    """Return one input's gradient, at the shape of the output."""
    if isinstance(layer, PReLU):
        x, weight = inputs
        return error * np.minimum(x, 0) if position else np.where(x > 0, error, error * weight)
    return element_gradient(layer.value, position, np, error, y, *inputs)


def _same(x: Any) -> Any:
    return x


def _quotient(x: Any, divisor: Any) -> Any:
    return x / divisor


@attrs.frozen(eq=False)
class Elementwise(Kernel[tl.Layer]):
    """One pass over memory for the output, and one for each gradient."""

    @property
    def backward_reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.original.backward_reads

    def accepts(self, site: tl.Site) -> bool:
        plain = not any(use.transposed for use in site.node.parameters.values())
        floats = all(spec.dtype == np.float32 for spec in site.inputs)
        if not isinstance(layer := self.original, Broadcasting):
            return plain and floats and len(site.inputs) <= MOST_SOURCES
        is_small = floats and site.outputs[0].dtype.kind == "f" and len(site.inputs) <= 2
        return is_small and operations_in(layer.value, len(site.inputs)) <= INSTRUCTIONS

    def prepare(self, call: tl.Call) -> Passes:
        layer, threads, backward = self.original, self.threads, list[Program]()
        inputs = *call.inputs, *call.parameters.values()
        gradients = *call.input_gradients, *map(call.parameter_gradients.get, call.parameters)
        for position, gradient in enumerate(gradients):
            if gradient is not None and isinstance(layer, Add):
                backward += walk(gradient, _same, [call.output_gradient], threads=threads)
            elif gradient is not None:
                sources = call.output_gradient, call.output, *inputs
                backward += walk(gradient, _partial, sources, layer, position, threads=threads)
        return in_turn(walk(call.output, _value, inputs, layer, threads=threads)), in_turn(backward)


@attrs.frozen(eq=False)
class Sum(Kernel[tl.Layer]):
    """ReduceSum, ReduceMean or GlobalAveragePool."""

    backward_reads = ()

    def accepts(self, site: tl.Site) -> bool:
        x, y = site.inputs[0], site.outputs[0]
        return bool(x.dtype == np.float32 and x.size <= _MOST_TERMS * y.size)

    def prepare(self, call: tl.Call) -> Passes:
        x, threads = call.input, self.threads
        axes = self.original.mixed_axes(0, *call.site.inputs) or ()
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        y = call.output.reshape(shape)
        is_sum = isinstance(self.original, ReduceSum) and not isinstance(self.original, ReduceMean)
        divisor = np.array(1 if is_sum else x.size // y.size, np.float32)
        forward = walk(y, _same, [x], threads=threads)
        if not is_sum:
            forward += walk(y, _quotient, [y, divisor], threads=threads)
        if call.input_gradient is None:
            return in_turn(forward), in_turn([])
        sources = call.output_gradient.reshape(shape), divisor
        backward = walk(call.input_gradient, _quotient, sources, threads=threads)
        return in_turn(forward), in_turn(backward)
