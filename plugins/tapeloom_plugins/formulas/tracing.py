"""The formula of each kind of forward code: a layer, a loss, a cell's step or an activation."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.arranging import xp
from tapeloom_plugins.formulas.calls import precision_of, read_only, results_of, stand_in_call
from tapeloom_plugins.formulas.expressions import (
    Expression,
    in_order,
    kind_of,
    leaf,
    substitute,
)
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import expressions_of, record, with_whole_activations
from tapeloom_plugins.formulas.stand_ins import (
    StandIn,
    expression_of,
    refuse,
)


def _wanted(site: tl.Site) -> tuple[str, ...]:
    node = site.node
    inputs = [at for at, name in enumerate(node.inputs) if name in site.wanted]
    return (
        *(f"input {at}" for at in inputs if at not in node.layer.constant_inputs),
        *(f"parameter {role}" for role, use in node.parameters.items() if use.name in site.wanted),
    )


def trace_layer(
    layer: tl.Layer,
    site: tl.Site,
    owner: type[tl.Layer] | None = None,
    through: Callable[[tl.Layer, tl.Call], None] | None = None,
) -> Formula:
    """Trace `forward`, by default the layer's own and otherwise that of its base class `owner`.

    The leaves and outputs are named as in `arrays_of`. `through` runs the layer in another way.
    """
    method = (owner or type(layer)).forward

    def run() -> dict[str, Expression]:
        (through or method)(with_whole_activations(layer), call := stand_in_call(layer, site))
        return expressions_of(results_of(call))

    floats = [f"output {at}" for at, spec in enumerate(site.outputs) if spec.dtype.kind == "f"]
    return Formula(record(method, precision_of(site), run), tuple(floats), _wanted(site))


def trace_loss(loss: tl.Loss, site: tl.Site, owner: type[tl.Loss] | None = None) -> Formula:
    """Trace `measure`, which gives the outputs `losses` and, if it scales them, `weights`.

    Besides the call's, the leaves are `target`, `given weights` and `ignored`.
    """
    method, requests = (owner or type(loss)).measure, loss.scratch(site)
    items, precision = requests["losses"].shape, precision_of(site)
    given = leaf("given weights", items)

    def run() -> dict[str, Expression]:
        call, target, ignored = stand_in_call(loss, site), None, False
        if request := requests.get("target"):
            target = StandIn(leaf("target", request.shape, kind_of(request.dtype or precision)))
        if site.parameters and "ignored" in requests and items == call.input.shape[: len(items)]:
            # Whatever an ignored item holds must not reach the gradient of a parameter.
            ignored = read_only("ignored", items, bool)
            spread = ignored.reshape(items + (1,) * (call.input.ndim - len(items)))
            call.inputs = (np.where(spread, 0.0, call.input), *call.inputs[1:])
        call.scratch.update(target=target, weights=(weights := StandIn(given)))
        method(with_whole_activations(loss), call, target, call.scratch["losses"], weights)  # type: ignore[arg-type]
        losses = StandIn(expressions_of({"losses": call.scratch["losses"]})["losses"])
        scaled = {} if weights.expression is given else {"weights": weights.expression}
        return {"losses": expression_of(np.where(ignored, 0.0, losses)), **scaled}

    return Formula(record(method, precision, run), ("losses",), _wanted(site))


def trace_step(
    cell: tl.Cell, x: tl.Spec, precision: Any, owner: type[tl.Cell] | None = None
) -> Formula:
    """Trace `step` for a sequence like `x`. The outputs are `next 0`, `next 1` and so on.

    The leaves are `gates`, `recurrent`, `previous`, `input` and `parameter ROLE`, as `Step` has
    them. If the step changes `gates` or `recurrent`, the output `changed` says so.
    """
    method, batch, features = (owner or type(cell)).step, x.shape[0], x.shape[-1]
    declared = cell.step_parameters(features)

    def blocks(name: str, count: int) -> Expression:
        return leaf(name, (count, batch, cell.units))

    sums = (
        blocks("gates", cell.gates),
        blocks("recurrent", cell.recurrent_gates * (not cell.additive)),
    )

    def run() -> dict[str, Expression]:
        step: Any = tl.Step()
        step.xp, step.input = xp, read_only("input", (batch, features))
        step.gates, step.recurrent = map(StandIn, sums)
        step.previous = StandIn(blocks("previous", len(cell.states)), read_only="step.previous")
        step.next = xp.empty(step.previous.shape)
        step.saved = xp.empty((cell.saved_blocks, batch, cell.units))
        step.parameters = {k: read_only(f"parameter {k}", p.shape) for k, p in declared.items()}
        method(with_whole_activations(cell), step)
        outputs = expressions_of({f"next {at}": block for at, block in enumerate(step.next)})
        unchanged = (step.gates.expression, step.recurrent.expression) == sums
        return outputs if unchanged or owner is None else outputs | {"changed": sums[0]}

    outputs = record(method, precision, run)
    return Formula(outputs, tuple(f"next {at}" for at in range(len(cell.states))))


def with_recurrent_product(cell: tl.Cell, step: Formula, features: int) -> Formula:
    """Return a step that does the driver's h·W_hhᵀ + b_hh itself, so `gates` is x·W_ihᵀ + b_ih."""
    count, (batch, units) = cell.recurrent_gates, step.outputs["next 0"].shape
    given = {
        k: read_only(f"parameter {k}", p.shape) for k, p in cell.step_parameters(features).items()
    }
    gates: Any = StandIn(leaf("gates", (cell.gates, batch, units)))
    recurrent = xp.zeros((count, batch, units))
    if count:
        hidden = read_only("previous", (len(cell.states), batch, units))[0]
        product = hidden @ given["weight_hh"][: count * units].T
        recurrent = product.reshape(batch, count, units).swapaxes(0, 1)
    if "bias_hh" in given:
        bias = given["bias_hh"].reshape(-1, 1, units)
        recurrent = recurrent + bias[:count]
        if cell.additive:
            gates[count:] += bias[count:]
    if cell.additive:
        gates[:count] += recurrent
    whole = {"gates": gates.expression, "recurrent": recurrent.expression}
    replaced = {each: whole[name] for name, each in step.leaves.items() if name in whole}
    return attrs.evolve(step, outputs=substitute(step.outputs, replaced))


def trace_activation(
    activation: tl.Activation, precision: Any, owner: type[tl.Activation] | None = None
) -> Expression:
    """Trace `forward` on the leaf `x`, and check that it works element by element."""
    method, shape = (owner or type(activation)).forward, (2, 3)

    def run() -> dict[str, Expression]:
        result = expression_of(
            method(with_whole_activations(activation), xp, StandIn(leaf("x", shape)))
        )
        for node in in_order([result]):
            plain = node.operation in ("leaf", "broadcast") or node.number is not None
            if not plain and node.operation not in operations.ELEMENTWISE:
                refuse("it does not treat every element alike and on its own. Make it a Layer")
        return {"y": operations.broadcast(operations.cast(result, "f"), shape)}

    return record(method, precision, run)["y"]
