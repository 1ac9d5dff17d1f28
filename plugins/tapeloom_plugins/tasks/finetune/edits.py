"""Changes to a model's graph. Each returns a new model with a copy of the weights."""

from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np
import numpy.typing as npt

import tapeloom as tl
from tapeloom.extend import Graph, Names, Node, Use, checked, free_specs, suggest
from tapeloom_plugins.parts.copying import with_graph
from tapeloom_plugins.tasks.finetune.layers import RepeatRows
from tapeloom_plugins.tasks.shared.sizes import check_network_fits


def producers(graph: Graph) -> dict[str, Node]:
    """Return the node behind each node name, value name and output name."""
    by_value = {value: node for node in graph.nodes for value in node.outputs}
    by_output = {k: by_value[value] for k, value in graph.outputs.items() if value in by_value}
    return {node.name: node for node in graph.nodes} | by_value | by_output


def value_named(graph: Graph, name: str) -> str:
    """Return the value behind the name of an output, a value or a node."""
    if name not in (known := producers(graph)):
        raise tl.UsageError(f"There is no node or value {name!r}. {suggest(name, known)}")
    outputs = known[name].outputs
    return graph.outputs.get(name, name if name in outputs else outputs[0])


def unused_name(graph: Graph, stem: str) -> str:
    """Return `stem`, with a number added if the graph has that name or one like `stem.weight`."""
    names = [*producers(graph), *(source.name for source in graph.inputs)]
    names += [str(parameter.name) for parameter in graph.parameters]
    # A parameter such as `head.weight` takes the name `head` too.
    owners = [name[:end] for name in names for end, letter in enumerate(name) if letter == "."]
    return Names([*names, *owners]).fresh(stem)


def set_input_shapes(model: tl.Model, shapes: Mapping[str, Sequence[int | str | None]]) -> tl.Model:
    """Return the model with other shapes for some inputs: sizes, or names for free axes.

    The batch axis stays as it is, because the batches that you give decide its size.
    """
    graph = model.graph
    _check_inputs(graph, shapes)
    inputs = []
    for source, batch_axis in zip(graph.inputs, graph.batch_axes(), strict=True):
        shape = list(tl.Input(source.name, tuple(shapes.get(source.name, source.shape))).shape)
        if len(shape) != len(source.shape) or 0 in shape:
            raise tl.UsageError(
                f"Input {source.name!r} has shape {source.shape}, so it cannot take {tuple(shape)}."
                " Give a size above 0 for each of its axes."
            )
        if batch_axis is not None and (graph.one_at_a_time or "batch" in source.shape):
            shape[batch_axis] = source.shape[batch_axis]
        inputs.append(attrs.evolve(source, shape=tuple(shape)))
    graph = attrs.evolve(graph, inputs=tuple(inputs))
    try:
        free_specs(graph, model.dtype)
    except tl.UsageError as error:
        raise tl.UsageError(f"The model cannot take the shapes {dict(shapes)}: {error}") from None
    return with_graph(model, graph)


def inputs_to_parameters(
    model: tl.Model, inputs: Mapping[str, npt.ArrayLike | None] | Sequence[str]
) -> tl.Model:
    """Return the model with these inputs as trainable parameters of the same names.

    A dict gives their first values; otherwise they start at zero. A parameter has size 1 on the
    input's batch axis, and every row of a batch shares it.
    """
    listed = [inputs] if isinstance(inputs, str) else inputs
    values = dict(listed) if isinstance(listed, Mapping) else dict.fromkeys(listed)
    graph, weights = model.graph, dict(model.parameters.on_host())
    _check_inputs(graph, values)
    axes = dict(zip(graph.inputs, graph.batch_axes(), strict=True))
    kept = tuple(source for source in graph.inputs if source.name not in values)
    like = next(((s.name, axis) for s in kept if (axis := axes[s]) is not None), None)
    parameters, repeats, renamed = [], [], {}
    for source, axis in axes.items():
        if (name := source.name) not in values:
            continue
        if np.dtype(source.dtype or model.dtype).kind != "f" or name in graph.deciding_values():
            raise tl.UsageError(
                f"Input {name!r} holds integers or shapes, which cannot be trained."
            )
        weights[name] = _first_value(source, axis, values[name])
        parameters.append(tl.Parameter(weights[name].shape, name=name))
        if like and axis is not None and not isinstance(source.shape[axis], int):
            renamed[name] = rows = unused_name(graph, f"rows of {name}")
            repeats.append(Node(rows, RepeatRows(axis, like[1]), (name, like[0]), (rows,)))
    nodes = [
        attrs.evolve(
            node,
            inputs=tuple(name and renamed.get(name, name) for name in node.inputs),
            parameters={
                role: attrs.evolve(use, name=renamed.get(use.name, use.name))
                for role, use in node.parameters.items()
            },
        )
        for node in graph.nodes
    ]
    graph = attrs.evolve(
        graph, inputs=kept, parameters=(*graph.parameters, *parameters), nodes=(*repeats, *nodes)
    )
    return with_graph(model, graph, weights)


