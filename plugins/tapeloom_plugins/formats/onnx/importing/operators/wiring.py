"""Writing an operator as NumPy code on tensors, whose layers then become the operator's nodes."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import origin_of, sizes
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results, UnknownValueError
from tapeloom_plugins.layers.tensor_maths.nodes import Wired

Tensors: TypeAlias = tl.Tensor | tuple[tl.Tensor | None, ...]


@attrs.frozen
class _Placeholder(tl.Layer):
    """A value of which a binding may know anything, and which no rule may take for a constant."""

    ndim: int
    dtype: str
    last: int | None

    shape_inputs = (0,)

    def output(self, free: tl.Spec) -> tl.Spec:
        fixed = [] if self.last is None else [self.last]
        unknown = (sizes.Size.unknown(1) for _ in range(self.ndim - len(fixed)))
        return tl.Spec((), self.dtype).with_shape(*unknown, *fixed)


class Wiring:
    """Tensors that stand for an operator's values.

    Each has its value's dtype and number of axes, and sizes that are unknown. Maths on tensors
    then reads them when the model is bound, and so holds at the real ones.

    Attributes:
        precision: The dtype of the floats that the code brings in, or None for the model's own.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._names: dict[Wired, str] = {}
        self.precision: str | None = None

    def optional(self, position: int, ndim: int | None = None) -> tl.Tensor | None:
        """Return an input, or None if it is left out."""
        return self.input(position, ndim) if self._operator.input(position) else None

    def input(
        self, position: int, ndim: int | None = None, *, last: int | None = None
    ) -> tl.Tensor:
        """Return an input that must be there.

        It has `ndim` axes, by default the value's own. Element-wise code passes 0, and then works
        even if the number of axes is unknown. Any other must not, or an axis such as -1 is wrong.
        `last` is the size of its last axis, where the code needs that.
        """
        operator = self._operator
        if (name := operator.input(position)) is None:
            raise tl.UsageError(f"needs its input number {position + 1}.")
        dtype = operator.dtype(position)
        if not self._names and dtype.kind == "f" and operator.type_name(dtype) != "float":
            self.precision = self.precision or dtype.name
        ndim = (
            self.rank(position)
            if ndim is None
            else ndim or len(operator.known_shape(position) or ())
        )
        return self.standing_for(name, ndim, dtype, last)

    def setting(self, position: int, ndim: int | None = None) -> tl.Tensor:
        """Return an input that is never learned. A stored one is kept out of the parameters."""
        if (stored := self._operator.constant(position)) is None:
            given = self.input(position, ndim)
            is_float = self._operator.dtype(position).kind == "f"
            return tl.layers.Cast("float")(given) if is_float and self.precision else given
        name = self.name(tl.layers.Constant(stored)())
        return self.standing_for(name, ndim or stored.ndim, stored.dtype)

    def rank(self, position: int) -> int:
        """Return an input's number of axes."""
        if (shape := self._operator.known_shape(position)) is None:
            name = self._operator.input(position)
            raise UnknownValueError(f"needs the number of axes of {name!r} to be known.")
        return len(shape)

    def apply(self, layer: tl.Layer, x: tl.Tensor, *others: str | None) -> tl.Tensor:
        """Apply a layer by name alone. The result has the dtype and the number of axes of `x`."""
        name = self._operator.add(layer, self.name(x), *others)
        return self.standing_for(name, x.ndim, x.dtype)

    def name(self, tensor: tl.Tensor) -> str:
        """Add the nodes that compute a tensor, and return the name of its value."""
        waiting: list[Any] = [tensor]
        while waiting:
            layer, inputs = origin_of(waiting[-1])
            missing = [x for x in inputs if x is not None and x not in self._names]
            if waiting[-1] in self._names:
                waiting.pop()
            elif missing:
                waiting += missing
            else:
                read = [None if x is None else self._names[x] for x in inputs]
                self._names[waiting.pop()] = self._operator.add(self._at_precision(layer), *read)
        return self._names[tensor]

    def standing_for(
        self, name: str, ndim: int, dtype: DTypeLike | None, last: int | None = None
    ) -> tl.Tensor:
        """Return a tensor for the value with this name."""
        own = "float32" if np.dtype(dtype).kind == "f" else np.dtype(dtype).name
        tensor = _Placeholder(ndim, own, last)(tl.Input("free", (None,)))
        self._names[tensor] = name
        return tensor

    def _at_precision(self, layer: tl.Layer) -> tl.Layer:
        is_float = (isinstance(layer, tl.layers.Constant) and layer.value.dtype.kind == "f") or (
            isinstance(layer, tl.layers.Cast) and layer.dtype == "float"
        )
        changes = {"dtype": self.precision} if self.precision and is_float else {}
        return attrs.evolve(layer, **changes)


def wired(function: Callable[[Operator, Wiring], Tensors]) -> Callable[[Operator], Results]:
    """Make a converter of a function that returns a tensor, or a tuple of tensors and None."""

    @functools.wraps(function)
    def converter(operator: Operator) -> Results:
        given = function(operator, wiring := Wiring(operator))
        results = given if isinstance(given, tuple) else (given,)
        return [None if result is None else wiring.name(result) for result in results]

    return converter
