"""Inputs that have defaults, in a form that JavaScript can feed.

ONNX's own form is an initializer with the input's name. onnxruntime-node drops what is fed to such
an input, and onnxruntime-web rejects it. An input of the optional type is listed by both, but they
demand every listed input, so an empty tensor asks for the default too.
"""

import copy
from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.folding import rename
from tapeloom_plugins.formats.onnx.exporting.writing import declare
from tapeloom_plugins.formats.onnx.layouts import names_in, replace

_CHOICE = """choice () => () {
    is_given = OptionalHasElement(input)
    given = If(is_given) <
        then_branch = fed () => (element) { element = OptionalGetElement(input) },
        else_branch = omitted () => (if_omitted) { if_omitted = Identity(default) }>
    size = Size(given)
    is_filled = Cast <to = 9> (size)
    chosen = If(is_filled) <
        then_branch = filled () => (if_filled) { if_filled = Identity(given) },
        else_branch = empty () => (if_empty) { if_empty = Identity(default) }>
    value = Reshape(chosen, shape)
}"""


def add_optional_inputs(
    graph: onnx.GraphProto,
    defaults: Mapping[str, tl.Array],
    fresh: Callable[[str], str],
    by_row: Collection[str] = (),
) -> None:
    """Add an input for each of `defaults`, which the graph's nodes already read by name.

    Those that are `by_row` take any size on their first axis.
    """
    template, nodes, values = onnx.parser.parse_graph(_CHOICE), list[onnx.NodeProto](), {}
    parts = sorted({"default", "shape", *names_in(template)})
    for name, array in defaults.items():
        names = {part: fresh(f"{name}/{part}") for part in parts}
        rename(choice := copy.deepcopy(template), names | {"input": name})
        nodes += choice.node
        values[name] = names["value"]
        graph.initializer.append(numpy_helper.from_array(array, names["default"]))
        shape = (-1, *array.shape[1:]) if name in by_row else array.shape
        graph.initializer.append(numpy_helper.from_array(np.array(shape, "int64"), names["shape"]))
    rename(graph, values)
    replace(graph.node, [*nodes, *graph.node])
    for name, array in defaults.items():
        optional = helper.make_optional_type_proto(declare(name, array.dtype, None).type)
        graph.input.append(helper.make_value_info(name, optional))
