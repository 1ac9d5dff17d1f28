"""Turning wired tensors into a graph, which is when things get their names."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._base.names import Names
from tapeloom._graph.graph import Graph
from tapeloom._graph.node import Node
from tapeloom._graph.tensors import Borrowed, Input, Operand, Parameter, Scope, Tensor
from tapeloom._plugins.component import snake_case


class TensorNames:
    """The names that wired tensors got in a graph. It keeps none of them alive."""

    def __init__(self, calls: Mapping[Scope, str]) -> None:
        self._calls = weakref.WeakKeyDictionary(calls)

    def find(self, tensor: Tensor) -> str | None:
        """Return the name of a tensor's value, or None if the graph was not built from it."""
        node = self._calls.get(tensor._origin)
        return node and _output_name(node, tensor._index)


def build_graph(inputs: Input | Sequence[Input], outputs: Any) -> tuple[Graph, TensorNames]:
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
    name_of = _namer(calls, {source.name for source in sources})
    names = {call: name_of(call) for call in calls}
    parameters: dict[object, Parameter] = {}
    supplied = set(sources)

    def value(operand: Operand, default: str) -> str:
        if isinstance(operand, Parameter):
            key = (operand.owner, operand.name) if isinstance(operand, Borrowed) else operand
            if key not in parameters:
                parameters[key] = _named(operand, default, name_of)
            return str(parameters[key].name)
        if isinstance(operand, Tensor):
            return _output_name(names[operand._origin], operand._index)
        if operand not in supplied:
            raise UsageError(f"The outputs depend on {operand.name!r}. Add it to the inputs.")
        return operand.name

    nodes = [_node(call, names[call], value) for call in calls]
    values = [value(result, f"output_{position}") for position, result in enumerate(results)]
    named = dict(zip(keys or values, values, strict=True))
    axes = {
        key: axis
        for key, result in zip(keys or values, results, strict=True)
        if isinstance(result, Tensor) and (axis := result._origin.batch_axes.get(result._index))
    }
    singly = any(call.one_at_a_time for call in calls)
    graph = Graph(tuple(sources), tuple(parameters.values()), tuple(nodes), named, axes, singly)
    return graph, TensorNames(names)


class Enclosed(NamedTuple):
    """The nodes between some tensors and others, as a layer holds them.

    Attributes:
        inputs: The names of the former.
        outside: Whatever else the nodes read, by name.
        outputs: The names of the latter.
    """

    nodes: list[Node]
    inputs: list[str]
    outside: dict[str, Operand]
    outputs: list[str]


def enclose(inputs: Sequence[Tensor], outputs: Sequence[Operand]) -> Enclosed:
    """Return the calls made since `inputs` that `outputs` need, and the constants before those."""
    since = max(tensor._origin.order for tensor in inputs)
    calls = _reachable(outputs, lambda x: x._origin.order > since or x._spec.value is not None)
    given: dict[Operand, str] = {tensor: f"now {at}" for at, tensor in enumerate(inputs)}
    name_of = _namer(calls, set(), inputs[0]._origin.parent)
    names, outside = {call: name_of(call) for call in calls}, dict[Operand, str]()
    supply = Names({*given.values(), *names.values()})

    def value(operand: Operand, default: str) -> str:
        if isinstance(operand, Tensor) and operand._origin in names:
            return _output_name(names[operand._origin], operand._index)
        if operand not in given:
            given[operand] = outside[operand] = supply.fresh(default)
        return given[operand]

    nodes = [_node(call, names[call], value) for call in calls]
    results = [value(output, f"output_{at}") for at, output in enumerate(outputs)]
    return Enclosed(nodes, [given[x] for x in inputs], {k: x for x, k in outside.items()}, results)


def _node(call: Scope, name: str, value: Callable[[Operand, str], str]) -> Node:
    """Return a call as a node. `value` names an operand, given a name that would do for it."""
    read = tuple(
        None if operand is None else value(operand, f"{name}.input_{position}")
        for position, operand in enumerate(call.inputs)
    )
    uses = {
        role: attrs.evolve(shared.use, name=value(shared.source, f"{name}.{role}"))
        for role, shared in call.parameters.items()
    }
    written = tuple(_output_name(name, index) for index in range(call.output_count))
    return Node(name, call.label.layer, read, written, uses)


def _named(parameter: Parameter, default: str, name_of: Callable[[Scope], str]) -> Parameter:
    """Return a parameter as a graph holds it."""
    name = parameter.name or default
    if not isinstance(parameter, Borrowed):
        return attrs.evolve(parameter, name=name)
    return Parameter(
        parameter.shape,
        parameter.initial,
        name=f"{name_of(parameter._within)}.{name}" if parameter._within else name,
        trainable=parameter.trainable,
        statistic=parameter.statistic,
        bounds=parameter.bounds,
    )


def _reachable(
    results: Sequence[Operand], is_within: Callable[[Tensor], bool] = lambda x: True
) -> list[Scope]:
    found: set[Scope] = set()
    waiting: list[Operand | None] = list(results)
    while waiting:
        operand = waiting.pop()
        if (
            isinstance(operand, Tensor)
            and (call := operand._origin) not in found
            and is_within(operand)
        ):
            found.add(call)
            waiting += [*call.inputs, *(shared.source for shared in call.parameters.values())]
    return sorted(found, key=lambda call: call.order)


def _namer(calls: list[Scope], taken: set[str], top: Scope | None = None) -> Callable[[Scope], str]:
    """Return what names unnamed calls `dense`, `dense_1` and so on, each under its composite."""
    supply = Names(taken | {call.name for call in calls if call.name and call.parent is top})
    names: dict[Scope, str] = {}

    def name_of(call: Scope) -> str:
        if call not in names:
            prefix = f"{name_of(call.parent)}." if call.parent and call.parent is not top else ""
            stem = prefix + snake_case(type(call.label.layer).__name__)
            names[call] = prefix + call.name if call.name else supply.fresh(stem)
            supply.taken.add(names[call])
        return names[call]

    return name_of


def _output_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node
