"""A model with its losses as expressions of the parameter vector and the data."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, conditions, infer
from tapeloom.internal import Objective
from tapeloom_plugins.formulas.calls import traced_call
from tapeloom_plugins.formulas.contracts import can_be_traced
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import Expression, in_order, leaf
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.recording import Outputs, record
from tapeloom_plugins.formulas.replacing import overriding
from tapeloom_plugins.formulas.tangents import tangents
from tapeloom_plugins.formulas.tracer import Tracer, as_dtype, refuse
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.stepping import TracedStep
from tapeloom_plugins.tasks.estimate.items import COLUMNS, has_items, itemised, true_graph
from tapeloom_plugins.tasks.estimate.vectors import Shapes, runs
from tapeloom_plugins.training.losses.gates import PredictionGate, TargetGate
from tapeloom_plugins.training.masking.rewriting import leave_out

Specs: TypeAlias = Mapping[str, tl.Spec]
Quantity: TypeAlias = Literal["total", "losses", "counted", "residuals"]
"""A vector to compute: the loss followed by its gradient, or one of the items' `COLUMNS`."""
POINT, DIRECTION, RESULT = "the point", "the direction", "the result"
"""The names of the arrays for the parameter vector, its tangent, and a quantity."""


def trace(objective: Objective, shapes: Shapes, specs: Specs, zeroing: Collection[str]) -> Outputs:
    """Return each quantity. `zeroing` names the weights and masks that leave something out.

    Raises:
        UsageError: If some layer cannot be traced.
    """
    graph = true_graph(objective)
    scored = [(a, b, [k for k in ks if k in zeroing]) for a, b, ks in objective.scored]
    with conditions.comparing_formulas():
        found = infer(graph, specs, "float64")[1]
        graph = leave_out(graph, lambda: found, scored, (), gradients=True)
    items = list(map(Tracer, items_of(objective, graph, shapes, specs)))
    vectors: dict[str, Tracer] = {
        name: xp.concatenate([x[..., at].ravel() for x in items]) for at, name in enumerate(COLUMNS)
    }
    total = vectors["losses"].sum(keepdims=True)
    (gradient,) = gradients([(total.expression, xp.ones(1).expression)], [_point(shapes)])
    vectors["total"] = xp.concatenate([total, Tracer(gradient)])
    return {name: vector.expression for name, vector in vectors.items()}


def items_of(objective: Objective, graph: Graph, shapes: Shapes, specs: Specs) -> list[Expression]:
    """Return what `Items` gives for each loss in a form of the objective's graph."""
    layers, graph = [node.layer for node in graph.pruned().nodes], itemised(graph).pruned()
    absent = {source.name for source in graph.inputs} - specs.keys()

    def run() -> Outputs:
        values = {k: leaf(k, s.shape, as_dtype(s.dtype)) for k, s in specs.items()}
        values |= {str(p.name): leaf(p.name, p.shape) for p in graph.parameters}
        point = Tracer(_point(shapes))
        values |= {k: point[run].reshape(shapes[k]).expression for k, run in runs(shapes).items()}
        nodes = [_without_gate(node, absent) for node in graph.nodes]
        predicting = traced_call(tl.Site(Node("", tl.layers.Identity(), (), ()), (), ()))
        body = Body.of(values, nodes, graph.outputs.values())
        step = TracedStep(body, [], list(values.values()), predicting)
        if step.draws or not has_items(objective) or not all(map(can_be_traced, layers)):
            refuse("it draws noise, or has a backward pass of its own")
        return dict(zip(graph.outputs, step([], [])[1], strict=True))

    return list(record(run, np.float64, run, branching=True).values())


def _point(shapes: Shapes) -> Expression:
    return leaf(POINT, (sum(map(math.prod, shapes.values())),))


def _without_gate(node: Node, absent: set[str]) -> Node:
    """Drop absent inputs, and a function loss's guards: a traced gradient of 0 stays 0 anyway."""
    layer, at = node.layer, int(isinstance(node.layer, TargetGate))

    def pass_on(call: tl.Call) -> None:
        call.output[...] = call.inputs[at].reshape(call.output.shape)

    if isinstance(layer, PredictionGate | TargetGate):
        layer = overriding(layer, forward=pass_on)
    inputs = tuple(None if name in absent else name for name in node.inputs)
    return attrs.evolve(node, layer=layer, inputs=inputs)


@functools.lru_cache(32)
def along_direction(vector: Expression, size: int) -> Expression | None:
    """Return a quantity's tangent, or None if it needs a slope's slope that nobody has given."""
    try:
        return tangents([vector], {leaf(POINT, (size,)): leaf(DIRECTION, (size,))})[1][0]
    except tl.UsageError:
        return None


@functools.lru_cache(32)
def has_recurrence(vector: Expression) -> bool:
    """Whether a quantity loops over time, which is slow unless it is compiled."""
    return any(node.operation == "scan" for node in in_order([vector]))
