"""A forward-only layer or loss, with its formula run in place of its own code."""

import functools

import attrs

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.formulas.calls import arrays_of
from tapeloom_plugins.formulas.contracts import Recurring, checked_lengths, is_primitive
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.replacing import Derived, named_after, overriding
from tapeloom_plugins.formulas.routines import Routine, in_turn


def derived(layer: tl.Layer, formula: Formula, routine: Routine) -> tl.Layer:
    """Return the layer that runs `routine`, which is that of the layer's or loss's formula."""
    if isinstance(layer, tl.Loss):
        return _derived_loss(layer, formula, routine)
    replacement = running(layer, routine, layer.constant_inputs)
    reads_nothing = is_primitive(layer) and not layer.backward_reads
    return attrs.evolve(replacement, backward_reads=()) if reads_nothing else replacement


def running(layer: tl.Layer, routine: Routine, constant_inputs: tuple[int, ...] = ()) -> Derived:
    """Return a layer, named after `layer`, that runs `routine` on the arrays of its call."""

    def prepare(call: tl.Call) -> Passes:
        forward, backward = routine.prepare(call, arrays_of(call))
        if isinstance(layer, Recurring) and layer.padding_inputs and any(call.site.inputs[1:2]):
            forward = in_turn([functools.partial(checked_lengths, call), forward])
        return forward, backward

    cls = named_after(Derived, layer)
    return cls(layer, lambda site: routine.scratch(), prepare, constant_inputs)


def _derived_loss(loss: tl.Loss, formula: Formula, routine: Routine) -> tl.Layer:
    """Return a loss whose items come from `routine`. They are weighed and added up as ever."""

    def scratch(site: tl.Site) -> dict[str, tl.Scratch]:
        requests = tl.Loss.scratch(loss, site) | loss.scratch(site) | routine.scratch()
        items = requests["losses"].shape
        requests[gradient_name("losses")] = tl.Scratch(items, "backward")
        if "given weights" in formula.leaves:
            requests["given weights"] = tl.Scratch(items)
        return requests

    def prepare(call: tl.Call) -> Passes:
        names = ("target", "ignored", "losses", "weights", "given weights", gradient_name("losses"))
        arrays = arrays_of(call) | {k: call.scratch[k] for k in names if k in call.scratch}
        forward, backward = routine.prepare(call, arrays)

        def measure(call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
            if "given weights" in arrays:
                arrays["given weights"][...] = weights
            forward()

        def differentiate() -> None:
            seed = arrays[gradient_name("losses")]
            call.xp.multiply(arrays["weights"], call.output_gradient[0], out=seed)
            backward()
            if (gradient := call.input_gradient) is not None and "ignored" in arrays:
                ignored = arrays["ignored"]  # A product of matrices can carry NaN to such an item.
                ignored = ignored.reshape(ignored.shape + (1,) * (gradient.ndim - ignored.ndim))
                call.xp.copyto(gradient, 0, where=ignored)

        return functools.partial(overriding(loss, measure=measure).forward, call), differentiate

    return named_after(Derived, loss)(loss, scratch, prepare, loss.constant_inputs)
