"""Kernels for Dense, MatMul and activations."""

import functools
from typing import Any, Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import compiled
from tapeloom_plugins.backends.numba.blocks.products import batched_product, product
from tapeloom_plugins.backends.numba.blocks.programs import Program, in_turn
from tapeloom_plugins.backends.numba.blocks.rows import column_sums, each_element
from tapeloom_plugins.backends.numba.kernels.base import (
    Kernel,
    activation_formula,
    compiles,
    product_formula,
    rows_of,
)
from tapeloom_plugins.layers.basic import activation
from tapeloom_plugins.layers.dense import layer
from tapeloom_plugins.layers.elementwise import matmul
from tapeloom_plugins.layers.elementwise.limits import Clip


@attrs.frozen(eq=False)
class Dense(Kernel[layer.Dense]):
    """Dense as a matrix product whose sums start at the bias, then a pass for the activation."""

    def accepts(self, site: tl.Site) -> bool:
        return compiles(self.original.activation)

    def followed_by(self, function: tl.Activation, site: tl.Site) -> Self | None:
        if self.original.activation:
            return None
        return attrs.evolve(self, original=attrs.evolve(self.original, activation=function))

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        needed = self.original.activation and site.wanted
        return {"slopes": tl.Scratch(site.outputs[0].shape)} if needed else {}

    def prepare(self, call: tl.Call) -> Passes:
        threads, gradients = self.threads, call.parameter_gradients
        x, y, weight = rows_of(call.input), rows_of(call.output), call.parameters["weight"]
        slopes = call.scratch.get("slopes")
        multiply = functools.partial(product, threads=threads, mixed=self.mixed)
        careful = self.mixed and self.mixed.for_inputs()
        forward, backward = (
            [multiply(y, x, weight.T, call.parameters.get("bias"), mixed=careful)],
            [],
        )
        if self.original.activation:
            code = compiled(activation_formula, self.original.activation, slopes is not None)
            forward.append(
                each_element(code, y, y, y if slopes is None else slopes, threads=threads)
            )
        if call.site.wanted:
            error = rows_of(call.output_gradient)
            if slopes is not None:
                backward.append(
                    each_element(compiled(product_formula), error, slopes, slopes, threads=threads)
                )
                error = rows_of(slopes)
            if "bias" in gradients:
                backward += column_sums(gradients["bias"], error, threads)
            if call.input_gradient is not None:
                backward.append(multiply(rows_of(call.input_gradient), error, weight))
            if "weight" in gradients:
                backward.append(multiply(gradients["weight"], error.T, x))
        return in_turn(forward), in_turn(backward)


@attrs.frozen(eq=False)
class MatMul(Kernel[matmul.MatMul]):
    """A batch of matrix products, or one product where the second factor is one matrix."""

    def accepts(self, site: tl.Site) -> bool:
        a, b, _ = matmul.as_matrices(*(spec.shape for spec in site.inputs))
        return a[:-2] == b[:-2] and all(spec.dtype == np.float32 for spec in site.inputs)

    def prepare(self, call: tl.Call) -> Passes:
        shapes = matmul.as_matrices(*(x.shape for x in call.inputs))

        def multiply(c: tl.Array, like: int, a: tl.Array, b: tl.Array) -> Program:
            return batched_product(c.reshape(-1, *shapes[like][-2:]), a, b, self.threads)

        a, b = (x.reshape(-1, *shape[-2:]) for x, shape in zip(call.inputs, shapes, strict=False))
        backward = []
        for position, gradient in enumerate(call.input_gradients):
            if gradient is not None:
                error = call.output_gradient.reshape(-1, *shapes[2][-2:])
                factors = (a.swapaxes(1, 2), error) if position else (error, b.swapaxes(1, 2))
                backward.append(multiply(gradient, position, *factors))
        return multiply(call.output, 2, a, b), in_turn(backward)


@attrs.frozen
class _Clipping(tl.Activation):
    minimum: float | None
    maximum: float | None

    def forward(self, xp: Any, x: Any) -> Any:
        x = x if self.minimum is None else xp.maximum(x, self.minimum)
        return x if self.maximum is None else xp.minimum(x, self.maximum)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return x == y


@attrs.frozen(eq=False)
class Activation(Kernel[activation.Activation | Clip]):
    """An activation as one pass over memory forward, which keeps the slopes, and one backward."""

    backward_reads = ()

    @property
    def function(self) -> tl.Activation:
        """The function that it applies."""
        if isinstance(self.original, Clip):
            return _Clipping(self.original.minimum, self.original.maximum)
        return tl.Activation.resolve(self.original.function)

    def accepts(self, site: tl.Site) -> bool:
        return compiles(self.function)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"slopes": tl.Scratch(site.outputs[0].shape)} if site.wanted else {}

    def prepare(self, call: tl.Call) -> Passes:
        slopes, threads = call.scratch.get("slopes", call.output), self.threads
        code = compiled(activation_formula, self.function, bool(call.site.wanted))
        forward = each_element(code, call.input, call.output, slopes, threads=threads)
        if call.input_gradient is None:
            return forward, in_turn([])
        arrays = call.output_gradient, slopes, call.input_gradient
        return forward, each_element(compiled(product_formula), *arrays, threads=threads)
