"""Taking the part between two places out of a model, with its weights."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Names, Node, suggest
from tapeloom_plugins.parts.copying import with_graph
from tapeloom_plugins.parts.wiring import Wired, wire_nodes

_NameOf: TypeAlias = Callable[[tl.Tensor], str | None]


def submodel(model: tl.Model, inputs: object, outputs: object, name_of: _NameOf) -> tl.Model:
    """Do the work of `Model.submodel`. `name_of` finds the value that a tensor became."""
    graph = model.graph
    starts = {} if inputs is None else _places("inputs", graph, inputs, name_of)
    ends = dict(graph.outputs) if outputs is None else _places("outputs", graph, outputs, name_of)
    if len(set(starts.values())) < len(starts):
        raise tl.UsageError(f"submodel was given one place as two inputs: {starts}.")
    axes = {graph.outputs[name]: axis for name, axis in graph.output_batch_axes.items()}
    if graph.one_at_a_time and (inner := set(ends.values()) - set(graph.outputs.values())):
        wired = _wired(graph)
        axes |= {value: wired[value].shape.index(1) for value in inner if 1 in wired[value].shape}
    whole = attrs.evolve(
        graph,
        outputs=ends,
        output_batch_axes={name: axes[value] for name, value in ends.items() if value in axes},
    )
    part = whole.pruned() if inputs is None else _starting_at(whole, starts)
    return with_graph(model, part, metadata=False)


def _places(what: str, graph: Graph, given: object, name_of: _NameOf) -> dict[str, str]:
    """Return the values that an argument stands for, by their names in the part."""
    known = {node.name: node.outputs[0] for node in graph.nodes}
    known |= {value: value for node in graph.nodes for value in node.outputs}
    known = dict(graph.outputs) | known | {source.name: source.name for source in graph.inputs}

    def name_for(place: object) -> str:
        if isinstance(place, tl.Tensor | tl.Input):
            if (name := name_of(place) if isinstance(place, tl.Tensor) else place.name) is None:
                raise tl.UsageError(
                    f"{place!r}, in submodel's {what}, is not a tensor that this model was built "
                    "from. In a loaded model, give a node's name, as summary() lists them. To add "
                    "layers to a part, take it out first and call it on tensors."
                )
            place = name
        if not isinstance(place, str):
            raise tl.UsageError(f"submodel's {what} must be tensors or names, but got {place!r}.")
        if place not in known:
            raise tl.UsageError(
                f"The model has no node or value {place!r}. {suggest(place, known)}"
            )
        return place

    if isinstance(given, Mapping):
        places = {name: known[name_for(place)] for name, place in given.items()}
    else:
        listed = given if isinstance(given, list | tuple) else [given]
        places = {name: known[name] for name in map(name_for, listed)}
    if not places:
        raise tl.UsageError(f"submodel needs at least one place in {what}, or None.")
    return places


def _starting_at(graph: Graph, starts: Mapping[str, str]) -> Graph:
    """Return a graph that takes each value of `starts` as an input, under its key."""
    wired = _wired(graph) if set(starts.values()) - {s.name for s in graph.inputs} else {}
    declared = {source.name: source for source in graph.inputs}
    sources = tuple(
        attrs.evolve(declared[value], name=name)
        if value in declared
        else _input_like(name, wired[value], one_at_a_time=graph.one_at_a_time)
        for name, value in starts.items()
    )
    renamed = {value: name for name, value in starts.items()}
    # Values that bear a new input's name make way: a node may still be needed for another output.
    values = [*declared, *(value for node in graph.nodes for value in node.outputs)]
    supply = Names({*starts, *values, *(str(source.name) for source in graph.parameters)})
    displaced = {value: supply.fresh(value) for value in values if value in starts}
    reading = displaced | renamed

    def rewired(node: Node) -> Node:
        return attrs.evolve(
            node,
            inputs=tuple(value and reading.get(value, value) for value in node.inputs),
            outputs=tuple(displaced.get(value, value) for value in node.outputs),
            parameters={
                role: attrs.evolve(use, name=reading.get(use.name, use.name))
                for role, use in node.parameters.items()
            },
        )

    old = {displaced.get(name, name): source for name, source in declared.items()}
    part = attrs.evolve(
        graph,
        inputs=(*sources, *(attrs.evolve(source, name=name) for name, source in old.items())),
        nodes=tuple(map(rewired, graph.nodes)),
        outputs={name: reading.get(value, value) for name, value in graph.outputs.items()},
    ).pruned()
    if missing := [old[source.name].name for source in part.inputs if source.name in old]:
        raise tl.UsageError(
            f"The part's outputs also depend on {missing}. Add those to its inputs."
        )
    return attrs.evolve(part, inputs=sources)


def _wired(graph: Graph) -> dict[str, Wired]:
    """Return a tensor for each value, which knows its free axes.

    A graph that runs one sample at a time is wired with a batch of one, and each value's first axis
    of size 1 then counts as its batch.
    """
    sources: dict[str, Wired] = {str(source.name): source for source in graph.parameters}
    for source, axis in zip(graph.inputs, graph.batch_axes(), strict=True):
        shape = [1 if at == axis else size for at, size in enumerate(source.shape)]
        sources[source.name] = attrs.evolve(source, shape=shape) if graph.one_at_a_time else source
    return wire_nodes(graph, sources)


def _input_like(name: str, tensor: Wired, *, one_at_a_time: bool) -> tl.Input:
    shape = list(tensor.shape)
    if one_at_a_time and 1 in shape:
        shape[shape.index(1)] = "batch"
    return tl.Input(name, shape, tensor.dtype)
