"""Arrays of an ONNX graph, with which a task's encoding is written much as it is in NumPy.

Tracing cannot do this job: an encoding reads strings, and the sizes of its arrays follow the data.
"""

from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tapeloom_plugins.formats.onnx.exporting.writing import END, Export, tensor_type

ML_DOMAIN = "ai.onnx.ml"


def _binary(
    operator: str, dtype: DTypeLike | None = None, *, swapped: bool = False
) -> Callable[["Value", "Operand"], "Value"]:
    def method(self: "Value", other: "Operand") -> "Value":
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        return left.apply(operator, right, dtype=dtype)

    return method


def _reduction(operator: str) -> Callable[..., "Value"]:
    def method(self: "Value", axis: int = 0) -> "Value":
        return self.apply(operator, [axis], keepdims=0)

    return method


@attrs.frozen(eq=False)
class Value:
    """An array that the file computes. Its operators and methods add nodes to the graph.

    The second operand is converted to the dtype of the first. Strings have the dtype `object`.
    """

    node: Export
    name: str
    dtype: np.dtype[np.generic]

    __array_ufunc__ = None  # So that `array * value` comes here.

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    __and__, __or__ = _binary("And"), _binary("Or")
    __matmul__ = _binary("MatMul")
    equals, maximum, minimum = _binary("Equal", bool), _binary("Max"), _binary("Min")
    sum, max, min = map(_reduction, ("ReduceSum", "ReduceMax", "ReduceMin"))

    def apply(
        self,
        operator: str,
        *others: "Operand",
        dtype: DTypeLike | None = None,
        **attributes: object,
    ) -> "Value":
        """Return an operator's output. Operands that are not values are int64, as axes are."""
        names = [(o if isinstance(o, Value) else self.constant(o, "int64")).name for o in others]
        name = self.node.add(operator, self.name, *names, **attributes)
        return Value(self.node, name, np.dtype(dtype or self.dtype))

    def constant(self, array: ArrayLike, dtype: DTypeLike = "float64") -> "Value":
        """Return a constant in the same graph."""
        return Value(self.node, self.node.constant(array, dtype), np.dtype(dtype))

    def like(self, other: "Operand") -> "Value":
        """Return a value, array or number as a value of this one's dtype."""
        if isinstance(other, Value):
            return other.astype(self.dtype)
        return self.constant(other, self.dtype)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Return the elements as `dtype`."""
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=tensor_type(dtype))

    def __abs__(self) -> "Value":
        return self.apply("Abs")

    def __invert__(self) -> "Value":
        return self.apply("Not")

    def __floordiv__(self, divisor: float) -> "Value":
        return (self / divisor).apply("Floor")

    def __mod__(self, divisor: float) -> "Value":
        return self - self // divisor * divisor

    def __getitem__(self, key: object) -> "Value":
        """Index each axis by itself, with a slice, None, positions or a mask that is a value."""
        result, parts = self, key if isinstance(key, tuple) else (key,)
        axis = sum(part is not None for part in parts)
        for part in reversed(parts):  # From the back, so that the axes still to do stay in place.
            axis -= part is not None
            if part is None:
                result = result.apply("Unsqueeze", [axis])
            elif isinstance(part, slice):
                if part != slice(None):
                    bounds = [part.start or 0], [END if part.stop is None else part.stop]
                    result = result.apply("Slice", *bounds, [axis], [part.step or 1])
            elif not isinstance(part, Value):
                result = result.apply("Gather", part, axis=axis)
            elif part.dtype == bool:
                result = result.apply("Compress", part, axis=axis)
            else:
                result = result.apply("Gather", part.astype("int64"), axis=axis)
        return result

    def reshape(self, *shape: int) -> "Value":
        """Return the elements in another shape. A size of 0 keeps that of the same axis."""
        return self.apply("Reshape", shape)

    def clip(self, low: "Operand", high: "Operand") -> "Value":
        """Limit the elements. What a NaN gives depends on the runtime."""
        return self.maximum(low).minimum(high)

    def is_nan(self) -> "Value":
        """Return where the elements are NaN."""
        return self.apply("IsNaN", dtype=bool)

    def count(self) -> "Value":
        """Return how many elements of a vector are true, as a float64."""
        return self.astype("float64").sum()

    def length(self) -> "Value":
        """Return the size of the first axis, as a float64."""
        return self.apply("Shape", dtype="int64")[0].astype("float64")

    def cumsum(self) -> "Value":
        """Return 0, and then the running sums of a vector, as float64."""
        return concatenate([[0], self.astype("float64")]).apply("CumSum", 0)

    def argmax(self) -> "Value":
        """Return the position of the first largest element along the last axis."""
        return self.apply("ArgMax", dtype="int64", axis=-1, keepdims=0)

    def sorted(self) -> tuple["Value", "Value"]:
        """Return the elements in rising order along the first axis, and where each came from."""
        count = self.apply("Shape", end=1)
        names = self.node.add_many("TopK", 2, self.name, count.name, axis=0, largest=0)
        return attrs.evolve(self, name=names[0]), Value(self.node, names[1], np.dtype("int64"))

    def look_up(self, table: Mapping[str, float], default: float) -> "Value":
        """Return each string's whole number or NaN in `table`, as a float64."""
        table = {"": default} | dict(table)  # The operator needs at least one key.
        return self.apply(
            "LabelEncoder",
            dtype="float32",
            domain=ML_DOMAIN,
            keys_strings=list(table),
            values_floats=list(map(float, table.values())),
            default_float=float(default),
        ).astype("float64")

    def unless(self, faults: "Value", message: str) -> "Value":
        """Return these numbers, but end the run with an error if any of `faults` is true.

        ONNX has no assertion. So a node whose name is the message reads past the end of an array,
        which a runtime reports under that name.
        """
        assert self.dtype.kind != "O"  # ONNX Runtime's Gather garbles whole rows of strings.
        position = faults.reshape(-1).count().astype("int64")
        checked = self[None].apply("Gather", position)
        self.node.draft.nodes[-1].name = f"{message} ({checked.name})"
        return checked


Operand = Value | ArrayLike


def _as_values(parts: Sequence[Operand]) -> list[Value]:
    first = next(part for part in parts if isinstance(part, Value))
    return [first.like(part) for part in parts]


def concatenate(parts: Sequence[Operand], axis: int = 0) -> Value:
    """Join values and arrays, in the dtype of the first value."""
    first, *others = _as_values(parts)
    return first.apply("Concat", *others, axis=axis)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join values along a new axis."""
    return concatenate([part.apply("Unsqueeze", [axis]) for part in parts], axis)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """Choose element by element. Two numbers give float64."""
    if not isinstance(chosen, Value) and not isinstance(otherwise, Value):
        chosen = condition.constant(chosen)
    first, second = _as_values([chosen, otherwise])
    return condition.apply("Where", first, second, dtype=first.dtype)
