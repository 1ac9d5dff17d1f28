"""What an exporter is handed, and how the exporter for a layer or activation is found."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import Names, registry, sizes
from tapeloom_plugins.formulas.expressions import Expression, held_as
from tapeloom_plugins.per_class import find_for_class

OPSET = 19
END = int(np.iinfo(np.int64).max)
"""The bound of a Slice that runs to the end."""
Exporter: TypeAlias = Callable[["Export"], str | Sequence[str]]
Like: TypeAlias = tl.Spec | Expression
"""What has the dtype and the number of axes of a value."""


class Source(NamedTuple):
    """An ONNX value that has a size: as one of its axes, or else as one of its elements."""

    name: str
    position: int
    is_axis: bool = True


def sources_in(specs: Mapping[str, tl.Spec]) -> dict[sizes.Size, Source]:
    """Return the free sizes that some ONNX values have, each from the first that has it."""
    found: dict[sizes.Size, Source] = {}
    for name, spec in specs.items():
        elements = spec.sizes[spec.ndim :]
        for is_axis, own in ((True, spec.shape), (False, elements * (len(elements) == spec.size))):
            for position, size in enumerate(own):
                if isinstance(size, sizes.Size):
                    found.setdefault(size, Source(name, position, is_axis))
    return found


@attrs.define
class Draft:
    """An ONNX graph that is being written. A body shares the names of the graph outside.

    Only a graph for `training` may draw noise. `sources` says where each free size is,
    and `parts` names the results of each expression that has several.
    """

    names: Names
    trace_activation: Callable[["Export", type[tl.Activation] | None], str]
    training: bool = False
    sources: dict[sizes.Size, Source] = attrs.Factory(dict)
    parts: dict[str, Callable[[Expression], str]] = attrs.Factory(dict)
    nodes: list[NodeProto] = attrs.Factory(list)
    initializers: list[TensorProto] = attrs.Factory(list)
    outputs: list[ValueInfoProto] = attrs.Factory(list)
    _found: dict[type, Exporter | None] = attrs.Factory(dict)

    def fresh(self, stem: str) -> str:
        """Reserve and return an unused name that starts with `stem`."""
        return self.names.fresh(stem)

    def give(self, declared: ValueInfoProto, value: str) -> None:
        """Make a value the next output."""
        self.outputs.append(declared)
        if value != declared.name:
            self.nodes.append(helper.make_node("Identity", [value], [declared.name]))

    def graph(self, inputs: Sequence[ValueInfoProto], name: str = "tapeloom") -> GraphProto:
        """Return what has been written."""
        return helper.make_graph(self.nodes, name, inputs, self.outputs, self.initializers)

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
    """One node of a model, as its exporter sees it, or just a place to write.

    The exporter adds ONNX operators at opset 19, and returns the names of the node's outputs.

    Attributes:
        draft: The graph that it is written to.
        name: The node's name.
        dtype: That of the first output, and of the constants that numbers become.
        layer: The layer or activation.
        inputs: ONNX names. An omitted input is `""`.
        parameters: ONNX names by role, already transposed if the node uses them so.
        specs: The inputs' specs, in which a size that follows a free axis is a `Size`.
        outputs: The outputs' specs, likewise.
        site: What tracing needs of the node.
        state: With `state=True`, the ONNX names of the layer's carried state, by role.
        next_state: For the exporter to fill, with the same keys.
    """

    draft: Draft
    name: str
    dtype: np.dtype[Any]
    layer: Any = None
    inputs: tuple[str, ...] = ()
    parameters: dict[str, str] = attrs.Factory(dict)
    specs: tuple[Any, ...] = ()
    outputs: tuple[tl.Spec, ...] = ()
    site: tl.Site | None = None
    state: dict[str, str] = attrs.Factory(dict)
    next_state: dict[str, str] = attrs.Factory(dict)

    @property
    def input(self) -> str:
        """The first input."""
        return self.inputs[0]

    @property
    def shapes(self) -> tuple[Any, ...]:
        """The inputs' shapes, with a name or None for each size that can vary."""
        return tuple(spec and spec.axes for spec in self.specs)

    def with_dtype(self, dtype: DTypeLike) -> "Export":
        """Return an export to the same graph, whose numbers become constants of `dtype`."""
        return attrs.evolve(self, dtype=np.dtype(dtype))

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
        outputs = [self.draft.fresh(f"{self.name}/{operator}") for _ in range(count)]
        self.draft.nodes.append(
            helper.make_node(operator, names, outputs, outputs[0], **attributes)
        )
        return outputs

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        """Add a constant, by default of the node's dtype."""
        array = np.asarray(value, self.dtype if dtype is None else dtype)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def integers(self, *values: int) -> str:
        """Add a constant vector of int64, such as axes or a shape."""
        return self.constant(values, "int64")

    def cast(self, position: int, dtype: DTypeLike) -> str:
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
        node = Export(self.draft, self.name, self.dtype, function, (value,))
        exporter = self.draft.exporter("activations", function)
        if exporter and owner in (None, type(function)):
            return str(exporter(node))
        return self.draft.trace_activation(node, owner)

    def inside(self) -> "Export":
        """Return an export that adds to a new body."""
        sources = dict(self.draft.sources)
        body = attrs.evolve(self.draft, sources=sources, nodes=[], initializers=[], outputs=[])
        return attrs.evolve(self, draft=body)

    def declared(self, name: str, like: Like) -> ValueInfoProto:
        """Declare a body's input or output. ONNX Runtime's Scan may not infer its rank."""
        return declare(name, held_as(like.dtype, self.dtype), [None] * like.ndim)

    def body(
        self, write: Callable[..., Sequence[str]], inputs: Sequence[Like], outputs: Sequence[Like]
    ) -> GraphProto:
        """Return the graph that `write(inside, *input_names)` adds. It can read outer values."""
        inside, names = self.inside(), [self.draft.fresh(f"{self.name}/given") for _ in inputs]
        for value, like in zip(write(inside, *names), outputs, strict=True):
            inside.draft.give(self.declared(self.draft.fresh(f"{self.name}/result"), like), value)
        return inside.draft.graph(list(map(self.declared, names, inputs)), f"{self.name}/body")

    def branch(
        self,
        condition: str,
        write: Callable[["Export", int], Sequence[str]],
        outputs: Sequence[Like],
    ) -> list[str]:
        """Add an If. `write(inside, side)` adds side 0, for a true condition, and then side 1."""
        then = self.body(lambda inside: write(inside, 0), (), outputs)
        other = self.body(lambda inside: write(inside, 1), (), outputs)
        return self.add_many("If", len(outputs), condition, then_branch=then, else_branch=other)


def tensor_type(dtype: DTypeLike) -> int:
    """Return ONNX's number for a dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(
    name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None
) -> ValueInfoProto:
    """Return a value's declaration. A shape of None leaves even the rank open."""
    return helper.make_tensor_value_info(name, tensor_type(dtype), shape)
