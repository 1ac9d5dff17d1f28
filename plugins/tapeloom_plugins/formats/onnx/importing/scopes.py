"""Giving the values of branches and loop bodies names that differ from all the others.

ONNX lets two branches use one name for different weights, but a model has one set of names.
"""

from collections.abc import Iterator, Mapping

import onnx

from tapeloom.extend import Names
from tapeloom_plugins.formats.onnx.importing.reading import graphs_in


def scopes(graph: onnx.GraphProto) -> list[tuple[onnx.GraphProto, dict[str, str]]]:
    """Return the graph and those inside it, each with the new names of the values that it sees."""
    names = Names(name for each in graphs_in(graph) for name in _defined(each))
    seen: set[str] = set()

    def walk(
        each: onnx.GraphProto, outer: Mapping[str, str]
    ) -> Iterator[tuple[onnx.GraphProto, dict[str, str]]]:
        own = _defined(each)
        renamed = {**outer, **{name: names.fresh(name) for name in own if name in seen}}
        seen.update(own)
        yield each, renamed
        for node in each.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g, renamed)

    return list(walk(graph, {}))


def make_names_distinct(graph: onnx.GraphProto) -> None:
    """Give each value its name from `scopes`."""
    for each, renamed in scopes(graph):
        if renamed:
            for value in (*each.input, *each.output, *each.value_info, *each.initializer):
                value.name = renamed.get(value.name, value.name)
            for listed in (names for node in each.node for names in (node.input, node.output)):
                listed[:] = [renamed.get(name, name) for name in listed]


def names_read(node: onnx.NodeProto) -> set[str]:
    """Return the names that a node reads, in its branches or its body too."""
    inner = [each for a in node.attribute if a.HasField("g") for each in graphs_in(a.g)]
    found = {name for each in inner for part in each.node for name in part.input}
    return found.union(node.input, (value.name for each in inner for value in each.output))


def _defined(graph: onnx.GraphProto) -> list[str]:
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output if name]
    return list(dict.fromkeys(names))
