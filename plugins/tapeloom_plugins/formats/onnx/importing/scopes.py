"""Giving the values of branches and loop bodies names that differ from all the others.

ONNX lets two branches use one name for different weights, but a model has one set of names.
"""

from collections.abc import Iterator, Mapping

import onnx

from tapeloom.extend import Names
from tapeloom_plugins.formats.onnx.protos import bodies_in, names_defined, names_in, rename_own


def scopes(graph: onnx.GraphProto) -> list[tuple[onnx.GraphProto, dict[str, str]]]:
    """Return the graph and those inside it, each with the new names of the values that it sees."""
    names = Names(names_in(graph))
    seen: set[str] = set()

    def walk(
        each: onnx.GraphProto, outer: Mapping[str, str]
    ) -> Iterator[tuple[onnx.GraphProto, dict[str, str]]]:
        own = names_defined(each)
        renamed = {**outer, **{name: names.fresh(name) for name in own if name in seen}}
        seen.update(own)
        yield each, renamed
        for body in (body for node in each.node for body in bodies_in(node)):
            yield from walk(body, renamed)

    return list(walk(graph, {}))


def make_names_distinct(graph: onnx.GraphProto) -> None:
    """Give each value its name from `scopes`."""
    for each, renamed in scopes(graph):
        if renamed:
            rename_own(each, renamed)
