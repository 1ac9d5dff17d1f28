"""What an exporter is handed, and how the exporter for a layer or activation is found."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import registry

OPSET = 19
Exporter: TypeAlias = Callable[["Export"], str | Sequence[str]]


@attrs.define
class Draft:
    """A graph in the making. `taken` holds every name that is in use or reserved."""

    built_in: dict[str, Exporter]
    taken: set[str]
    nodes: list[NodeProto] = attrs.Factory(list)
    initializers: list[TensorProto] = attrs.Factory(list)

    def fresh(self, stem: str) -> str:
        """Reserve and return a name like `stem`."""
        names = (f"{stem}_{number}" if number else stem for number in itertools.count())
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name

    def exporter(self, kind: str, component: object) -> Exporter:
        """Return the exporter of a layer or activation. A subclass never gets its parent's."""
        cls = type(component)
        if cls.__module__.startswith("tapeloom_plugins.") and cls.__name__ in self.built_in:
            return self.built_in[cls.__name__]
        name = registry.identify(kind, cls).name
        if not any(entry.name == name for entry in registry.entries("onnx_exporters")):
            raise tl.UsageError(
                f"has no ONNX form for {name}. A plugin can give one through the hook "
                "tapeloom_onnx_exporters."
            )
        return registry.find("onnx_exporters", name)  # type: ignore[no-any-return]


@attrs.frozen
class Export:
    """One node to write at opset 19. An exporter adds operators, and returns its outputs' names.

    Attributes:
        name: The node's name.
        layer: The layer or activation.
        inputs: ONNX names. An omitted input is `""`.
        parameters: ONNX names by role, already transposed where the use is.
        specs: The inputs' specs at some size of the free axes.
        shapes: The inputs' shapes, with a name or None for each size that can vary.
        outputs: The outputs' specs, likewise at some size.
        state: With `state=True`, the ONNX names of the layer's carried state, by role.
        next_state: For the exporter to fill, with the same keys.
    """

    _draft: Draft
    name: str
    layer: Any
    inputs: tuple[str, ...]
    parameters: dict[str, str]
    specs: tuple[Any, ...]
    shapes: tuple[Any, ...]
    outputs: tuple[tl.Spec, ...]
    state: dict[str, str] = attrs.Factory(dict)
    next_state: dict[str, str] = attrs.Factory(dict)

    @property
    def input(self) -> str:
        """The first input."""
        return self.inputs[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the first output."""
        return self.outputs[0].dtype

    def add(self, operator: str, *inputs: str | float, **attributes: Any) -> str:
        """Add an operator, and return its output. A number is a constant of the node's dtype."""
        return self.add_many(operator, 1, *inputs, **attributes)[0]

    def add_many(
        self, operator: str, count: int, *inputs: str | float, **attributes: Any
    ) -> list[str]:
        """Add an operator with `count` outputs. Attributes that are None are left out."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self._draft.fresh(f"{self.name}/{operator}") for _ in range(count)]
        self._draft.nodes.append(
            helper.make_node(operator, names, outputs, outputs[0], **attributes)
        )
        return outputs

    def constant(self, value: Any, dtype: Any = None) -> str:
        """Add a constant, by default of the node's dtype."""
        array = np.asarray(value, self.dtype if dtype is None else dtype)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def integers(self, *values: int) -> str:
        """Add a constant vector of int64, such as axes or a shape."""
        return self.constant(values, "int64")

    def cast(self, position: int, dtype: Any) -> str:
        """Return an input as `dtype`."""
        if self.specs[position].dtype == dtype:
            return self.inputs[position]
        return self.add("Cast", self.inputs[position], to=tensor_type(dtype))

    def activate(self, activation: tl.Activation | str | None, value: str) -> str:
        """Apply an activation, if there is one, to a value."""
        if activation is None:
            return value
        function = tl.Activation.resolve(activation)
        exporter = self._draft.exporter("activations", function)
        return str(exporter(attrs.evolve(self, layer=function, inputs=(value,), parameters={})))

    def inside(self) -> tuple["Export", Draft]:
        """Return an export that adds to the body of a loop, and that body."""
        body = Draft(self._draft.built_in, self._draft.taken)
        return attrs.evolve(self, draft=body), body


def tensor_type(dtype: Any) -> int:
    """Return ONNX's number for a dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
