"""Reverse-mode differentiation of ONNX nodes, by writing more ONNX nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import onnx

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.formats.onnx.training.values import Axes, Operation, Values

Rule: TypeAlias = Callable[["Back", int], str | None]
"""A function that returns the gradient of the input at a position, or None if that is zero."""


@attrs.define
class Backward:
    """The backward pass of one graph, or of one body.

    Attributes:
        rules: By operation.
        values: Those of the forward graph.
        varying: The values that need a gradient.
        gradients: Each value's gradient, as far as it has been added up.
    """

    rules: Mapping[str, Rule]
    values: Values
    varying: set[str]
    gradients: dict[str, str] = attrs.Factory(dict)

    def give(self, export: Export, value: str, gradient: str) -> None:
        """Add to a value's gradient."""
        if value in self.gradients:
            gradient = export.add("Add", self.gradients[value], gradient)
        self.gradients[value] = gradient

    def gradient_of(self, export: Export, value: str) -> str:
        """Return a value's gradient, which is zeros if none has reached it."""
        return self.gradients.get(value) or filled(export, self.values, value, 0)

    def through(self, export: Export, nodes: Sequence[onnx.NodeProto]) -> None:
        """Pass gradients back through the nodes of one layer, and write that work to `export`."""
        is_guarded = False
        for operation in reversed(list(self.values.operations(nodes))):
            if not any(n in self.gradients and n in self.varying for n in operation.outputs):
                continue
            if operation.name not in self.rules:
                raise tl.UsageError(
                    f"is written with the operator {operation.name}, whose gradient cannot be. "
                    "Freeze this node and all that comes before it."
                )
            is_guarded |= operation.name == "where"
            typed = export.with_dtype(self.values.dtype(operation.outputs[0]))
            back = Back(self, typed, operation, is_guarded)
            for position, name in enumerate(operation.inputs):
                if name in self.varying and (part := self.rules[operation.name](back, position)):
                    self.give(export, name, part)


def filled(export: Export, values: Values, like: str, number: float) -> str:
    """Return an array of one number, with the shape and dtype of a forward value."""
    return export.with_dtype(values.dtype(like)).add("Expand", number, export.add("Shape", like))


@attrs.define
class Back:
    """One operation, as its rule sees it.

    Attributes:
        backward: The pass.
        export: Where to write, with the dtype of the first output.
        operation: The forward operation.
        is_guarded: Whether a formula's `where` comes after it in the same layer. It may then lie
            in a branch that was not taken, where its slope need not be finite.
        shared: For a rule to keep work in that serves several positions.
    """

    backward: Backward
    export: Export
    operation: Operation
    is_guarded: bool
    shared: dict[Any, Any] = attrs.Factory(dict)

    @property
    def x(self) -> str:
        """The first input."""
        return self.operation.inputs[0]

    @property
    def y(self) -> str:
        """The first output."""
        return self.operation.outputs[0]

    @property
    def gradient(self) -> str:
        """The gradient of the first output."""
        return self.backward.gradients[self.y]

    @property
    def values(self) -> Values:
        """Those of the forward graph."""
        return self.backward.values

    def input(self, position: int) -> str:
        """Return an input, or `""` if it is left out."""
        return "".join(self.operation.inputs[position : position + 1])

    def setting(self, name: str, default: Any = None) -> Any:
        """Return an attribute."""
        value = self.operation.settings.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def add(self, operator: str, *inputs: str | float, **attributes: Any) -> str:
        """Add an operator."""
        return self.export.add(operator, *inputs, **attributes)

    def integers(self, *values: int) -> str:
        """Add a constant vector."""
        return self.export.integers(*values)

    def shape(self, value: str, start: int | None = None, end: int | None = None) -> str:
        """Return some of a value's sizes, as they are at run time."""
        return self.add("Shape", value, start=start, end=end)

    def sizes(self, *parts: str | int) -> str:
        """Return one vector, from vectors and whole numbers."""
        vectors = (part if isinstance(part, str) else self.integers(part) for part in parts)
        return self.add("Concat", *vectors, axis=0)

    def reshape(self, value: str, *parts: str | int) -> str:
        """Reshape to the `sizes` of `parts`."""
        return self.add("Reshape", value, self.sizes(*parts), allowzero=int(-1 not in parts))

    def filled(self, like: str, number: float) -> str:
        """Return an array of one number, like a forward value."""
        return filled(self.export, self.values, like, number)

    def axes(self, value: str) -> Axes:
        """Return a forward value's shape, for a rule that cannot do without its rank."""
        if (shape := self.values.shape(value)) is None:
            raise tl.UsageError(
                f"gives the operator {self.operation.name} a value whose rank is not known, so its "
                "gradient cannot be written. Freeze this node and all that comes before it."
            )
        return shape

    def narrowed(self, gradient: str, position: int) -> str:
        """Return the gradient of an operand that was broadcast against the other operands."""
        shapes = [self.values.shape(name) for name in self.operation.inputs if name]
        x, result = self.input(position), self.values.shape(self.y)
        own = self.values.shape(x)
        if own is not None and result is not None and None not in shapes:
            # Where no other operand has the axis, even a size without a name is the result's.
            result = tuple(
                "alone"
                if sum(len(s) >= -at and s[at] != 1 for s in shapes if s) == 1 and size != 1
                else size
                for at, size in enumerate(result, -len(result))
            )
            own = tuple(
                "alone" if result[at] == "alone" and size != 1 else size
                for at, size in enumerate(own, -len(own))
            )
        return self.sum_to(gradient, result, x, own)

    def sum_to(self, gradient: str, shape: Axes | None, x: str, own: Axes | None) -> str:
        """Add up a `gradient` of some `shape` along the axes on which `x` was repeated."""
        add, integers = self.add, self.integers
        if shape is not None and own is not None:
            pairs = list(zip((1,) * (len(shape) - len(own)) + own, shape, strict=True))
            if all(isinstance(size, int) or (size and size == full) for size, full in pairs):
                if axes := [at for at, (size, full) in enumerate(pairs) if size == 1 != full]:
                    gradient = add("ReduceSum", gradient, integers(*axes))
                extra = range(len(shape) - len(own))
                return add("Squeeze", gradient, integers(*extra)) if extra else gradient
        # Only the run shows which sizes are 1.
        ranks = (self.shape(self.shape(value)) for value in (gradient, x))
        ones = add("Expand", integers(1), add("Sub", *ranks))
        single = add("Equal", self.sizes(ones, self.shape(x)), integers(1))
        found = self.reshape(add("NonZero", single), -1)
        return self.reshape(
            add("ReduceSum", gradient, found, noop_with_empty_axes=1), self.shape(x)
        )
