"""Working out every value's shape, and computing in advance what depends on shapes alone.

A layer's `output` method is its shape rule. Computing a node in advance is called folding.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.memory import allocating
from tapeloom._graph.call import Array, Call, Site, Spec
from tapeloom._graph.empty import prepare
from tapeloom._graph.graph import Graph, Node

_MISFITS = (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, MemoryError)


def place(node: Node, inputs: Sequence[Spec | None], dtype: Any, *, training: bool = False) -> Site:
    """Apply a node's shape rule to its inputs."""
    layer = node.layer
    try:
        for position, spec in enumerate(inputs):
            if position in layer.value_inputs and spec is not None and spec.value is None:
                raise UsageError(f"needs input {position} to depend only on constants and shapes.")
        result = layer.output(*inputs)
    except UsageError as error:
        raise UsageError(f"{node} {error}") from None
    except _MISFITS as error:
        shapes = [None if spec is None else spec.shape for spec in inputs]
        raise UsageError(f"{node} cannot take inputs of shapes {shapes}: {error}") from error
    outputs = (result,) if isinstance(result, Spec) else result
    if not isinstance(outputs, tuple) or not all(isinstance(spec, Spec) for spec in outputs):
        raise UsageError(f"{node} must return a Spec or a tuple of them from output: {result!r}.")
    # A rule may hand back its input, whose value is not the output's.
    outputs = tuple(
        Spec(tuple(s.shape), dtype if s.dtype == Spec.FLOAT else s.dtype) for s in outputs
    )
    if any(size < 0 for spec in outputs for size in spec.shape):
        raise UsageError(f"{node} would give shape {outputs[0].shape}. Give it a larger input.")
    return Site(node, tuple(inputs), outputs, training=training)


def fold(site: Site, limit: float = math.inf) -> tuple[Spec, ...] | None:
    """Return the outputs with their values, if they follow from known values and shapes."""
    layer = site.node.layer
    if layer.stochastic or site.node.parameters or any(s.size > limit for s in site.outputs):
        return None
    read = [None if at in layer.shape_inputs else spec for at, spec in enumerate(site.inputs)]
    if any(spec is not None and spec.value is None for spec in read):
        return None
    inputs: tuple[Any, ...] = tuple(None if spec is None else spec.value for spec in read)
    outputs: tuple[Any, ...]
    if layer.is_view(site):
        outputs = (inputs[0].reshape(site.outputs[0].shape),)
    else:
        outputs = tuple(_allocate(site, spec) for spec in site.outputs)
        scratch = {
            name: _allocate(site, Spec(request.shape, request.dtype or outputs[0].dtype))
            for name, request in layer.scratch(site).items()
        }
        unwanted = (None,) * len(inputs)
        forward, _ = prepare(Call(np, site, inputs, outputs, {}, scratch, input_gradients=unwanted))
        try:
            with np.errstate(all="ignore"):
                forward()
        except UsageError as error:
            raise UsageError(f"{site.node} {error}") from None
    return tuple(Spec(value.shape, value.dtype, value) for value in outputs)


def _allocate(site: Site, spec: Spec) -> Array:
    size = spec.size * spec.dtype.itemsize
    with allocating(size, lambda: f"{site.node}, with an array of shape {spec.shape},"):
        return np.empty(spec.shape, spec.dtype)


def infer(
    graph: Graph,
    inputs: Mapping[str, Spec | None],
    dtype: Any,
    *,
    training: bool = False,
    stateful: bool | Collection[str] = False,
) -> tuple[list[Site], dict[str, Spec]]:
    """Return the sites that are left to run after folding, and the spec of every value.

    `stateful` says whether nodes carry state, or names those that do.
    """
    specs = {name: spec for name, spec in inputs.items() if spec is not None}
    specs.update({str(source.name): Spec(source.shape, dtype) for source in graph.parameters})
    sites, waiting = [], list(reversed(graph.nodes))
    while waiting:
        node = waiting.pop()
        node = attrs.evolve(node, inputs=tuple(n if n in specs else None for n in node.inputs))
        given = [specs[name] if name else None for name in node.inputs]
        if (parts := node.layer.inlined_nodes(node, given, dtype)) is not None:
            waiting += reversed(parts)
            continue
        site = place(node, given, dtype, training=training)
        if len(site.outputs) != len(node.outputs):
            raise UsageError(f"{node} gives {len(site.outputs)} outputs, not {len(node.outputs)}.")
        folded = fold(site)
        specs.update(zip(node.outputs, folded or site.outputs, strict=True))
        if folded is None:
            try:
                carries = stateful if isinstance(stateful, bool) else node.name in stateful
                state = node.layer.state(*site.inputs) if carries else {}
                parameters = _parameter_specs(site, specs)
            except UsageError as error:
                raise UsageError(f"{node} {error}") from None
            carried = {role: Spec(shape, dtype) for role, shape in state.items()}
            sites.append(attrs.evolve(site, parameters=parameters, state=carried))
    return sites, specs


def _parameter_specs(site: Site, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    declared, uses = site.node.layer.parameters(*site.inputs), site.node.parameters
    if declared.keys() != uses.keys():
        raise UsageError(f"needs the parameters {list(declared)}, but has {list(uses)}.")
    for role, use in uses.items():
        shape = specs[use.name].shape[:: -1 if use.transposed else 1]
        if shape != declared[role].shape:
            raise UsageError(
                f"needs a {role} of shape {declared[role].shape} for an input of shape "
                f"{site.inputs[0].shape}, but {use.name!r} gives {shape}."
            )
    return {role: Spec(declared[role].shape, specs[use.name].dtype) for role, use in uses.items()}
