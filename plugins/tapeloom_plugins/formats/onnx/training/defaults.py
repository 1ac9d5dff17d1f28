"""Inputs that have defaults, in a form that JavaScript can feed.

ONNX's own form is an initializer with the input's name. onnxruntime-node drops what is fed to such
an input, and onnxruntime-web rejects it. An input of the optional type is listed by both, but they
demand every listed input, so an empty tensor asks for the default too.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.writing import Export, declare, tensor_type
from tapeloom_plugins.formats.onnx.protos import rename, replace


def add_optional_inputs(
    graph: onnx.GraphProto,
    node: Export,
    defaults: Mapping[str, tl.Array],
    groups: Iterable[Sequence[str]],
    by_row: Collection[str],
) -> None:
    """Add an input for each of `defaults`, which the graph's nodes already read by name.

    Args:
        graph: It gains the inputs, and the operators that choose their values.
        node: An empty place to write those.
        defaults: Arrays by name.
        groups: The names, in lists that are usually fed as a whole. One test serves each list.
        by_row: Those that take any size on their first axis.
    """
    stored = {name: node.draft.fresh(f"{name}/default") for name in defaults}

    def shape(name: str) -> tl.Shape:
        return (-1, *defaults[name].shape[1:]) if name in by_row else defaults[name].shape

    def chosen(outside: Export, names: Sequence[str]) -> list[str]:
        def write(inside: Export, side: int) -> list[str]:
            if side and len(names) > 1:
                return [value for name in names for value in chosen(inside, [name])]
            given = [stored[k] if side else inside.add("OptionalGetElement", k) for k in names]
            shapes = (inside.integers(*shape(name)) for name in names)
            return list(map(functools.partial(inside.add, "Reshape"), given, shapes))

        specs = [tl.Spec(defaults[name].shape, defaults[name].dtype) for name in names]
        return outside.branch(_are_fed(outside, names), write, specs)

    values = {
        k: v for names in groups if names for k, v in zip(names, chosen(node, names), strict=True)
    }
    rename(graph, values)
    replace(graph.node, [*node.draft.nodes, *graph.node])
    graph.initializer.extend(map(numpy_helper.from_array, defaults.values(), stored.values()))
    for name, array in defaults.items():
        optional = helper.make_optional_type_proto(declare(name, array.dtype, None).type)
        graph.input.append(helper.make_value_info(name, optional))


def _are_fed(node: Export, names: Sequence[str]) -> str:
    """Write whether all these optional inputs are given, and none is empty."""

    def write(inside: Export, side: int) -> list[str]:
        if side:
            return [inside.constant(False, bool)]
        counts = (inside.add("Size", inside.add("OptionalGetElement", name)) for name in names)
        return [inside.add("Cast", inside.add("Min", *counts), to=tensor_type(bool))]

    given = (node.add("OptionalHasElement", name) for name in names)
    all_given = functools.reduce(functools.partial(node.add, "And"), given)
    return node.branch(all_given, write, [tl.Spec((), bool)])[0]
