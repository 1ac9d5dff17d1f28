"""Writing a loss, with its weights and mask."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.elements import ELEMENTS
from tapeloom_plugins.formats.onnx.exporting.traced import traced_layer
from tapeloom_plugins.formats.onnx.exporting.writing import Export, tensor_type
from tapeloom_plugins.formats.onnx.training.calculating import calculate
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.replacing import overriding


class Total(NamedTuple):
    """Σ weight·loss and Σ weight, over a batch's items."""

    sum: str
    weight: str


class _Items(NamedTuple):
    """What `Loss.measure` is handed. The target has the shape and dtype that it has there."""

    prediction: str
    target: str
    weights: str
    has_ids: bool


def write_loss(node: Export, site: tl.Site) -> Total:
    """Do what `Loss.forward` does, on a node that reads (prediction, target, weights, mask)."""
    add, loss, prediction = node.add, node.layer, node.input
    requests = _requests(node)
    items, full = requests["losses"].shape, node.specs[0].shape
    weights = add("Expand", 1, add("Shape", prediction, end=len(items)))
    for position in _weightings(node):
        factors = _leading(
            node, node.cast(position, node.dtype), node.specs[position].ndim, len(items)
        )
        weights = add("Mul", weights, factors)
    ignored = add("Equal", weights, 0) if _weightings(node) else ""
    target, has_ids = "", False
    if request := requests.get("target"):
        typed = node.with_dtype(request.dtype or node.dtype)
        target, has_ids = node.cast(1, typed.dtype), typed.dtype.kind != "f"
        if request.shape != node.specs[1].shape:
            target = add("Reshape", target, add("Shape", prediction, end=len(request.shape)))
        if ignored and node.parameters:  # At 0, the slope by a parameter need not be finite.
            target = _with_real_items(typed, target, request.shape)
        elif ignored:
            target = typed.add(
                "Where", _leading(node, ignored, len(items), len(request.shape)), 0, target
            )
    if ignored and node.parameters:
        prediction = _with_real_items(node, prediction, full)
    elif ignored:  # Whatever such an item holds, it must not reach a gradient.
        harmless = node.whole(prediction, "stop", prediction)
        prediction = add(
            "Where", _leading(node, ignored, len(items), len(full)), harmless, prediction
        )

    given = _Items(prediction, target, weights, has_ids)
    if measure := _MEASURES.get(type(loss)):
        losses, weights = measure(node, given)
    else:
        losses, weights = _traced(node, given, site)
    weights = node.whole(weights, "stop", weights)
    weighted = add("Mul", losses, weights)
    weighted = add("Where", ignored, 0, weighted) if ignored else weighted
    return Total(*(add("ReduceSum", each, keepdims=0) for each in (weighted, weights)))


def _requests(node: Export) -> dict[str, tl.Scratch]:
    """Return a loss's scratch, which shows its items and its target, if it can be written."""
    loss = node.layer
    is_own = any(getattr(type(loss), k) is not getattr(tl.Loss, k) for k in ("weigh", "forward"))
    if is_own or isinstance(loss, tl.losses.CRF):
        raise tl.UsageError(
            "works on whole sequences or weighs its items in its own way, which cannot be written. "
            "Use a loss that is measured item by item."
        )
    if loss.needs_target and not any(node.inputs[1:2]):
        raise tl.UsageError(
            "takes targets of a shape that cannot be guessed. Show them with "
            "example=tapeloom.Batch(inputs, targets)."
        )
    requests: dict[str, tl.Scratch] = loss.scratch(tl.Site(None, node.specs, node.outputs))  # type: ignore[arg-type]
    return requests


def write_gate(node: Export, position: int) -> str:
    """Pass a loss function its prediction or target, with a real item in place of each ignored."""
    add, shape, source = node.add, node.outputs[0].shape, node.cast(position, node.dtype)
    if (extra := len(shape) - node.specs[position].ndim) != 0:
        source = add("Unsqueeze" if extra > 0 else "Squeeze", source, node.integers(-1))
    return _with_real_items(node, source, shape) if _weightings(node) else source


def _with_real_items(node: Export, source: str, shape: tl.Shape) -> str:
    add, positions = node.add, _weightings(node)
    covered = max((node.specs[at].shape for at in positions), key=len)
    counted = node.constant(1, "float32")
    for at in positions:
        flags = add("Cast", node.cast(at, "bool"), to=tensor_type("float32"))
        counted = add("Mul", counted, _leading(node, flags, node.specs[at].ndim, len(covered)))
    rank = max(k for k in range(len(covered) + 1) if covered[:k] == shape[:k])
    beyond = node.integers(*range(rank, len(covered)))
    counted = add("ReduceMax", counted, beyond, keepdims=0, noop_with_empty_axes=1)
    rows = add("Concat", node.integers(-1), add("Shape", source, start=rank), axis=0)
    first = add("ArgMax", add("Reshape", counted, node.integers(-1)), keepdims=0)
    item = add("Gather", add("Reshape", source, rows), first)
    real, some = (
        add("Cast", v, to=tensor_type(bool))
        for v in (counted, add("ReduceMax", counted, keepdims=0))
    )
    item = ELEMENTS["where"](node, some, item, node.constant(0.5))
    real = _leading(node, real, rank, len(shape))
    return ELEMENTS["where"](node, real, source, node.whole(item, "stop", item))


