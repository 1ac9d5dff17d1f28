"""What is known of a written graph before it runs: its operations, types and constants."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tapeloom_plugins.formats.onnx.exporting.writing import OPSET, Hints, declare
from tapeloom_plugins.formats.onnx.importing.reading import graphs_in

Axes: TypeAlias = tuple[int | str | None, ...]

# The operations that give floats, but whose derivative is zero wherever they have one.
_FLAT = frozenset(
    "stop floor_divide Sign Floor Ceil Round RandomUniformLike RandomNormalLike".split()  # noqa: SIM905
)


@attrs.frozen
class Operation:
    """An ONNX node, or several that are differentiated as one.

    Attributes:
        name: The operator, or the formula's name for the operation.
        inputs: With whatever its bodies read from outside, after its own.
        outputs: ONNX names.
        settings: The attributes. A formula's operation has just a `setting`.
        node: The node that gives the outputs.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: dict[str, Any]
    node: onnx.NodeProto


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the graphs inside a node."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def captured(body: onnx.GraphProto) -> list[str]:
    """Return the names that a body reads from the graphs around it."""
    own = {value.name for value in (*body.input, *body.initializer)}
    own |= {"", *(name for node in body.node for name in node.output)}
    return list(dict.fromkeys(n for node in body.node for n in reads(node) if n not in own))


def reads(node: onnx.NodeProto) -> list[str]:
    """Return a node's inputs, and then what its bodies capture."""
    inside = dict.fromkeys(name for body in bodies(node) for name in captured(body))
    return [*node.input, *inside]


def needed(nodes: Sequence[onnx.NodeProto], results: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `results` depend on."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(filter(None, reads(node)))
            kept.append(node)
    return kept[::-1]


class Values:
    """The values of a forward graph, with ONNX's own inference filling in between the hints."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], hints: Hints, precision: Any) -> None:
        self._wholes, self._precision = hints.wholes, np.dtype(precision)
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._shapes: dict[str, Axes] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        graph = helper.make_graph(nodes, "forward", [], [])
        computed = set()
        for each in graphs_in(graph):
            for node in each.node:
                computed.update(node.output)
                each.value_info.extend(
                    declare(name, *hints.types[name]) for name in node.output if name in hints.types
                )
                if node.op_type == "Constant":
                    self._constants[node.output[0]] = node.attribute[0].t
        graph.input.extend(declare(k, *v) for k, v in hints.types.items() if k not in computed)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        domains = {node.domain for each in graphs_in(graph) for node in each.node} - {""}
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
        for each in graphs_in(onnx.shape_inference.infer_shapes(model, data_prop=True).graph):
            for value in (*each.input, *each.value_info, *each.output):
                self._learn(value.name, value.type.tensor_type)

    def _learn(self, name: str, tensor: Any) -> None:
        if tensor.elem_type:
            self._dtypes[name] = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if tensor.HasField("shape"):
            self._shapes[name] = tuple(
                axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None
                for axis in tensor.shape.dim
            )

    def dtype(self, name: str) -> np.dtype[Any]:
        """Return a value's dtype."""
        return self._dtypes.get(name, self._precision)

    def shape(self, name: str) -> Axes | None:
        """Return a value's shape, if its rank is known. Sizes of the same name are equal."""
        return self._shapes.get(name)

    def constant(self, name: str) -> Any:
        """Return a constant's array, or None for any other value."""
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def operations(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[Operation]:
        """Yield each node's operation. No gradient reaches those that are inside a whole."""
        for node in nodes:
            outputs = tuple(node.output)
            if whole := self._wholes.get(outputs[0]):
                settings = {"setting": whole.setting}
                yield Operation(whole.operation, whole.operands, outputs, settings, node)
            else:
                settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
                name = f"{node.domain}.{node.op_type}".lstrip(".")
                yield Operation(name, tuple(reads(node)), outputs, settings, node)

    def varying(self, nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
        """Return the floats through which a gradient can pass back to one of `sources`."""
        found = {name for name in sources if self.dtype(name).kind == "f"}
        for operation in self.operations(nodes):
            if operation.name not in _FLAT and not found.isdisjoint(operation.inputs):
                found.update(n for n in operation.outputs if n and self.dtype(n).kind == "f")
        return found
