"""Doing at export the rearranging and copying that a graph would otherwise do when it runs."""

import collections
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import Names
from tapeloom_plugins.formats.onnx.layouts import KEY, REARRANGING, Layout, Rearrangement
from tapeloom_plugins.formats.onnx.protos import (
    add_note,
    graphs_in,
    names_in,
    prune,
    rename,
    replace,
)


def fold_layouts(proto: onnx.ModelProto) -> None:
    """Store each weight of an export as the operator that reads it takes it.

    Nothing is stored twice, so a weight that is used in two layouts stays as it is.
    """
    graph = proto.graph
    tensors = {tensor.name: [tensor] for tensor in graph.initializer}
    steps, places, groups = _follow(graph)
    others = [n for each in graphs_in(graph) for n in each.node if n.output[0] not in steps]
    uses, outputs = {name for n in others for name in n.input}, {out.name for out in graph.output}
    names, renamed, folded = Names(names_in(graph)), dict[str, str](), list[Layout]()
    for group in filter(outputs.isdisjoint, groups):
        parameters = [name for name in group if name in tensors]
        stored = _distinct({name: places[name] for name in group if name in uses})
        held, wanted = (
            np.sort(np.concatenate([np.arange(0), *(places[name] for name in each)], None))
            for each in (set(stored.values()), parameters)
        )
        if not np.array_equal(held, wanted):
            continue
        if all(np.array_equal(places[name], places[parameters[0]]) for name in stored):
            renamed |= {name: parameters[0] for name in stored if name in steps}
            continue
        own = {k: names.fresh(f"{_origin(k, steps)}.arranged") for k in stored if stored[k] == k}
        renamed |= {name: own[first] for name, first in stored.items()}
        shapes = {name: list(places[name].shape) for name in parameters}
        folded.append(Layout(shapes, _leading_to(own, steps, group), list(own.values())))
        arrays = folded[-1].arrange({k: numpy_helper.to_array(tensors[k][0]) for k in parameters})
        tensors[parameters[0]] += map(numpy_helper.from_array, arrays.values(), arrays)
    # The steps and the parameters are then left without readers.
    replace(graph.initializer, [tensor for each in tensors.values() for tensor in each])
    replace(graph.node, [node for node in graph.node if renamed.keys().isdisjoint(node.output)])
    rename(graph, renamed)
    prune(graph)
    if folded:
        add_note(proto, KEY, [layout._asdict() for layout in folded])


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
        replace(each.node, kept[::-1])
        rename(each, outputs)


def _follow(
    graph: onnx.GraphProto,
) -> tuple[dict[str, Rearrangement], dict[str, tl.Array], list[list[str]]]:
    """Find the values that are parameters, or that only rearrange some.

    Returns:
        The step that makes each such value; the number of each of its elements among all the
        parameters'; and the values, in order, in groups that have no parameter in common.
    """
    steps: dict[str, Rearrangement] = {}
    places, groups, integers, start = {}, {}, {}, 0
    for tensor in graph.initializer:
        stop = start + int(np.prod(tensor.dims))
        places[tensor.name] = np.arange(start, stop, dtype="int32").reshape(tuple(tensor.dims))
        groups[tensor.name], start = {tensor.name}, stop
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
            steps |= dict.fromkeys(step.outputs, step)
            joined = set(step.outputs).union(*(groups[name] for name in moved))
            groups |= dict.fromkeys(joined, joined)
    ordered = collections.defaultdict(list)
    for name in places:
        ordered[id(groups[name])].append(name)
    return steps, places, list(ordered.values())


def _origin(name: str, steps: Mapping[str, Rearrangement]) -> str:
    """Return the first parameter that a value comes from."""
    return _origin(steps[name].inputs[0], steps) if name in steps else name


def _distinct(places: Mapping[str, tl.Array]) -> dict[str, str]:
    """Return, for each value, the first that equals it. A layer may be used several times."""
    firsts: dict[object, str] = {}
    return {
        name: firsts.setdefault((each.shape, each.tobytes()), name) for name, each in places.items()
    }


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