def _weightings(node: Export) -> list[int]:
    return [position for position in range(2, len(node.inputs)) if node.inputs[position]]


def _leading(node: Export, value: str, rank: int, wanted: int) -> str:
    """Line a value up with the leading axes of one of a higher rank."""
    return (
        node.add("Unsqueeze", value, node.integers(*range(rank, wanted)))
        if wanted > rank
        else value
    )


def _cross_entropy(node: Export, given: _Items) -> tuple[str, str]:
    add, loss, last, target = node.add, node.layer, node.integers(-1), given.target
    logarithms, weights = add("LogSoftmax", given.prediction, axis=-1), given.weights

    def summed(value: str) -> str:
        return add("ReduceSum", value, last, keepdims=0)

    if given.has_ids:
        whole = node.with_dtype("int64")
        # ONNX would count a negative id from the end. One past the end makes the run fail.
        ids = whole.add("Where", whole.add("Less", target, 0), node.specs[0].shape[-1], target)
        chosen = summed(add("GatherElements", logarithms, add("Unsqueeze", ids, last), axis=-1))
    else:  # Where the target is 0 the logit may be -inf, and 0·∞ must count as 0.
        chosen = summed(add("Mul", target, add("Where", add("Equal", target, 0), 0, logarithms)))
    if loss.class_weights is not None:
        table = node.constant(loss.class_weights)
        factors = (
            add("Gather", table, target) if given.has_ids else summed(add("Mul", target, table))
        )
        weights = add("Mul", weights, factors)
    if loss.label_smoothing:
        even = add("ReduceMean", logarithms, last, keepdims=0)
        even = even if given.has_ids else add("Mul", even, summed(target))
        chosen = add("Add", chosen, add("Mul", add("Sub", even, chosen), loss.label_smoothing))
    return add("Neg", chosen), weights


def _by_element(node: Export, given: _Items) -> tuple[str, str]:
    """Trace a `measure` that treats each element alike, once for all shapes."""
    loss = overriding(node.layer, check_targets=lambda target: None)

    def run(prediction: Any, weights: Any, target: Any = None) -> Mapping[str, Any]:
        losses = xp.empty(())
        loss.measure(tl.Call(xp, None, (prediction,), ()), target, losses, weights)  # type: ignore[arg-type]
        return {"losses": losses, "weights": weights}

    names = calculate(node, run, given.prediction, given.weights, *filter(None, [given.target]))
    return names["losses"], names["weights"]


@attrs.frozen
class _Measuring(tl.Layer):
    """A loss's `measure` as a layer: from its inputs, weights and target to (losses, weights)."""

    loss: tl.Loss

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return self.loss.scratch(attrs.evolve(site, inputs=site.inputs[:-2]))

    def forward(self, call: tl.Call) -> None:
        inner, (losses, weights) = copy.copy(call), call.outputs
        inner.inputs, (weights[...], target) = call.inputs[:-2], call.inputs[-2:]
        inner.scratch.update(losses=losses, weights=weights, target=target)
        self.loss.measure(inner, target, losses, weights)


def _traced(node: Export, given: _Items, site: tl.Site) -> tuple[str, str]:
    layer = _Measuring(node.layer)

    def measuring(site: tl.Site) -> tl.Site:
        requests, target = layer.loss.scratch(site), None
        items, full = tl.Spec(requests["losses"].shape, node.dtype), site.inputs[0].shape
        if items.shape != full[: items.ndim]:
            raise tl.UsageError(
                f"has items of shape {items.shape} for a prediction of {full}, but a file needs "
                "them to lie along its leading axes. Transpose the prediction in the model."
            )
        if request := requests.get("target"):
            target = tl.Spec(request.shape, request.dtype or node.dtype)
        inputs, outputs = (*site.inputs, items, target), (items, items)
        return attrs.evolve(
            site, node=attrs.evolve(site.node, layer=layer), inputs=inputs, outputs=outputs
        )

    site = measuring(site)
    inputs = given.prediction, *node.inputs[1:], given.weights, given.target
    inner = attrs.evolve(node, layer=layer, inputs=inputs, specs=site.inputs)
    losses, weights = traced_layer(inner, site)
    return losses, weights


_BY_ELEMENT = ("MSE", "MAE", "Huber", "Value", "BinaryCrossEntropy")
_MEASURES: dict[type, Callable[[Export, _Items], tuple[str, str]]] = {
    tl.losses.CrossEntropy: _cross_entropy,
    **{getattr(tl.losses, name): _by_element for name in _BY_ELEMENT},
}
