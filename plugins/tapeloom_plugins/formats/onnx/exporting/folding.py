"""Doing at export the rearranging and copying that a graph would otherwise do when it runs."""

import collections
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import Names
from tapeloom_plugins.formats.onnx import layouts
from tapeloom_plugins.formats.onnx.importing.reading import graphs_in
from tapeloom_plugins.formats.onnx.layouts import REARRANGING, Layout, Rearrangement


def fold_layouts(proto: onnx.ModelProto) -> None:
    """Store each weight of an export as the operator that reads it takes it.

    Nothing is stored twice, so a weight that is used in two layouts stays as it is.
    """
    graph = proto.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    steps, places, sources = _follow(graph)
    uses = _uses(graph, steps)
    names, renamed = Names(layouts.names_in(graph)), dict[str, str]()
    folded, dropped = list[Layout](), set[str]()
    for group in _groups(sources):
        parameters = [name for name in group if name in tensors]
        stored = _distinct({name: places[name] for name in group if name in uses})
        if not _hold_once(
            [places[k] for k in set(stored.values())], [places[k] for k in parameters]
        ):
            continue
        if any(output.name in group for output in graph.output):
            continue
        dropped.update(name for name in group if name in steps)
        if len(parameters) == 1 and all(
            np.array_equal(places[name], places[parameters[0]]) for name in stored
        ):
            renamed |= dict.fromkeys(stored, parameters[0])
            continue
        own = {
            name: names.fresh(f"{sources[name][0]}.arranged")
            for name in dict.fromkeys(stored.values())
        }
        renamed |= {name: own[first] for name, first in stored.items()}
        shapes = {name: list(places[name].shape) for name in parameters}
        folded.append(Layout(shapes, _leading_to(own, steps, group), list(own.values())))

    first = {next(iter(layout.shapes)): layout for layout in folded}
    gone, kept = {name for layout in folded for name in layout.shapes}, []
    for name, tensor in tensors.items():
        if layout := first.get(name):
            arrays = layout.arrange({k: numpy_helper.to_array(tensors[k]) for k in layout.shapes})
            kept += [numpy_helper.from_array(array, key) for key, array in arrays.items()]
        elif name not in gone:
            kept.append(tensor)
    layouts.replace(graph.initializer, kept)
    layouts.replace(graph.node, [node for node in graph.node if dropped.isdisjoint(node.output)])
    rename(graph, renamed)
    read = _uses(graph, {})
    layouts.replace(graph.node, [n for n in graph.node if n.input or read.intersection(n.output)])
    if folded:
        layouts.record(proto, folded)


def fold_output_copies(graph: onnx.GraphProto) -> None:
    """Let the node that computes an output give it with no Identity, in branches and loops too.

    ONNX Runtime removes such a copy itself, but loses the value if it has just fused a Gemm that
    also reads it. The copy of an input, a constant or another output must stay.
    """
    for each in reversed(list(graphs_in(graph))):  # Replacing nodes copies their own bodies.
        computed = {name for node in each.node if node.input for name in node.output}
        outputs, kept = {output.name: output.name for output in each.output}, []
        for node in reversed(each.node):
            is_copy = node.op_type == "Identity" and node.output[0] in outputs
            if is_copy and node.input[0] in computed and node.input[0] not in outputs:
                outputs[node.input[0]] = outputs[node.output[0]]
            else:
                kept.append(node)
        layouts.replace(each.node, kept[::-1])
        rename(each, outputs)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Give values other names, wherever they are declared or read."""
    for each in graphs_in(graph):
        for value in (*each.input, *each.output, *each.initializer):
            value.name = names.get(value.name, value.name)
        for node in each.node:
            for field in (node.input, node.output):
                field[:] = [names.get(name, name) for name in field]


def _follow(
    graph: onnx.GraphProto,
) -> tuple[dict[str, Rearrangement], dict[str, tl.Array], dict[str, list[str]]]:
    """Find the values that are parameters, or that only rearrange some.

    Returns:
        For each such value: the step that makes it, the number of each of its elements among all
        the parameters', and the parameters that it comes from.
    """
    steps: dict[str, Rearrangement] = {}
    places, sources, integers, start = {}, {}, {}, 0
    for tensor in graph.initializer:
        stop = start + int(np.prod(tensor.dims))
        places[tensor.name] = np.arange(start, stop, dtype="int32").reshape(tuple(tensor.dims))
        sources[tensor.name], start = [tensor.name], stop
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].t.data_type == onnx.TensorProto.INT64:
            integers[node.output[0]] = node.attribute[0].t
        if node.domain or node.op_type not in REARRANGING:
            continue
        count = len(node.input) if node.op_type == "Concat" else 1
        moved, settings = node.input[:count], node.input[count:]
        if all(name in places for name in moved) and all(name in integers for name in settings):
            step = Rearrangement(
                node.op_type,
                [*moved, *(numpy_helper.to_array(integers[name]).tolist() for name in settings)],
                list(node.output),
                {each.name: helper.get_attribute_value(each) for each in node.attribute},
            )
            places |= step.run(places)
            origins = list(dict.fromkeys(origin for name in moved for origin in sources[name]))
            steps |= dict.fromkeys(step.outputs, step)
            sources |= dict.fromkeys(step.outputs, origins)
    return steps, places, sources


def _uses(graph: onnx.GraphProto, steps: Mapping[str, Rearrangement]) -> set[str]:
    """Return the values that are read by anything but `steps`."""
    uses: set[str] = set()
    for each in graphs_in(graph):
        uses.update(output.name for output in each.output)
        uses.update(
            name for node in each.node if node.output[0] not in steps for name in node.input
        )
    return uses


def _groups(sources: Mapping[str, list[str]]) -> Iterator[list[str]]:
    """Yield the values, in order, in groups that have no parameter in common."""
    leaders = {name: name for name in sources}

    def leader(name: str) -> str:
        while leaders[name] != name:
            name = leaders[name]
        return name

    for first, *others in sources.values():
        for other in others:
            leaders[leader(other)] = leader(first)
    groups = collections.defaultdict(list)
    for name, origins in sources.items():
        groups[leader(origins[0])].append(name)
    return iter(groups.values())


def _distinct(places: Mapping[str, tl.Array]) -> dict[str, str]:
    """Return, for each value, the first that equals it. A layer may be used several times."""
    firsts: dict[object, str] = {}
    return {
        name: firsts.setdefault((each.shape, each.tobytes()), name) for name, each in places.items()
    }


def _hold_once(stored: list[tl.Array], parameters: list[tl.Array]) -> bool:
    wanted = np.concatenate(parameters, None)
    return bool(stored) and np.array_equal(np.sort(np.concatenate(stored, None)), wanted)


def _leading_to(
    stored: Mapping[str, str], steps: Mapping[str, Rearrangement], group: list[str]
) -> list[Rearrangement]:
    """Return the steps that make the `stored` values, which get their new names."""
    needed, found = set(stored), list[Rearrangement]()
    for name in reversed(group):
        if name in needed and name in steps:
            step = steps[name]
            needed.difference_update(step.outputs)
            needed.update(each for each in step.inputs if isinstance(each, str))
            found.append(step._replace(outputs=[stored.get(each, each) for each in step.outputs]))
    return found[::-1]
