"""The backward methods that the base classes give, for code that calls them directly.

A subclass's hand-written backward pass may call `super()`, and a driver may call a cell's
`step_backward`. Each function here repeats the forward pass from its formula, and then goes back.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.calls import arrays_of, precision_of
from tapeloom_plugins.formulas.cells import STEP_INPUTS
from tapeloom_plugins.formulas.expressions import in_order
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.layers import loss_arrays
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.formulas.remembering import remembered
from tapeloom_plugins.formulas.routines import ArrayRoutine, in_turn
from tapeloom_plugins.formulas.tracing import trace_layer, trace_loss, trace_step

_Traced = TypeVar("_Traced")
_CONTRACTS = (tl.Layer, tl.Cell, tl.Loss, tl.Activation)


def traced_from_bases(
    component: object, forward: str, backward: str, trace: Callable[[Any], _Traced]
) -> tuple[_Traced, str | None]:
    """Trace the `forward` method that a call of the contract's own `backward` is about.

    That is the first one beneath every hand-written `backward`, since each of those accounts for
    its own class. If it cannot be traced, it may only add checks to a base class's method. That
    one is then traced, and the second result is the error to raise if the two ever disagree.
    """
    bases = [base for base in type(component).__mro__ if base not in _CONTRACTS]
    by_hand = [at for at, base in enumerate(bases) if backward in vars(base)]
    owners = [base for base in bases[max(by_hand, default=-1) + 1 :] if forward in vars(base)]
    errors: list[TraceError] = []
    for owner in owners:
        try:
            return trace(owner), str(errors[0]) if errors else None
        except TraceError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise TraceError(f"{type(component).__name__} must define {forward}.")


def check_agreement(xp: Any, derived: Any, actual: Any, message: str) -> None:
    """Raise an error unless the code that ran gave what the formula that is differentiated does."""
    if bool((xp.abs(derived - actual) > 1e-4 * (1 + xp.abs(actual))).any()):
        raise TraceError(message)


def _run(
    component: object,
    methods: tuple[str, str],
    trace: Callable[[Any], Formula],
    xp: Any,
    arrays: Mapping[str, tl.Array],
    precision: Any,
) -> dict[str, tl.Array]:
    """Return the gradients by name. `arrays` has the leaves, the outputs and their gradients."""

    def plan() -> tuple[ArrayRoutine, str | None]:
        formula, doubt = traced_from_bases(component, *methods, trace)
        if "changed" in formula.outputs or any(
            n.operation == "random" for n in in_order(formula.outputs.values())
        ):
            raise tl.UsageError(
                f"{type(component).__name__}'s {methods[0]} changes its inputs or draws random "
                f"numbers, so it cannot be repeated. Write all of {methods[1]} by hand, or none."
            )
        return ArrayRoutine(formula, precision), doubt

    shapes = tuple((name, array.shape, array.dtype) for name, array in arrays.items())
    routine, doubt = remembered(component, (methods, shapes), plan)
    scratch = {name: xp.empty(each.shape, "uint8") for name, each in routine.scratch().items()}
    results = routine.forward.keys() | routine.backward.keys()
    prepared = routine.bind(xp, scratch, {k: v for k, v in arrays.items() if k not in results})
    in_turn(prepared.forward)()
    for name in routine.forward.keys() & arrays.keys() if doubt else ():
        check_agreement(xp, prepared.results[name], arrays[name], str(doubt))
    in_turn(prepared.backward)()
    return {name: prepared.results[name] for name in routine.backward}


def layer_backward(layer: tl.Layer, call: tl.Call) -> None:
    """Do `Layer.backward`."""
    arrays = arrays_of(call)

    def trace(owner: type[tl.Layer]) -> Formula:
        formula = trace_layer(layer, call.site, owner)
        given = [name for name in arrays if name.startswith(("input", "parameter"))]
        return attrs.evolve(formula, wanted=tuple(n for n in given if gradient_name(n) in arrays))

    found = _run(layer, ("forward", "backward"), trace, call.xp, arrays, precision_of(call.site))
    for name, gradient in found.items():
        arrays[name][...] = gradient


def loss_gradient(loss: tl.Loss, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
    """Do `Loss.differentiate`."""
    xp, arrays = call.xp, loss_arrays(call)
    ones = xp.ones(arrays.pop("losses").shape, gradient.dtype)  # Its memory has been reused.
    del arrays["weights"]
    arrays |= {"given weights": ones, gradient_name("losses"): ones}
    arrays |= {} if target is None else {"target": target}
    _, doubt = remembered(loss, ("doubt", ones.shape), lambda: _trace_measure(loss, call.site))
    if doubt:
        arrays["losses"] = xp.empty_like(ones)
        loss.measure(call, target, arrays["losses"], ones.copy())
        if call.parameters and "ignored" in arrays:
            xp.copyto(arrays["losses"], 0, where=arrays["ignored"])

    def trace(owner: type[tl.Loss]) -> Formula:
        return attrs.evolve(trace_loss(loss, call.site, owner), wanted=("input 0",))

    found = _run(loss, ("measure", "differentiate"), trace, xp, arrays, gradient.dtype)
    gradient[...] = found[gradient_name("input 0")]


def _trace_measure(loss: tl.Loss, site: tl.Site) -> tuple[Formula, str | None]:
    return traced_from_bases(
        loss, "measure", "differentiate", lambda base: trace_loss(loss, site, base)
    )


def step_backward(cell: tl.Cell, step: tl.Step) -> None:
    """Do `Cell.step_backward`."""
    arrays = {name: getattr(step, name) for name in STEP_INPUTS if hasattr(step, name)}
    arrays |= {f"parameter {role}": array for role, array in step.parameters.items()}
    for at, (block, gradient) in enumerate(zip(step.next, step.next_gradient, strict=True)):
        arrays |= {f"next {at}": block, gradient_name(f"next {at}"): gradient}
    sums = {f"parameter {role}": array for role, array in step.parameter_gradients.items()}
    sums |= {"previous": step.previous_gradient, "input": step.input_gradient}  # type: ignore[dict-item]
    dtype = np.dtype(step.gates.dtype)

    def trace(owner: type[tl.Cell]) -> Formula:
        formula = trace_step(cell, tl.Spec(step.input.shape, dtype), dtype, owner)
        return attrs.evolve(formula, wanted=tuple({"gates", "recurrent", *formula.leaves}))

    found = _run(cell, ("step", "step_backward"), trace, step.xp, arrays, dtype)
    step.gates_gradient[...] = found[gradient_name("gates")]
    if not cell.additive:
        step.recurrent_gradient[...] = found[gradient_name("recurrent")]
    for name, total in sums.items():
        if total is not None and gradient_name(name) in found:
            total += found[gradient_name(name)]
