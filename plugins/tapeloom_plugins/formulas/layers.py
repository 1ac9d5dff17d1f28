"""A forward-only layer or loss, with its formula run in place of its own code."""

import functools

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.formulas.calls import arrays_of
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.overriding import overriding
from tapeloom_plugins.formulas.routines import Routine


def derived_layer(layer: tl.Layer, routine: Routine) -> tl.Layer:
    """Return a layer that runs `routine`, which is that of the formula from `trace_layer`."""
    return overriding(
        layer,
        backward_reads=("inputs",),
        scratch=lambda site: routine.scratch(),
        prepare=lambda call: routine.prepare(call, arrays_of(call)),
    )


def loss_arrays(call: tl.Call) -> dict[str, tl.Array]:
    """Return a loss's arrays under the names that `trace_loss` uses."""
    names = ("target", "ignored", "losses", "weights", "given weights", gradient_name("losses"))
    return arrays_of(call) | {name: call.scratch[name] for name in names if name in call.scratch}


def derived_loss(loss: tl.Loss, formula: Formula, routine: Routine) -> tl.Layer:
    """Return a loss whose items come from `routine`. They are weighed and added up as ever."""

    def scratch(site: tl.Site) -> dict[str, tl.Scratch]:
        requests = tl.Loss.scratch(loss, site) | loss.scratch(site) | routine.scratch()
        items = requests["losses"].shape
        requests[gradient_name("losses")] = tl.Scratch(items, "backward")
        if "given weights" in formula.leaves:
            requests["given weights"] = tl.Scratch(items)
        return requests

    def prepare(call: tl.Call) -> Passes:
        arrays = loss_arrays(call)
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
                ignored = arrays["ignored"]  # Such an item's slope may be NaN.
                ignored = ignored.reshape(ignored.shape + (1,) * (gradient.ndim - ignored.ndim))
                call.xp.copyto(gradient, 0, where=ignored)

        return functools.partial(overriding(loss, measure=measure).forward, call), differentiate

    return overriding(loss, backward_reads=("inputs",), scratch=scratch, prepare=prepare)
