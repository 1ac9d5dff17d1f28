"""What the layers that broadcast their inputs have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas.activations import element_value
from tapeloom_plugins.formulas.array_calls import ufunc
from tapeloom_plugins.formulas.contracts import Primitive
from tapeloom_plugins.formulas.tracer import Tracer

_BLOCK = 16384  # Elements at a time: temporaries stay small and in cache.
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_PREDICATES = {*_COMPARISONS, "isnan", "logical_and", "logical_or", "logical_xor", "logical_not"}
_ON_INTEGERS = {
    *("subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("maximum", "minimum", "clip", "absolute", "negative", "sign"),
}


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


def _on_integers(xp: Any, name: str, *inputs: tl.Array) -> Any:
    """Return a function of integers, or refuse what it cannot give."""
    a, b = inputs[0], inputs[-1]
    if not isinstance(b, Tracer) or b.expression.number is not None:
        if name in ("divide", "remainder", "fmod") and not b.all():
            raise tl.UsageError("was asked to divide an integer by zero.")
        if name == "power" and (b < 0).any():
            raise tl.UsageError("cannot raise an integer to a negative power. Cast it to float.")
    if name == "divide":
        return a // b + xp.where((a < 0) != (b < 0), a % b, 0).astype(bool)
    if name in ("maximum", "minimum") and "O" in (a.dtype.kind, b.dtype.kind):
        return np.frompyfunc(getattr(sizes, name), 2, 1)(
            a, b
        )  # Sizes need not say which is larger.
    return getattr(xp, name)(*inputs)


@attrs.frozen
class Broadcasting(tl.Layer, Primitive):
    """y = function(...), for the NumPy library's function of that name.

    The inputs broadcast as in NumPy, and any of them may be a number or an array.
    """

    function: ClassVar[str]

    def __call__(
        self, *inputs: Any, name: str | None = None, parameters: Mapping[str, Any] | None = None
    ) -> Any:
        literal = int | float | np.generic | np.ndarray
        operands = [tl.layers.Constant(x)() if isinstance(x, literal) else x for x in inputs]
        return super().__call__(*operands, name=name, parameters=parameters)

    def output(self, *inputs: Any, **_: Any) -> tl.Spec:
        name = self.function
        count = 3 if name == "clip" else getattr(getattr(np, name, None), "nin", 1)
        if len(inputs) != count:
            raise tl.UsageError(f"expects {count} inputs for {name}, but got {len(inputs)}.")
        shape, dtype = broadcast(*(spec.shape for spec in inputs)), promoted(*inputs)
        if name not in _PREDICATES and dtype.kind not in ("fiu" if name in _ON_INTEGERS else "f"):
            raise tl.UsageError(f"cannot take {dtype}. Cast the input to float first.")
        return tl.Spec(shape, bool if name in _PREDICATES else dtype)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def value(self, xp: Any, *inputs: Any) -> Any:
        """Return y, as traced code would compute it."""
        return getattr(xp, self.function)(*inputs)

    def forward(self, call: tl.Call) -> None:
        if call.site.outputs[0].dtype.kind in "iu" and self.function in _ON_INTEGERS:
            call.output[...] = _on_integers(call.xp, self.function, *call.inputs)
        elif isinstance(call.output, Tracer):
            call.output[...] = self.value(call.xp, *call.inputs)
        else:
            self.compute(call)

    def compute(self, call: tl.Call) -> None:
        """Fill the output, which is an array."""
        if hasattr(call.xp, self.function):
            ufunc(call.xp, self.function)(*call.inputs, out=call.output)
        else:
            for y, *inputs in blocks(call.xp, call.output, *call.inputs):
                y[...] = element_value(self.value, call.xp, *inputs)
