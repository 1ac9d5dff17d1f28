"""The matrix product of two tensors."""

import math

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.elementwise.broadcasting import broadcast, promoted, sum_into


def as_matrices(a: tl.Shape, b: tl.Shape) -> tuple[tl.Shape, tl.Shape, tl.Shape]:
    """Return the shapes of both factors and of their product, each with two axes or more."""
    a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    if len(b) == 2:  # One large product is faster than a batch of small ones.
        a = (math.prod(a[:-1]), a[-1])
    return a, b, (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


@attrs.frozen
class MatMul(tl.Layer):
    """a @ b, from (..., n, k) and (..., k, m) to (..., n, m), with NumPy's rules."""

    backward_reads = ("inputs",)

    def output(self, a: tl.Spec, b: tl.Spec) -> tl.Spec:
        if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise tl.UsageError(
                f"expects shapes (..., n, k) and (..., k, m), but got {a.shape} and {b.shape}."
            )
        columns = b.shape[-1:] if b.ndim > 1 else ()
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        return tl.Spec((*batch, *a.shape[-2:-1], *columns), promoted(a, b))

    def mixed_axes(self, position: int, a: tl.Spec, b: tl.Spec) -> tuple[int, ...]:
        return (-2,) if position and b.ndim > 1 else (-1,)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        *factors, product = as_matrices(*(spec.shape for spec in site.inputs))
        return {
            f"full_{position}": tl.Scratch((*product[:-2], *shape[-2:]), "backward")
            for position, shape in enumerate(factors)
            if shape[:-2] != product[:-2] and site.node.inputs[position] in site.wanted
        }

    def forward(self, call: tl.Call) -> None:
        a, b, product = self._matrices(call, call.output)
        call.xp.matmul(a, b, out=product)

    def backward(self, call: tl.Call) -> None:
        a, b, error = self._matrices(call, call.output_gradient)
        products = [(a, error, b.swapaxes(-1, -2)), (b, a.swapaxes(-1, -2), error)]
        for position, (factor, left, right) in enumerate(products):
            if (gradient := call.input_gradients[position]) is None:
                continue
            if (full := call.scratch.get(f"full_{position}")) is None:
                call.xp.matmul(left, right, out=gradient.reshape(factor.shape))
            else:
                call.xp.matmul(left, right, out=full)
                sum_into(full, gradient.reshape(factor.shape))

    def _matrices(self, call: tl.Call, result: tl.Array) -> list[tl.Array]:
        shapes = as_matrices(*(x.shape for x in call.inputs))
        return [x.reshape(shape) for x, shape in zip((*call.inputs, result), shapes, strict=True)]
