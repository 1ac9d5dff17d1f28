"""Values and slopes of element-wise functions, on arrays or on whatever acts like them."""

import functools
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas import array_calls
from tapeloom_plugins.formulas.derivatives import SLOPES, gradients
from tapeloom_plugins.formulas.expressions import Expression, constant, in_order, leaf, substitute
from tapeloom_plugins.formulas.inherited import check_agreement, traced_from_bases
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.formulas.remembering import remembered
from tapeloom_plugins.formulas.stand_ins import StandIn, expression_of
from tapeloom_plugins.formulas.tracing import trace_activation


def evaluate(nodes: list[Expression], xp: Any, **leaves: Any) -> Any:
    """Return the last of some element-wise expressions, on arrays or whatever acts like them."""
    values: dict[Expression, Any] = {}
    for node in nodes:
        if node.operands:
            function = array_calls.element_function(node, xp, leaves.get("y", leaves["x"]).dtype)
            values[node] = function(*(values[operand] for operand in node.operands))
        else:
            values[node] = leaves[node.setting] if node.operation == "leaf" else node.number
    return values[nodes[-1]]


def activation_value(activation: tl.Activation, xp: Any, x: Any) -> Any:
    """Return f(x): from its formula, which cannot overflow, or else from its own code."""

    def trace() -> list[Expression]:
        try:
            return in_order([trace_activation(activation, x.dtype)])
        except TraceError:
            return []

    nodes = [] if isinstance(x, StandIn) else remembered(activation, ("value", x.dtype), trace)
    return evaluate(nodes, xp, x=x) if nodes else activation.forward(xp, x)


def activation_slope(activation: tl.Activation, xp: Any, x: Any, y: Any) -> Any:
    """Return f'(x), given y = f(x)."""
    x, y = (np.asarray(value, float) if np.isscalar(value) else value for value in (x, y))

    def trace() -> tuple[list[Expression], list[Expression], str]:
        value, doubt = traced_from_bases(
            activation, "forward", "slope", lambda base: trace_activation(activation, x.dtype, base)
        )
        (slope,) = gradients([(value, constant(1.0))], [leaf("x", value.shape)])
        if doubt is not None:  # Then y may be another function's value.
            return in_order([value]), in_order([slope]), doubt
        given = substitute({"slope": slope}, {value: leaf("y", value.shape)})
        return [], in_order(given.values()), ""

    value, slope, doubt = remembered(activation, ("slope", x.dtype), trace)
    if doubt:
        check_agreement(xp, evaluate(value, xp, x=x), y, doubt)
    return evaluate(slope, xp, x=x, y=y)


def table_slope(function: str, position: int, xp: Any, y: Any, *operands: Any) -> Any:
    """Return, from the table of derivatives, the slope of y = function(...) by one operand."""
    given = dict(zip("xz", operands, strict=False))
    return evaluate(_table_slope(function, position, len(operands)), xp, y=y, **given)


@functools.cache
def _table_slope(function: str, position: int, count: int) -> list[Expression]:
    slopes = SLOPES[function](*(StandIn(leaf(name, (2,))) for name in "yxz"[: count + 1]))
    return in_order([expression_of(slopes[position] if count > 1 else slopes)])
