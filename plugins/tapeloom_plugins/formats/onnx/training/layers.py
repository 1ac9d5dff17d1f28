"""Writing a layer as it trains, where that is not how it is written to predict."""

from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.cells import traced_cell
from tapeloom_plugins.formats.onnx.exporting.traced import traced_layer
from tapeloom_plugins.formats.onnx.exporting.writing import Export, Exporter, tensor_type
from tapeloom_plugins.formats.onnx.training.probing import expected_of
from tapeloom_plugins.formulas.contracts import is_forward_only
from tapeloom_plugins.formulas.recording import TraceError

_PASSES = {"forward", "backward", "prepare", "step", "step_backward", "measure", "differentiate"}


def is_built_in(cls: type) -> bool:
    """Whether a class is Tapeloom's own, whose backward pass is known to be the true gradient."""
    return cls.__module__.partition(".")[0] in ("tapeloom", "tapeloom_plugins")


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


def check_in_body(layer: tl.Layer) -> None:
    """Refuse a layer that cannot be in a branch or loop, whose backward pass repeats the body."""
    if layer.noise if isinstance(layer, tl.Cell) else layer.stochastic:
        raise tl.UsageError(
            "draws noise, which the backward pass of a branch or loop would draw anew. Export the "
            "original model without it."
        )
    if layer.differentiable:
        check_gradient_is_plain(layer)


def write_as_it_trains(
    node: Export,
    exporter: Exporter | None,
    site: tl.Site,
    *,
    updating: bool,
) -> list[str]:
    """Write a layer in training mode. `exporter` is its own, which is for predicting."""
    layer = node.layer
    results: str | Sequence[str]
    if isinstance(layer, tl.Cell):  # ONNX's own cells do not show their gates to a backward pass.
        results = traced_cell(_without_padding(node))
    elif type(layer) is tl.layers.BatchNorm:
        results = _batch_norm(node, updating=updating)
    elif exporter and is_built_in(type(layer)) and not (layer.stochastic or updating):
        results = exporter(node)
    else:
        results = _traced_or_exported(node, exporter, site)
    return [results] if isinstance(results, str) else list(results)


def _traced_or_exported(
    node: Export, exporter: Exporter | None, site: tl.Site
) -> str | Sequence[str]:
    """Prefer a trace, which shows training mode. An exporter will do if the mode is no matter."""
    try:
        return traced_layer(node, site)
    except TraceError:
        if exporter is None or node.layer.stochastic or site.updating:
            raise
        trained, predicted = map(expected_of, (site, attrs.evolve(site, training=False)))
        if not trained or not predicted:
            raise
        if not all(map(np.array_equal, trained.outputs, predicted.outputs)):
            raise
        return exporter(node)


def _without_padding(node: Export) -> Export:
    """Zero a cell's input past each row's length. NaN there would reach the weights' gradients."""
    if len(node.inputs) < 2 or not node.inputs[1]:
        return node
    whole, x = node.with_dtype("int64"), node.input
    steps = whole.add("Range", 0, whole.add("Gather", whole.add("Shape", x), 1), 1)
    lengths = whole.add("Unsqueeze", node.cast(1, "int64"), node.integers(1, 2))
    live = whole.add("Less", whole.add("Unsqueeze", steps, node.integers(1)), lengths)
    return attrs.evolve(node, inputs=(node.add("Where", live, x, 0), *node.inputs[1:]))


def _batch_norm(node: Export, *, updating: bool) -> str:
    add, layer, spec, x = node.add, node.layer, node.specs[0], node.input
    channels, flat = layer.axis % spec.ndim, node.integers(-1)
    others = node.integers(*(axis for axis in range(spec.ndim) if axis != channels))
    spread = node.integers(*(-1 if axis == channels else 1 for axis in range(spec.ndim)))
    given = {role: add("Reshape", name, spread) for role, name in node.parameters.items()}
    mean, variance = given["running_mean"], given["running_var"]
    if updating:
        size = add("Cast", add("Size", x), to=tensor_type(node.dtype))
        count = add("Div", size, spec.shape[channels])
        counted = "".join(node.inputs[1:])
        if counted:
            ones = add("Expand", node.cast(1, node.dtype), add("Shape", x))
            count = add("ReduceSum", ones, others)
        several = add("Greater", count, 1)  # One value a channel has no variance.

        def of_batch(values: str, otherwise: str) -> str:
            values = add("Where", counted, values, 0) if counted else values
            total = add("ReduceSum", values, others, noop_with_empty_axes=1)
            average = add("Div", total, add("Max", count, 1))
            return add("Where", several, average, otherwise)

        centred = add("Sub", x, mean := of_batch(x, mean))
        tracked = variance = of_batch(add("Mul", centred, centred), variance)
        if not layer.biased_variance:
            tracked = add("Mul", variance, add("Div", count, add("Max", add("Sub", count, 1), 1)))
        for role, batch in (("running_mean", mean), ("running_var", tracked)):
            change = add("Mul", add("Sub", batch, given[role]), layer.momentum)
            node.updates[role] = add("Reshape", add("Add", given[role], change), flat)
    else:
        centred = add("Sub", x, mean)
    deviation = add("Sqrt", add("Add", variance, layer.epsilon))
    result = add("Mul", centred, add("Div", given.get("weight", 1), deviation))
    return add("Add", result, given["bias"]) if layer.affine else result
