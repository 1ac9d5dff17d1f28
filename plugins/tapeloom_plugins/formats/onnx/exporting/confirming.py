"""Running the nodes that were written for a traced layer, against the layer itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.free_axes import varying
from tapeloom_plugins.formats.onnx.exporting.writing import OPSET, Export

_TOLERANCE = 1e-3  # Of the largest result. A wrong count or position is off by far more.


def run_forward(layer: tl.Layer, call: tl.Call) -> None:
    """Fill a call's outputs as a model would, also for a view or a layer with its own `prepare`."""
    if layer.is_view(call.site):
        call.output[...] = call.input.reshape(call.output.shape)
    else:
        forward, _ = layer.prepare(call)
        forward()


def expected_of(site: tl.Site) -> tl.Call | None:
    """Return a call that the layer has run on made-up values, or None if it cannot at this size."""
    layer, random = site.node.layer, np.random.default_rng(0)

    def made_up(spec: tl.Spec, scale: float = 1) -> Any:
        if spec.value is not None:
            return spec.value
        if spec.dtype.kind == "f":
            return np.asarray(random.normal(0, scale, spec.shape), spec.dtype)
        return np.asarray(random.integers(2, size=spec.shape), spec.dtype)

    def empty(specs: Mapping[str, Any]) -> dict[str, tl.Array]:
        return {k: np.zeros(s.shape, s.dtype or site.outputs[0].dtype) for k, s in specs.items()}

    declared = layer.parameters(*site.inputs) if site.updating else {}
    inputs = tuple(spec and made_up(spec) for spec in site.inputs)
    try:
        call = tl.Call(
            np,
            site,
            inputs,
            tuple(np.zeros(spec.shape, spec.dtype) for spec in site.outputs),
            {k: made_up(s, max((1, *s.shape)) ** -0.5) for k, s in site.parameters.items()},
            empty(layer.scratch(site)),
            {role: made_up(spec) for role, spec in site.state.items()},
            empty(site.state),
            empty({role: site.parameters[role] for role in declared if declared[role].statistic}),
            input_gradients=(None,) * len(inputs),
        )
        with np.errstate(all="ignore"):
            run_forward(layer, call)
    except Exception:  # The author's code may refuse a size in any way.
        return None
    return call


def confirm(node: Export, written: Sequence[NodeProto], results: list[str], site: tl.Site) -> None:
    """Refuse the `written` nodes, unless their `results` are the layer's at the site's sizes."""
    from onnx.reference import ReferenceEvaluator  # It takes a while, and few models need it.

    if any(each.domain for each in written) or (call := expected_of(site)) is None:
        return
    feed = {name: array for name, array in zip(node.inputs, call.inputs, strict=True) if name}
    feed |= {node.parameters[role]: array for role, array in call.parameters.items()}
    feed |= {node.state[role]: array for role, array in call.state.items()}
    names = [*results, *node.next_state.values()]
    graph = helper.make_graph(written, node.name, [], [])
    shapes = " and ".join(str(spec.shape) for spec in site.inputs if spec)
    refusal = varying(f"it computes something else for inputs of shape {shapes} than at others")
    try:
        with np.errstate(all="ignore"):
            found = ReferenceEvaluator(graph, opsets={"": OPSET}).run(names, feed)
    except (ValueError, IndexError, TypeError, RuntimeError) as error:
        raise refusal from error
    for got, wanted in zip(found, (*call.outputs, *call.next_state.values()), strict=True):
        margin = _TOLERANCE * abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0.01)
        if np.shape(got) != wanted.shape or not np.allclose(got, wanted, 0, margin, equal_nan=True):
            raise refusal