def _first_value(source: tl.Input, batch_axis: int | None, given: npt.ArrayLike | None) -> tl.Array:
    shape = list(source.shape)
    if batch_axis is not None and not isinstance(shape[batch_axis], int):
        shape[batch_axis] = 1
    if given is None:
        if len(sizes := [size for size in shape if isinstance(size, int)]) < len(shape):
            raise tl.UsageError(
                f"Input {source.name!r} has the free axes {source.shape}, but a parameter needs "
                "fixed ones. Give it a first value, or set its shape."
            )
        return np.zeros(sizes)
    value = np.asarray(given)
    if value.ndim != len(shape) or any(
        isinstance(size, int) and size != found
        for size, found in zip(shape, value.shape, strict=True)
    ):
        raise tl.UsageError(
            f"As a parameter, {source.name!r} needs a first value of shape {tuple(shape)}, "
            f"but got {value.shape}."
        )
    return value


def replace_head(
    model: tl.Model, units: int, *, output: str | None = None, features: str | None = None
) -> tl.Model:
    """Return the model with a fresh `Dense(units)`, named `head`, behind one output.

    The old head goes, with whatever followed it, such as a softmax: the output is now logits.

    Args:
        model: The model to start from.
        units: The size of the new output's last axis.
        output: Which output to replace. By default, the first.
        features: The node or value that the head reads. By default, what the old head read.
    """
    graph, layer = model.graph, tl.layers.Dense(checked("units", units, tl.Positive[int]))
    output = next(iter(graph.outputs)) if output is None else output
    if output not in graph.outputs:
        raise tl.UsageError(f"There is no output {output!r}. {suggest(output, graph.outputs)}")
    if features is None:
        features = _head_input(attrs.evolve(graph, outputs={output: graph.outputs[output]}))
    else:
        features = value_named(graph, features)
    body = attrs.evolve(graph, outputs={**graph.outputs, output: features}).pruned()
    others = {key: value for key, value in body.outputs.items() if key != output}
    name = unused_name(attrs.evolve(body, outputs=others), "head")
    spec = free_specs(body, model.dtype)[features]
    if (
        spec.ndim < 2
        or not isinstance(spec.axes[-1], int)
        or (spec.ndim > 2 and spec.shape[-1] == 1)
    ):
        raise tl.UsageError(
            f"A head reads (batch, ..., features), but {features!r} has shape {spec.shape}. "
            "Name a flattened value of a fixed size as the features, or set the input's shape."
        )
    check_network_fits(f"a head of {units} units", spec.shape[-1] * units)
    declared = layer.parameters(spec)
    fresh = [attrs.evolve(new, name=f"{name}.{role}") for role, new in declared.items()]
    head = Node(name, layer, (features,), (name,), {k: Use(f"{name}.{k}") for k in declared})
    graph = attrs.evolve(
        body,
        inputs=graph.inputs,
        parameters=(*body.parameters, *fresh),
        nodes=(*body.nodes, head),
        outputs={**graph.outputs, output: name},
    )
    old = model.parameters.on_host()
    return with_graph(model, graph, {str(p.name): old[str(p.name)] for p in body.parameters})


def _head_input(graph: Graph) -> str:
    """Return what the last dense product reads, if no other matrix or branch comes after it."""
    graph = graph.pruned()
    data = {source.name for source in graph.inputs}
    for node in graph.nodes:
        if data.intersection(node.reads(without=node.layer.shape_inputs)):
            data.update(node.outputs)
    matrices = {parameter.name for parameter in graph.parameters if len(parameter.shape) > 1}
    for node in reversed(graph.nodes):
        if not (reads := data.intersection(node.reads(without=node.layer.shape_inputs))):
            continue
        if isinstance(node.layer, tl.layers.Dense | tl.layers.MatMul) and reads == {node.inputs[0]}:
            return str(node.inputs[0])
        if len(reads) > 1 or matrices.intersection(use.name for use in node.parameters.values()):
            break
    raise tl.UsageError(
        "The model does not end in a dense layer, so it has no head to find. "
        "Name the node that the new head should read, as the features."
    )


def _check_inputs(graph: Graph, names: Iterable[str]) -> None:
    known = [source.name for source in graph.inputs]
    if problems := [
        f"There is no input {n!r}. {suggest(n, known)}" for n in names if n not in known
    ]:
        raise tl.UsageError(" ".join(problems))
