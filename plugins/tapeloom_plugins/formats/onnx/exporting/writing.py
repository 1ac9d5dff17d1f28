"""What an exporter is handed, and how the exporter for a layer or activation is found."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import attrs
import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import Names, registry, sizes
from tapeloom_plugins.formats.onnx.exporting.free_axes import Source
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.per_class import find_for_class

OPSET = 19
END = int(np.iinfo(np.int64).max)
"""The bound of a Slice that runs to the end."""
Exporter: TypeAlias = Callable[["Export"], str | Sequence[str]]


def exporters(by_name: dict[str, Exporter]) -> SimpleNamespace:
    """Return exporters as attributes, where a `tl.Lazy` reference can reach each of them."""
    return SimpleNamespace(**by_name)


@attrs.define
class Draft:
    """An ONNX graph that is being written. A loop's body shares the names of the graph outside.

    Only a graph for `training` may draw noise. `sources` says where each free size is,
    and `parts` names the results of each expression that has several.
    """

    names: Names
    trace_activation: Callable[["Export", type[tl.Activation] | None], str]
    training: bool = attrs.field(default=False, kw_only=True)
    sources: dict[sizes.Size, Source] = attrs.field(factory=dict, kw_only=True)
    parts: dict[str, Callable[[Expression], str]] = attrs.field(factory=dict, kw_only=True)
    nodes: list[NodeProto] = attrs.Factory(list)
    initializers: list[TensorProto] = attrs.Factory(list)
    _found: dict[type, Exporter | None] = attrs.field(factory=dict, init=False)

    @property
    def taken(self) -> set[str]:
        """Every name that is in use or reserved."""
        return self.names.taken

    def fresh(self, stem: str) -> str:
        """Reserve and return an unused name that starts with `stem`."""
        return self.names.fresh(stem)

    def exporter(self, kind: str, component: object) -> Exporter | None:
        """Return a layer's or activation's own exporter. A subclass never gets its parent's."""
        cls = type(component)
        if cls not in self._found:
            try:
                entry = registry.identify(kind, cls)
            except tl.PluginError:  # Only a registered class can have an exporter.
                return None
            self._found[cls] = find_for_class("onnx_exporters", entry.provider, entry.name)
        return self._found[cls]


@attrs.frozen
class Export:
    """One node of a model, as its exporter sees it.

    The exporter adds ONNX operators at opset 19, and returns the names of the node's outputs.

    Attributes:
        name: The node's name.
        layer: The layer or activation.
        inputs: ONNX names. An omitted input is `""`.
        parameters: ONNX names by role, already transposed if the node uses them so.
        specs: The inputs' specs, in which a size that follows a free axis is a `Size`.
        shapes: The inputs' shapes, with a name or None for each size that can vary.
        outputs: The outputs' specs, likewise.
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

    @property
    def written(self) -> Sequence[NodeProto]:
        """The graph's operators so far."""
        return self._draft.nodes

    @property
    def draft(self) -> Draft:
        """The graph that it is written to."""
        return self._draft

    @property
    def sources(self) -> Mapping[sizes.Size, Source]:
        """Where the graph so far has each size that follows a free axis."""
        return self._draft.sources

    def with_dtype(self, dtype: Any) -> "Export":
        """Return an export to the same graph, whose numbers become constants of `dtype`."""
        return attrs.evolve(self, outputs=(tl.Spec((), dtype),))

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

    def activate(
        self,
        activation: tl.Activation | str | None,
        value: str,
        owner: type[tl.Activation] | None = None,
    ) -> str:
        """Apply an activation, if there is one, to a value: by default, its own class's code."""
        if activation is None:
            return value
        function = tl.Activation.resolve(activation)
        node = attrs.evolve(self, layer=function, inputs=(value,), parameters={}, specs=())
        exporter = self._draft.exporter("activations", function)
        is_own = exporter and owner in (None, type(function))
        result = (
            exporter(node) if exporter and is_own else self._draft.trace_activation(node, owner)
        )
        return str(result)

    def inside(self) -> tuple["Export", Draft]:
        """Return an export that adds to the body of a loop, and that body."""
        body = Draft(
            self._draft.names,
            self._draft.trace_activation,
            training=self._draft.training,
            sources=dict(self.sources),
        )
        return attrs.evolve(self, draft=body), body


def tensor_type(dtype: Any) -> int:
    """Return ONNX's number for a dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(name: str, dtype: Any, shape: Sequence[int | str | None] | None) -> ValueInfoProto:
    """Return a value's declaration. A shape of None leaves even the rank open."""
    return helper.make_tensor_value_info(name, tensor_type(dtype), shape)
