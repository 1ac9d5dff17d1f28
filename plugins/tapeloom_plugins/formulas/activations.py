"""Values and slopes of element-wise functions, on arrays or on whatever acts like them."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas import array_calls
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import (
    BOOL,
    FLOAT,
    Expression,
    constant,
    in_order,
    leaf,
    replaced,
)
from tapeloom_plugins.formulas.library import xp as traced_xp
from tapeloom_plugins.formulas.recording import TraceError, explaining
from tapeloom_plugins.formulas.tracer import Tracer, expression_of
from tapeloom_plugins.formulas.tracing import trace_activation

_traces: dict[int, dict[Hashable, list[Expression]]] = {}


def evaluate(nodes: Sequence[Expression], xp: ModuleType, **leaves: Any) -> Any:
    """Return the last of some element-wise expressions, on arrays or whatever acts like them."""
    values: dict[Expression, Any] = {}
    precision = leaves.get("y", next(iter(leaves.values()))).dtype
    for node in nodes:
        if node.operands:
            function = array_calls.element_function(node, xp, precision)
            values[node] = function(*(values[operand] for operand in node.operands))
        else:
            values[node] = leaves[node.setting] if node.operation == "leaf" else node.number
    return values[nodes[-1]]


def _remembered(
    activation: tl.Activation, key: Hashable, trace: Callable[[], list[Expression]]
) -> list[Expression]:
    """Return what `trace` gave for this very object, for as long as it lives."""
    if (own := _traces.get(id(activation))) is None:
        own = _traces[id(activation)] = {}
        weakref.finalize(activation, _traces.pop, id(activation), None)
    if key not in own:
        own[key] = trace()
    return own[key]


def _value(activation: tl.Activation, dtype: np.dtype[Any]) -> list[Expression]:
    def trace() -> list[Expression]:
        try:
            return in_order([trace_activation(activation, dtype)])
        except TraceError:
            return []

    return _remembered(activation, ("value", dtype), trace)


def activation_value(activation: tl.Activation, xp: ModuleType, x: tl.Array) -> tl.Array:
    """Return f(x): from its formula, which cannot overflow, or else from its own code."""
    nodes = [] if isinstance(x, Tracer) else _value(activation, x.dtype)
    y: tl.Array = evaluate(nodes, xp, x=x) if nodes else activation.forward(xp, x)
    return y


def activation_slope(
    activation: tl.Activation, xp: ModuleType, x: tl.Array, y: tl.Array
) -> tl.Array:
    """Return f'(x), given y = f(x)."""
    x, y = (np.asarray(value, float) if np.isscalar(value) else value for value in (x, y))

    def trace() -> list[Expression]:
        (value,) = _value(activation, x.dtype)[-1:] or [trace_activation(activation, x.dtype)]
        return _gradient(value, constant(1.0), leaf("x", value.shape))

    slope: tl.Array = evaluate(_remembered(activation, ("slope", x.dtype), trace), xp, x=x, y=y)
    return slope


def _gradient(value: Expression, seed: Expression, source: Expression) -> list[Expression]:
    (gradient,) = gradients([(value, seed)], [source])
    return in_order(replaced([gradient], {value: leaf("y", value.shape)}))


_OPERANDS = ("x", "second", "third")


@functools.cache
def _formula(function: Callable[..., object], kinds: str, position: int | None) -> list[Expression]:
    leaves = [
        leaf(k, (2,), BOOL if kind == "b" else FLOAT)
        for k, kind in zip(_OPERANDS, kinds, strict=False)
    ]
    with explaining(function, np.float64):
        value = expression_of(function(traced_xp, *map(Tracer, leaves)))  # type: ignore[arg-type]
    if position is None:
        return in_order([value])
    return _gradient(value, leaf("error", value.shape), leaves[position])


def operations_in(function: Callable[..., object], count: int) -> set[str]:
    """Return the primitives of a function of (xp, *floats), and of its gradients."""
    formulas = [_formula(function, "f" * count, position) for position in (None, *range(count))]
    return {node.operation for nodes in formulas for node in nodes if node.operands}


def element_value(function: Callable[..., object], xp: ModuleType, *operands: Any) -> Any:
    """Return function(xp, *operands), from its formula."""
    given = dict(zip(_OPERANDS, operands, strict=False))
    return evaluate(_formula(function, "f" * len(operands), None), xp, **given)


def element_gradient(
    function: Callable[..., object],
    position: int,
    xp: ModuleType,
    error: Any,
    y: Any,
    *operands: Any,
) -> Any:
    """Return one operand's gradient, given y = function(xp, *operands) and y's gradient."""
    kinds = "".join(operand.dtype.kind for operand in operands)
    given = dict(zip(_OPERANDS, operands, strict=False))
    return evaluate(_formula(function, kinds, position), xp, error=error, y=y, **given)
