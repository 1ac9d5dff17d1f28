"""What the layers that broadcast their inputs have in common."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes


def broadcast(*shapes: tl.Shape) -> tl.Shape:
    """Return the common shape."""
    try:
        return sizes.broadcast(*shapes)
    except ValueError as error:
        raise tl.UsageError(
            f"{error}. Counting from the last axis, sizes must be equal or 1."
        ) from None


def promoted(*specs: tl.Spec) -> Any:
    """Return the dtype that holds them all. Integers never widen a floating-point type."""
    floats = [spec.dtype for spec in specs if spec.dtype.kind == "f"]
    return np.result_type(*(floats or [spec.dtype for spec in specs]))


def sum_into(full: tl.Array, gradient: tl.Array) -> None:
    """Undo broadcasting: add `full` up over the axes that `gradient` lacks."""
    padded = (1,) * (full.ndim - gradient.ndim) + gradient.shape
    spread = tuple(axis for axis, size in enumerate(padded) if size != full.shape[axis])
    full.sum(axis=spread, keepdims=True, out=gradient.reshape(padded))


@attrs.frozen
class Broadcasting(tl.Layer):
    """A layer whose inputs broadcast as in NumPy. Any of them may be a number or an array."""

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def __call__(
        self, *inputs: Any, name: str | None = None, parameters: Mapping[str, Any] | None = None
    ) -> Any:
        literal = int | float | np.generic | np.ndarray
        operands = [tl.layers.Constant(x)() if isinstance(x, literal) else x for x in inputs]
        return super().__call__(*operands, name=name, parameters=parameters)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        (output,) = site.outputs
        wanted = [
            spec
            for name, spec in zip(site.node.inputs, site.inputs, strict=True)
            if name in site.wanted
        ]
        if all(spec.size == output.size for spec in wanted):
            return {}
        return {"full": tl.Scratch(output.shape, "backward")}

    def partial(self, call: tl.Call, position: int, out: tl.Array) -> None:
        """Write one input's gradient, at the shape of the output."""
        raise NotImplementedError

    def backward(self, call: tl.Call) -> None:
        error = call.output_gradient
        for position, gradient in enumerate(call.input_gradients):
            if gradient is not None and gradient.size == error.size:
                self.partial(call, position, gradient.reshape(error.shape))
            elif gradient is not None:
                self.partial(call, position, call.scratch["full"])
                sum_into(call.scratch["full"], gradient)
