"""One ONNX node, as the function that converts it sees it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, cast, overload

import attrs
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import Node, Use, origin_of, sizes
from tapeloom_plugins.formats.onnx.importing.reading import to_array
from tapeloom_plugins.formats.onnx.importing.values import Values

Results: TypeAlias = str | tl.Tensor | Sequence[str | tl.Tensor | None]
"""The values behind an operator's outputs, by name or as tensors. None is one that is not given."""
_Given: TypeAlias = str | tl.Tensor | ArrayLike | None
_Role: TypeAlias = str | tl.Tensor | Use | None


class UnknownValueError(tl.UsageError):
    """A converter needs a dtype or a shape that cannot be worked out."""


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


class Operator:
    """One ONNX node, as it is handed to the converter that turns it into layers.

    The converter calls `add` for each layer, or does maths on the `tensor` of each input, and
    returns the outputs' values. Any attribute that it does not read is reported as unsupported.

    Attributes:
        type: Such as `"Conv"`.
        opset: The version of its domain that the file uses.
        inputs: Names of values, with None for one that is left out.
        used: The positions of the outputs that something reads. Only those need be returned.
        output_count: How many outputs the node lists.
        precision: The dtype of the floats that maths brings in, or None for the model's own.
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
        self._names: dict[object, str] = {}
        self.precision: str | None = None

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

    def rank(self, position: int) -> int:
        """Return an input's number of axes."""
        if (shape := self.known_shape(position)) is None:
            name = self.input(position)
            raise UnknownValueError(f"needs the number of axes of {name!r} to be known.")
        return len(shape)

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

        Inputs are values, tensors, None, or arrays, which become constants. `roles` gives a
        value, or a `Use` of one, for each of the layer's parameters.
        """
        read = [self.name(given) for given in inputs]
        while read and read[-1] is None:
            read.pop()
        uses = {
            role: given if isinstance(given, Use) else Use(str(self.name(given)))
            for role, given in roles.items()
            if given is not None
        }
        name = self._name_part(type(layer).__name__.lower())
        names = (name, *(f"{name}:{index}" for index in range(1, cast(int, outputs))))
        self.nodes.append(Node(name, layer, tuple(read), names, uses))
        return names if outputs else name

    def tensor(self, position: int, ndim: int | None = None, last: int | None = None) -> tl.Tensor:
        """Return an input as a tensor of unknown sizes, so that maths on it holds at the real ones.

        It has `ndim` axes, by default the value's own. Element-wise code passes 0, and then works
        even if the number of axes is unknown. Any other must not, or an axis such as -1 is wrong.
        `last` is the size of its last axis, where the code needs that.
        """
        if (name := self.input(position)) is None:
            raise tl.UsageError(f"needs its input number {position + 1}.")
        dtype = self.dtype(position)
        if not self._names and dtype.kind == "f" and dtype != self._values.dtype:
            self.precision = self.precision or dtype.name
        if not ndim:
            ndim = self.rank(position) if ndim is None else len(self.known_shape(position) or ())
        return self._tensor_for(name, ndim, dtype, last)

    def optional(self, position: int, ndim: int | None = None) -> tl.Tensor | None:
        """Return an input as a tensor, or None if it is left out."""
        return self.tensor(position, ndim) if self.input(position) else None

    def setting(self, position: int, ndim: int | None = None) -> tl.Tensor:
        """Return a tensor that is never learned. A stored one is kept out of the parameters."""
        if (stored := self.constant(position)) is None:
            given = self.tensor(position, ndim)
            is_float = self.dtype(position).kind == "f"
            return tl.layers.Cast("float")(given) if is_float and self.precision else given
        name = str(self.name(tl.layers.Constant(stored)()))
        return self._tensor_for(name, ndim or stored.ndim, stored.dtype)

    def apply(self, layer: tl.Layer, x: tl.Tensor, *others: _Given) -> tl.Tensor:
        """Add a layer without its shape rule. The result has the dtype and the rank of `x`."""
        return self._tensor_for(self.add(layer, x, *others), x.ndim, x.dtype)

    def name(self, given: _Given) -> str | None:
        """Return the name of a value, after adding the nodes that compute a tensor or an array."""
        if given is None or isinstance(given, str):
            return given
        if not isinstance(given, tl.Tensor):
            return self.add(constant_layer(np.asarray(given), self._values.dtype))
        if given not in self._names:
            layer, inputs = origin_of(given)
            is_float = isinstance(layer, tl.layers.Constant) and layer.value.dtype.kind == "f"
            if self.precision and (is_float or layer == tl.layers.Cast("float")):
                layer = attrs.evolve(cast(tl.layers.Cast, layer), dtype=cast(Any, self.precision))
            self._names[given] = self.add(layer, *cast(Sequence[tl.Tensor], inputs))
        return self._names[given]

    def _tensor_for(
        self, name: str, ndim: int, dtype: DTypeLike | None, last: int | None = None
    ) -> tl.Tensor:
        own = "float32" if np.dtype(dtype).kind == "f" else np.dtype(dtype).name
        tensor = _Placeholder(ndim, own, last)(tl.Input("free", (None,)))
        self._names[tensor] = name
        return tensor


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
