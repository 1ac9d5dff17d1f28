"""One ONNX node, as the function that converts it sees it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, cast, overload

import numpy as np
import onnx
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.extend import Node, Use
from tapeloom_plugins.formats.onnx.importing.reading import to_array
from tapeloom_plugins.formats.onnx.importing.values import Values

Results: TypeAlias = str | Sequence[str | None]
"""The names of the values behind an operator's outputs, with None for one that is not given."""
_Given: TypeAlias = str | ArrayLike | None
_Role: TypeAlias = str | Use | None


class UnknownValueError(tl.UsageError):
    """A converter needs a dtype or a shape that cannot be worked out."""


class Operator:
    """One ONNX node, as it is handed to the converter that turns it into layers.

    The converter calls `add` for each layer, and returns the names of the outputs' values.
    Any attribute that the converter does not read is reported as unsupported.

    Attributes:
        type: Such as `"Conv"`.
        opset: The version of its domain that the file uses.
        inputs: Names of values, with None for one that is left out.
        used: The positions of the outputs that something reads. Only those need be returned.
        output_count: How many outputs the node lists.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: list[str | None],
        opset: int,
        read: Collection[str],
        values: Values,
        name_part: Callable[[str], str],
    ) -> None:
        self.type, self.opset, self.inputs = proto.op_type, opset, inputs
        self.used = {at for at, name in enumerate(proto.output) if name and name in read}
        self.output_count = len(proto.output)
        self.nodes: list[Node] = []
        self.problems: list[str] = []
        self.unread = {attribute.name for attribute in proto.attribute}
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._values, self._name_part = values, name_part

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute as a number, a string, an array or a tuple."""
        self.unread.discard(name)
        if name not in self._attributes:
            return default
        return _plain(onnx.helper.get_attribute_value(self._attributes[name]))

    def refuse(self, what: str) -> None:
        """Report something as unsupported. Conversion goes on, to find everything at once."""
        self.problems.append(f"uses {what}, which is unsupported.")

    def input(self, position: int) -> str | None:
        """Return the name of an optional input."""
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int) -> tl.Array | None:
        """Return an input's contents, if it is an initializer or a Constant node."""
        return self._values.stored.get(self.input(position) or "")

    def known_contents(self, position: int) -> tuple[float | None, ...] | None:
        """Return a vector that follows from constants and shapes, with None for what can vary."""
        return self._values.contents(self.input(position) or "")

    def spec(self, position: int) -> tl.Spec | None:
        """Return what holds of an input at every size, in formulas of the free axes, if known."""
        return self._values.specs.get(self.input(position) or "")

    def is_data(self, position: int) -> bool:
        """Whether an input depends on what the model's inputs hold."""
        return self.input(position) in self._values.data

    def dtype(self, position: int) -> np.dtype[np.generic]:
        """Return an input's dtype."""
        if (dtype := self._values.describe(self.input(position) or "")[0]) is None:
            raise UnknownValueError(f"needs the type of {self.input(position)!r} to be known.")
        return dtype

    def known_shape(self, position: int) -> tuple[int | None, ...] | None:
        """Return an input's shape with None for free axes, or None if even its rank is unknown."""
        return self._values.describe(self.input(position) or "")[1]

    def shape(self, position: int) -> tl.Shape:
        """Return the shape of an input that must have a fixed one, such as a weight."""
        shape: Any = self.known_shape(position)
        if shape is None or None in shape:
            raise UnknownValueError(f"needs {self.input(position)!r} to have a fixed shape.")
        return tuple(shape)

    def type_name(self, dtype: np.dtype[np.generic]) -> Any:
        """Return what `Cast` calls a dtype: `"float"` for the model's own."""
        return "float" if dtype == self._values.dtype else dtype.name

    @overload
    def add(
        self, layer: tl.Layer, *inputs: _Given, outputs: int, **roles: _Role
    ) -> tuple[str, ...]: ...
    @overload
    def add(self, layer: tl.Layer, *inputs: _Given, **roles: _Role) -> str: ...
    def add(
        self, layer: tl.Layer, *inputs: _Given, outputs: int | _Role = 0, **roles: _Role
    ) -> Results:
        """Add a layer, and return its output or, given a number of `outputs`, a tuple of them.

        Inputs are values, None, or arrays, which become constants. `roles` gives a value, or a
        `Use` of one, for each of the layer's parameters.
        """
        read = [self._value(given) for given in inputs]
        while read and read[-1] is None:
            read.pop()
        uses = {
            role: given if isinstance(given, Use) else Use(given)
            for role, given in roles.items()
            if given is not None
        }
        name = self._name_part(type(layer).__name__.lower())
        names = (name, *(f"{name}:{index}" for index in range(1, cast(int, outputs))))
        self.nodes.append(Node(name, layer, tuple(read), names, uses))
        return names if outputs else name

    def _value(self, given: _Given) -> str | None:
        if given is None or isinstance(given, str):
            return given
        return self.add(constant_layer(np.asarray(given), self._values.dtype))


def constant_layer(array: tl.Array, model_dtype: np.dtype[np.generic]) -> tl.Layer:
    """Return a Constant layer that holds `array`.

    If the array has the model's dtype, the layer follows the model into another dtype. Any other
    array keeps its own.
    """
    other: Any = array.dtype.name if array.dtype.kind == "f" else None
    return tl.layers.Constant(array, None if array.dtype == model_dtype else other)


def _plain(value: object) -> object:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return to_array(value) if isinstance(value, onnx.TensorProto) else value
