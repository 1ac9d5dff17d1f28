"""A model with its losses as one expression of the parameter vector and the data."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeAlias, cast

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, conditions, infer, sizes
from tapeloom.internal import Objective
from tapeloom_plugins.backends.numba.nests.independence import keeps_rows_apart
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
from tapeloom_plugins.training.losses.gates import PredictionGate, TargetGate
from tapeloom_plugins.training.masking.rewriting import leave_out

Quantity: TypeAlias = Literal["total", "losses", "counted", "residuals"]
"""A vector to compute: the loss followed by its gradient, or one of the items' `COLUMNS`."""
POINT, DIRECTION, RESULT = "the point", "the direction", "the result"
"""The names of the arrays for the parameter vector, its tangent, and a quantity."""
ROWS = sizes.Size.axis("rows")


def shapes_of_all(specs: Sequence[Mapping[str, tl.Spec]]) -> dict[str, tl.Spec]:
    """Return specs that fit all the parts. Axes that vary in step follow the same free one."""
    free: dict[tuple[int, ...], tuple[sizes.Size, int]] = {}

    def size(*seen: int) -> sizes.Length:
        if len(set(seen)) == 1:
            return seen[0]
        steps = tuple(each - seen[0] for each in seen)
        axis, first = free.setdefault(steps, (sizes.Size.axis(f"length {len(free)}"), seen[0]))
        return cast(sizes.Size, axis + (seen[0] - first))

    return {
        name: spec.with_shape(*map(size, *(part[name].shape for part in specs)))
        for name, spec in specs[0].items()
    }


@attrs.frozen(eq=False)
class Tracing:
    """What to trace: an objective, as a function of the parameters that have these `shapes`."""

    objective: Objective
    shapes: Mapping[str, tl.Shape]

    def keeps_rows_apart(self, specs: Mapping[str, tl.Spec]) -> bool:
        """Whether each row's items are what they would be alone, at specs that count `ROWS`."""
        try:
            items = list(self._items(true_graph(self.objective), specs).values())
        except tl.UsageError:
            return False
        return keeps_rows_apart(items, ROWS) and all(ROWS in x.shape for x in items)

    def trace(self, specs: Mapping[str, tl.Spec], zeroing: Collection[str]) -> Outputs:
        """Return each quantity. `zeroing` names the weights and masks that leave something out.

        Raises:
            UsageError: If some layer cannot be traced.
        """
        graph = true_graph(self.objective)
        scored = [(a, b, [k for k in ks if k in zeroing]) for a, b, ks in self.objective.scored]
        with conditions.comparing_formulas():
            found = infer(graph, specs, "float64")[1]
            graph = leave_out(graph, lambda: found, scored, (), gradients=True)
        items = [Tracer(x) for x in self._items(graph, specs).values()]
        vectors: dict[str, Tracer] = {
            name: xp.concatenate([x[..., at].ravel() for x in items])
            for at, name in enumerate(COLUMNS)
        }
        total = vectors["losses"].sum(keepdims=True)
        (gradient,) = gradients([(total.expression, xp.ones(1).expression)], [self._point])
        vectors["total"] = xp.concatenate([total, Tracer(gradient)])
        return {name: vector.expression for name, vector in vectors.items()}

    @property
    def _point(self) -> Expression:
        return leaf(POINT, (sum(map(math.prod, self.shapes.values())),))

    def _items(self, graph: Graph, specs: Mapping[str, tl.Spec]) -> Outputs:
        layers = [node.layer for node in graph.pruned().nodes]
        graph = itemised(graph).pruned()
        nodes = [_without_gate(node, graph, specs) for node in graph.nodes]

        def run() -> Outputs:
            values = {k: leaf(k, s.shape, as_dtype(s.dtype)) for k, s in specs.items()}
            values |= {str(p.name): leaf(p.name, p.shape) for p in graph.parameters}
            start, point = 0, Tracer(self._point)
            for name, shape in self.shapes.items():
                run = point[start : (start := start + math.prod(shape))]
                values[name] = run.reshape(shape).expression
            body = Body.of(values, nodes, graph.outputs.values())
            predicting = traced_call(tl.Site(Node("", tl.layers.Identity(), (), ()), (), ()))
            step = TracedStep(body, [], list(values.values()), predicting)
            if step.draws or not has_items(self.objective) or not all(map(can_be_traced, layers)):
                refuse("it draws noise, or has a backward pass of its own")
            return dict(zip(graph.outputs, step([], [])[1], strict=True))

        return record(run, np.float64, run, branching=True)


def _without_gate(node: Node, graph: Graph, specs: Mapping[str, tl.Spec]) -> Node:
    """Drop absent inputs, and a function loss's guards: a traced gradient of 0 stays 0 anyway."""
    absent = {source.name for source in graph.inputs} - specs.keys()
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
