"""What the layers that broadcast their inputs have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas.activations import element_gradient, element_value
from tapeloom_plugins.formulas.array_calls import ufunc
from tapeloom_plugins.formulas.contracts import shortcut
from tapeloom_plugins.formulas.tracer import Tracer

_BLOCK = 16384  # Elements at a time: temporaries stay small and in cache.


def blocks(xp: Any, *arrays: tl.Array) -> Iterator[Sequence[tl.Array]]:
    """Yield matching pieces of contiguous arrays, or the whole if their shapes differ."""
    if xp is not np or any(array.shape != arrays[0].shape for array in arrays):
        yield arrays
        return
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _BLOCK):
        yield [array[start : start + _BLOCK] for array in flat]


def broadcast(*shapes: tl.Shape) -> tl.Shape:
    """Return the common shape."""
    try:
        return sizes.broadcast(*shapes)
    except ValueError as error:
        raise tl.UsageError(
            f"{error}. Counting from the last axis, sizes must be equal or 1."
        ) from None


def promoted(*specs: tl.Spec) -> np.dtype[Any]:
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
    """y = function(...), for the primitive of that name, with its slopes from the one table.

    The inputs broadcast as in NumPy, and any of them may be a number or an array.
    """

    function: ClassVar[str]

    def value(self, xp: Any, *inputs: Any) -> Any:
        """Return y, as traced code would compute it."""
        return getattr(xp, self.function)(*inputs)

    def forward(self, call: tl.Call) -> None:
        if isinstance(call.output, Tracer) or not hasattr(call.xp, self.function):
            self._evaluate(call)
        else:
            ufunc(call.xp, self.function)(*call.inputs, out=call.output)

    def _evaluate(self, call: tl.Call) -> None:
        if isinstance(call.output, Tracer):
            call.output[...] = self.value(call.xp, *call.inputs)
        else:
            for y, *inputs in blocks(call.xp, call.output, *call.inputs):
                y[...] = element_value(self.value, call.xp, *inputs)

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

    @shortcut
    def backward(self, call: tl.Call) -> None:
        error = call.output_gradient
        for position, gradient in enumerate(call.input_gradients):
            if gradient is not None:
                is_whole = gradient.size == error.size
                full = gradient.reshape(error.shape) if is_whole else call.scratch["full"]
                for out, *given in blocks(call.xp, full, error, call.output, *call.inputs):
                    out[...] = element_gradient(self.value, position, call.xp, *given)
                if not is_whole:
                    sum_into(full, gradient)
