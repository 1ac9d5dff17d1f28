"""Walking and editing ONNX's own graphs, which hold further graphs in branches and loops."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto


def bodies_in(node: NodeProto) -> list[GraphProto]:
    """Return a node's branches, or its loop body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs_in(owner: GraphProto | FunctionProto) -> Iterator[Any]:
    """Yield a graph or a function, and then its branches and loop bodies at any depth."""
    yield owner
    for node in owner.node:
        for body in bodies_in(node):
            yield from graphs_in(body)


def names_defined(graph: GraphProto) -> list[str]:
    """Return the names of a graph's own values, in order."""
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output if name]
    return list(dict.fromkeys(names))


def names_in(graph: GraphProto) -> set[str]:
    """Return the name of every value, at any depth."""
    return {name for each in graphs_in(graph) for name in names_defined(each)}


def names_read(node: NodeProto) -> set[str]:
    """Return the names that a node reads, in its branches or its body too."""
    inner = [each for body in bodies_in(node) for each in graphs_in(body)]
    found = {name for each in inner for part in each.node for name in part.input}
    return found.union(node.input, (value.name for each in inner for value in each.output))


def stored_in(graph: GraphProto) -> dict[str, TensorProto | AttributeProto]:
    """Return a graph's initializers, and the tensors and floats of its Constant nodes, by name."""
    stored: dict[str, TensorProto | AttributeProto] = {t.name: t for t in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            for name, attribute in zip(node.output, node.attribute, strict=False):
                if attribute.name in ("value", "value_float", "value_floats"):
                    stored[name] = attribute.t if attribute.name == "value" else attribute
    return stored


def rename_own(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give values other names wherever this graph, but not one inside it, has them."""
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for field in (field for node in graph.node for field in (node.input, node.output)):
        field[:] = [names.get(name, name) for name in field]


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give values other names, at any depth."""
    for each in graphs_in(graph):
        rename_own(each, names)


def replace(field: Any, items: Sequence[object]) -> None:
    """Give a repeated field new contents, which may include its present ones."""
    count = len(field)
    field.extend(items)
    del field[:count]


def prune(graph: GraphProto) -> set[str]:
    """Drop the nodes and initializers that no output needs. Return the names that are read."""
    read, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if not read.isdisjoint(node.output):
            read.update(filter(None, node.input), *map(prune, bodies_in(node)))
            kept.append(node)
    replace(graph.node, kept[::-1])
    unread = {tensor.name for tensor in graph.initializer} - read
    for field in (graph.initializer, graph.input):
        for at in reversed(range(len(field))):
            if field[at].name in unread:
                del field[at]
    return read


def add_note(proto: ModelProto, key: str, note: object) -> None:
    """Put plain data in a file's metadata."""
    proto.metadata_props.add(key=key, value=json.dumps(note, separators=(",", ":")))


def read_note(proto: ModelProto, key: str, kind: type) -> Any:
    """Return a list or a dict from the metadata, which is empty if it is missing or damaged."""
    for entry in (entry for entry in proto.metadata_props if entry.key == key):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(note := json.loads(entry.value), kind):
                return note
    return kind()
