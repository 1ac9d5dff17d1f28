"""Turning wired tensors into a graph, which is when things get their names."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._base.names import Names
from tapeloom._graph.graph import Graph, Node
from tapeloom._graph.tensors import Input, Operand, Parameter, Scope, Tensor
from tapeloom._plugins.component import snake_case


def build_graph(inputs: Any, outputs: Any) -> Graph:
    """Return the graph from an input or a list of them to an output, a list or a dict of them."""
    sources = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    keys = list(outputs) if isinstance(outputs, Mapping) else None
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    results = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    if not all(isinstance(source, Input) for source in sources):
        raise UsageError(f"A model's inputs must be tapeloom.Input objects, but got {inputs!r}.")
    if not results or not all(isinstance(result, Operand) for result in results):
        raise UsageError(f"A model's outputs must be results of layer calls, but got {outputs!r}.")

    calls = _reachable(results)
    names = _name_calls(calls, {source.name for source in sources})
    parameters: dict[Parameter, str] = {}
    supplied = set(sources)

    def value(operand: Operand, default: str) -> str:
        if isinstance(operand, Parameter):
            return parameters.setdefault(operand, operand.name or default)
        if isinstance(operand, Tensor):
            return _output_name(names[operand._origin], operand._index)
        if operand not in supplied:
            raise UsageError(f"The outputs depend on {operand.name!r}. Add it to the inputs.")
        return operand.name

    nodes = []
    for call in calls:
        name = names[call]
        read = tuple(
            None if operand is None else value(operand, f"{name}.input_{position}")
            for position, operand in enumerate(call.inputs)
        )
        uses = {
            role: attrs.evolve(shared.use, name=value(shared.source, f"{name}.{role}"))
            for role, shared in call.parameters.items()
        }
        written = tuple(_output_name(name, index) for index in range(call.output_count))
        nodes.append(Node(name, call.layer, read, written, uses))
    values = [value(result, f"output_{position}") for position, result in enumerate(results)]
    return Graph(
        tuple(sources),
        tuple(attrs.evolve(parameter, name=name) for parameter, name in parameters.items()),
        tuple(nodes),
        dict(zip(keys or values, values, strict=True)),
    )


def _reachable(results: list[Operand]) -> list[Scope]:
    found: set[Scope] = set()
    waiting: list[Operand | None] = list(results)
    while waiting:
        operand = waiting.pop()
        if isinstance(operand, Tensor) and (call := operand._origin) not in found:
            found.add(call)
            waiting += [*call.inputs, *(shared.source for shared in call.parameters.values())]
    return sorted(found, key=lambda call: call.order)


def _name_calls(calls: list[Scope], taken: set[str]) -> dict[Scope, str]:
    """Name unnamed calls `dense`, `dense_1` and so on, each under its composite's name."""
    supply = Names(taken | {call.name for call in calls if call.name and call.parent is None})
    names: dict[Scope, str] = {}

    def name_of(call: Scope) -> str:
        if call not in names:
            prefix = f"{name_of(call.parent)}." if call.parent else ""
            stem = prefix + snake_case(type(call.layer).__name__)
            names[call] = prefix + call.name if call.name else supply.fresh(stem)
            supply.taken.add(names[call])
        return names[call]

    for call in calls:
        name_of(call)
    return names


def _output_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node
