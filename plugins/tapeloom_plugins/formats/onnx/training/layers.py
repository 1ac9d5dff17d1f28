"""Tracing one layer or loss as it trains, and refusing those that a file cannot follow."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formats.onnx.exporting.traced import check_usual_driver
from tapeloom_plugins.formulas.calls import Generator, run_forward
from tapeloom_plugins.formulas.contracts import is_built_in, is_forward_only
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.recording import Outputs, record
from tapeloom_plugins.layers.control.tracing import trace_node

_PASSES = {"forward", "backward", "prepare", "step", "step_backward", "measure", "differentiate"}


def check_gradient_is_plain(layer: tl.Layer) -> None:
    """Refuse a layer whose gradient in training need not be the derivative of its forward code."""
    if not layer.differentiable:
        raise tl.UsageError(
            "has no gradient, but what comes before it is being trained. Freeze that, or stop the "
            "gradient at this node."
        )
    if isinstance(layer, tl.Cell) and layer.vanishing_threshold:
        options = "vanishing_threshold" + " and adaptive_depth" * layer.adaptive_depth
        raise tl.UsageError(
            f"cuts its backward pass short, which a file cannot. Leave out {options}."
        )
    foreign = [cls for cls in type(layer).__mro__ if not is_built_in(cls)]
    if not is_forward_only(layer) and any(_PASSES & vars(cls).keys() for cls in foreign):
        raise tl.UsageError(
            "has a backward pass that is written by hand, and may differ from the derived one that "
            "a file would have. Leave that method out, or freeze this node and all before it."
        )


def draws_noise(layer: tl.Layer) -> bool:
    """Whether a layer may use random numbers in training."""
    return bool(layer.noise) if isinstance(layer, tl.Cell) else layer.stochastic


def trace_as_it_trains(
    site: tl.Site,
    inputs: Sequence[Expression | None],
    parameters: Mapping[str, Expression],
    precision: DTypeLike,
    first_draw: int = 0,
    state: Mapping[str, Expression] | None = None,
) -> Outputs:
    """Return each `output N`, `update of ROLE` and `next state ROLE` of a layer or loss."""
    layer = site.node.layer
    method = type(layer).measure if isinstance(layer, tl.Loss) else type(layer).forward
    check_usual_driver(layer)
    if isinstance(layer, tl.Loss):
        _check_loss(layer, site)

    def run() -> Outputs:
        return trace_node(site, inputs, parameters, Generator(first_draw), state)

    return record(method, precision, run, branching=True)


def _check_loss(loss: tl.Loss, site: tl.Site) -> None:
    is_own = any(getattr(type(loss), k) is not getattr(tl.Loss, k) for k in ("weigh", "forward"))
    if is_own or isinstance(loss, tl.losses.CRF | tl.losses.CTC):
        raise tl.UsageError(
            "works on whole sequences or weighs its items in its own way, which cannot be written. "
            "Use a loss that is measured item by item."
        )
    if loss.needs_target and not any(site.inputs[1:2]):
        raise tl.UsageError(
            "takes targets of a shape that cannot be guessed. Show them with "
            "example=tapeloom.Batch(inputs, targets)."
        )


def differs_in_training(site: tl.Site) -> bool:
    """Whether a run on made-up values belies an exporter, which is written for predicting."""
    layer, random = site.node.layer, np.random.default_rng(0)
    axes = dict.fromkeys(sizes.free_axes(n for s in site.inputs if s for n in s.sizes), 32)

    def made_up(spec: tl.Spec) -> tl.Array:
        drawn = random.normal(size=spec.shape) if spec.dtype.kind == "f" else np.ones(spec.shape)
        return np.asarray(drawn, spec.dtype) if spec.value is None else spec.value

    try:
        inputs, outputs = (tuple(s and s.at(axes) for s in k) for k in (site.inputs, site.outputs))
        arrays, results = tuple(spec and made_up(spec) for spec in inputs), []
        parameters = {role: made_up(spec) for role, spec in site.parameters.items()}
        for training in (True, False):
            own = attrs.evolve(site, inputs=inputs, outputs=outputs, training=training)
            requests = layer.scratch(own).items()
            scratch = {k: np.zeros(s.shape, s.dtype or outputs[0].dtype) for k, s in requests}
            results.append(tuple(map(made_up, outputs)))
            with np.errstate(all="ignore"):
                run_forward(layer, own, tl.Call(np, own, arrays, results[-1], parameters, scratch))
    except Exception:  # The author's code may refuse a size in any way.
        return True
    return not all(map(np.array_equal, *results))
