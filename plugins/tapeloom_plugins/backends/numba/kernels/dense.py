"""Kernels for the Dense and Activation layers."""

import attrs

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import compiled
from tapeloom_plugins.backends.numba.blocks.products import product
from tapeloom_plugins.backends.numba.blocks.programs import in_turn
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


@attrs.frozen(eq=False)
class Dense(Kernel[layer.Dense]):
    """Dense as a matrix product whose sums start at the bias, then a pass for the activation."""

    def accepts(self, site: tl.Site) -> bool:
        return compiles(self.original.activation)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        needed = self.original.activation and site.wanted
        return {"slopes": tl.Scratch(site.outputs[0].shape)} if needed else {}

    def prepare(self, call: tl.Call) -> Passes:
        threads, gradients = self.threads, call.parameter_gradients
        x, y, weight = rows_of(call.input), rows_of(call.output), call.parameters["weight"]
        slopes = call.scratch.get("slopes")
        forward, backward = [product(y, x, weight.T, call.parameters.get("bias"), threads)], []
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
                backward.append(product(rows_of(call.input_gradient), error, weight, None, threads))
            if "weight" in gradients:
                backward.append(product(gradients["weight"], error.T, x, None, threads))
        return in_turn(forward), in_turn(backward)


@attrs.frozen(eq=False)
class Activation(Kernel[activation.Activation]):
    """An activation as one pass over memory forward, which keeps the slopes, and one backward."""

    backward_reads = ()

    def accepts(self, site: tl.Site) -> bool:
        return compiles(self.original.function)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"slopes": tl.Scratch(site.outputs[0].shape)} if site.wanted else {}

    def prepare(self, call: tl.Call) -> Passes:
        slopes, threads = call.scratch.get("slopes", call.output), self.threads
        code = compiled(activation_formula, self.original.function, bool(call.site.wanted))
        forward = each_element(code, call.input, call.output, slopes, threads=threads)
        if call.input_gradient is None:
            return forward, in_turn([])
        arrays = call.output_gradient, slopes, call.input_gradient
        return forward, each_element(compiled(product_formula), *arrays, threads=threads)
