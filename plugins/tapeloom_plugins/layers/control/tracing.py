"""What any one node computes from given expressions: a layer, a whole cell or a whole loss."""

from collections.abc import Mapping, Sequence

import attrs

import tapeloom as tl
from tapeloom.extend import conditions
from tapeloom_plugins.formulas.calls import Generator, results_of, run_forward, traced_call
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.operations import elementwise
from tapeloom_plugins.formulas.recording import Outputs, expressions_of
from tapeloom_plugins.formulas.recurrences import trace_cell
from tapeloom_plugins.formulas.replacing import overriding
from tapeloom_plugins.formulas.tracer import Tracer, expression_of
from tapeloom_plugins.layers.control.formulas import formula_for


def trace_node(
    site: tl.Site,
    inputs: Sequence[Expression | None] | None = None,
    parameters: Mapping[str, Expression] | None = None,
    random: Generator | None = None,
    state: Mapping[str, Expression] | None = None,
) -> Outputs:
    """Return a node's results, named as in `results_of`. What is not given is a leaf.

    The caller records, and so decides whether the code may ask questions about free sizes.
    """
    layer, formula = site.node.layer, formula_for(site.node.layer)
    own = (
        overriding(layer, scratch=lambda site: {})
        if formula or isinstance(layer, tl.Cell)
        else layer
    )
    with conditions.comparing_formulas():
        call = traced_call(attrs.evolve(site, node=attrs.evolve(site.node, layer=own)), inputs)
        call.inputs = tuple(
            Tracer(elementwise("stop", x.expression))
            if at in layer.constant_inputs and isinstance(x, Tracer) and x.dtype.kind == "f"
            else x
            for at, x in enumerate(call.inputs)
        )
        for role, value in (parameters or {}).items():
            call.parameters[role] = Tracer(value, read_only=f"its {role}")  # type: ignore[assignment]
        for role, value in (state or {}).items():
            call.state[role] = Tracer(value, read_only="its state")  # type: ignore[assignment]
        vars(call).update(random=random or Generator(), sum_across_ranks=lambda array: None)
        if formula:
            return {"output 0": expression_of(formula(layer, call))}
        if isinstance(layer, tl.Cell):
            return trace_cell(site, call)
    run_forward(_guarded(layer) if isinstance(layer, tl.Loss) else layer, site, call)
    return expressions_of(results_of(call))


def _guarded(loss: tl.Loss) -> tl.Loss:
    """Return a loss whose `forward` alone gives no gradient to its weights or an ignored item."""

    def measure(call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        x, ignored = call.input, call.scratch.get("ignored")
        with conditions.comparing_formulas():
            if ignored is not None and ignored.shape == x.shape[: ignored.ndim]:
                ignored = ignored.reshape(ignored.shape + (1,) * (x.ndim - ignored.ndim))
                harmless = 0.0 if call.parameters else xp.stop(x)
                call.inputs = (xp.where(ignored, harmless, x), *call.inputs[1:])
        loss.measure(call, target, losses, weights)
        weights[...] = xp.stop(weights)

    return overriding(loss, measure=measure)
