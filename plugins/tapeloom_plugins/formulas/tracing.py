"""What each kind of forward code computes: a layer, a loss, a cell's step or an activation.

A site's sizes may follow free axes, and then so do those of the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import conditions
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.calls import (
    precision_of,
    read_only,
    results_of,
    run_forward,
    traced_call,
)
from tapeloom_plugins.formulas.expressions import FLOAT, Expression, in_order, leaf, substitute
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.recording import Outputs, expressions_of, record
from tapeloom_plugins.formulas.tracer import Tracer, as_dtype, expression_of, refuse


class Trace(NamedTuple):
    """What some code computes, and whether that holds in training and in prediction alike."""

    outputs: Outputs
    in_any_mode: bool = True


def trace_layer(site: tl.Site, *, branching: bool = False) -> Trace:
    """Trace `forward`. The leaves and outputs are named as in `arrays_of`."""
    layer, saw_site = site.node.layer, set[bool]()

    def run() -> Outputs:
        run_forward(layer, site, call := traced_call(site))
        saw_site.add(call.saw_site)
        return expressions_of(results_of(call))

    outputs = record(type(layer).forward, precision_of(site), run, branching=branching)
    return Trace(outputs, not any(saw_site))


def trace_loss(site: tl.Site, *, branching: bool = False) -> Trace:
    """Trace `measure`, which gives the outputs `losses` and, if it scales them, `weights`.

    Besides the call's, the leaves are `target`, `given weights` and `ignored`.
    """
    loss: Any = site.node.layer
    saw_site = set[bool]()

    def run() -> Outputs:
        requests, call, target, ignored = loss.scratch(site), traced_call(site), None, False
        given = leaf("given weights", items := requests["losses"].shape)
        if request := requests.get("target"):
            target = Tracer(leaf("target", request.shape, as_dtype(request.dtype)))
        if site.parameters and "ignored" in requests and items == call.input.shape[: len(items)]:
            # Whatever an ignored item holds must not reach the gradient of a parameter.
            ignored = read_only("ignored", items, bool)
            spread = xp.reshape(ignored, items + (1,) * (call.input.ndim - len(items)))
            call.inputs = (xp.where(spread, 0.0, call.input), *call.inputs[1:])
        call.scratch.update(target=target, weights=(weights := Tracer(given)))  # type: ignore[call-overload]
        loss.measure(call, target, call.scratch["losses"], weights)
        saw_site.add(call.saw_site)
        losses = call.scratch["losses"]
        scaled = {} if weights.expression is given else {"weights": weights}
        return expressions_of(
            {"losses": xp.where(ignored, 0.0, losses) if ignored is not False else losses, **scaled}
        )

    outputs = record(type(loss).measure, precision_of(site), run, branching=branching)
    return Trace(outputs, not any(saw_site))


def trace_step(
    cell: tl.Cell, x: tl.Spec, precision: DTypeLike, *, branching: bool = False
) -> Trace:
    """Trace `step` for a sequence like `x`. The outputs are `next 0`, `next 1` and so on.

    The leaves are `gates`, `recurrent`, `previous`, `input` and `parameter ROLE`, as in `Step`.
    """
    batch, features = x.shape[0], x.shape[-1]
    declared = cell.step_parameters(features)

    def blocks(name: str, count: int) -> Expression:
        return leaf(name, (count, batch, cell.units))

    def run() -> Outputs:
        step: Any = tl.Step()
        step.xp, step.input = xp, read_only("input", (batch, features))
        step.gates = Tracer(blocks("gates", cell.gates))
        step.recurrent = Tracer(blocks("recurrent", cell.recurrent_gates * (not cell.additive)))
        step.previous = Tracer(blocks("previous", len(cell.states)), read_only="step.previous")
        step.next = xp.empty(step.previous.shape)
        step.saved = xp.empty((cell.saved_blocks, batch, cell.units))
        step.parameters = {k: read_only(f"parameter {k}", p.shape) for k, p in declared.items()}
        cell.step(step)
        return expressions_of({f"next {at}": block for at, block in enumerate(step.next)})

    return Trace(record(type(cell).step, precision, run, branching=branching))


def with_recurrent_product(cell: tl.Cell, step: Formula, features: int) -> Formula:
    """Return a step that does the driver's h·W_hhᵀ + b_hh itself, so `gates` is x·W_ihᵀ + b_ih."""
    count, (batch, units) = cell.recurrent_gates, step.outputs["next 0"].shape
    given = {
        role: read_only(f"parameter {role}", parameter.shape)
        for role, parameter in cell.step_parameters(features).items()
        if role in cell.gate_shapes(features)
    }
    gates = Tracer(leaf("gates", (cell.gates, batch, units)))
    recurrent = xp.zeros((count, batch, units))
    if "weight_hh" in given:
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


def trace_elements(
    method: Callable[..., object], precision: DTypeLike, function: Callable[..., Any], *names: str
) -> Expression:
    """Trace a function of leaves with these names, and check that it works element by element."""
    shape = (2, 3)

    def run() -> Outputs:
        result = expression_of(function(*(Tracer(leaf(name, shape)) for name in names)))
        for node in in_order([result]):
            plain = node.operation in ("leaf", "broadcast") or node.number is not None
            if not plain and node.operation not in operations.ELEMENTWISE:
                refuse("it does not treat every element alike and on its own. Make it a Layer")
        return {"y": operations.broadcast(operations.cast(result, FLOAT), shape)}

    with conditions.comparing_formulas():
        return record(method, precision, run)["y"]


def trace_activation(
    activation: tl.Activation, precision: DTypeLike, owner: type[tl.Activation] | None = None
) -> Expression:
    """Trace the `forward` of a class, by default its own, on the leaf `x`, whatever its slope."""
    method = (owner or type(activation)).forward
    method = getattr(method, "__wrapped__", method)
    return trace_elements(method, precision, lambda x: method(activation, xp, x), "x")
