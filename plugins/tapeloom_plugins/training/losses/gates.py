"""The layers that stand between a batch and a loss function, and keep its inputs safe."""

import math
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Symbolic, infer, sizes


def check_pairing(function: Graph, prediction: tl.Spec, target: tl.Spec) -> tl.Spec:
    """Return the spec of a function's result, if it pairs each target with its own prediction.

    Where the two meet element by element, they must have as many axes, and the target may be
    repeated only along an axis that the function made for that, as in `target[:, None]`.
    """
    inputs: dict[str, tl.Spec | None] = {"prediction": prediction, "target": target}
    specs = infer(function, inputs, prediction.dtype)[1]
    origins = {name: {name} for name in inputs}
    for node in function.nodes:
        reads = [name for name in node.reads() if origins.get(name)]
        found = {origin for name in reads for origin in origins[name]}
        origins |= dict.fromkeys(node.outputs, found)
        shapes = {name: specs[name].shape for name in reads if specs[name].shape}
        result = specs[node.outputs[0]].shape
        if len(found) < len(inputs) or not _broadcast_to(list(shapes.values()), result):
            continue
        if len(set(map(len, shapes.values()))) > 1 or shapes.get("target", result) != result:
            raise tl.UsageError(
                f"would broadcast shapes {' and '.join(map(str, shapes.values()))} in {node}, for "
                f"a prediction of shape {prediction.shape} and a target of {target.shape}. Give "
                "matching targets, or line the axes up in the function, as in target[:, None]."
            )
    return specs[function.outputs["items"]]


def _broadcast_to(shapes: list[tuple[int, ...]], result: tuple[int, ...]) -> bool:
    try:
        return sizes.broadcast(*shapes) == result
    except ValueError:
        return False


@attrs.frozen
class PredictionGate(tl.Layer):
    """The prediction, out of (prediction, target, weights, mask), made safe where it is ignored.

    An ignored item is replaced by one that counts. Zeros would not do: the function may have no
    finite gradient there, and NaN times a weight of 0 is NaN.
    """

    constant_inputs = (1, 2, 3)
    backward_reads = ("inputs",)

    def output(self, prediction: tl.Spec, *others: tl.Spec | None) -> tl.Spec:
        return prediction.with_shape(*prediction.shape)

    def is_view(self, site: tl.Site) -> bool:
        return all(spec is None for spec in site.inputs[2:])

    def forward(self, call: tl.Call) -> None:
        _pass_on(call, call.inputs[0])

    def backward(self, call: tl.Call) -> None:
        assert call.input_gradient is not None
        call.input_gradient[...] = call.output_gradient
        call.input_gradient[_ignored(call, call.input_gradient)] = 0


@attrs.frozen
class TargetGate(tl.Layer):
    """The target, made as safe as the prediction, with the axes and dtype that `function` takes."""

    function: Graph = attrs.field(repr=False)

    constant_inputs = (1, 2, 3)
    shape_inputs = (0,)

    def output(self, prediction: tl.Spec, target: Any, *others: tl.Spec | None) -> tl.Spec:
        wired, shape = self.function.inputs[1], target.shape
        if len(shape) == len(wired.shape) - 1:
            shape = (*shape, 1)
        elif shape[len(wired.shape) :] == (1,):
            shape = shape[:-1]
        if len(shape) != len(wired.shape) or (wired.dtype and target.dtype.kind == "f"):
            raise tl.UsageError(
                f"expects {wired.dtype or 'real'} targets with the axes of {wired.shape}, "
                f"but got {target.dtype} of shape {target.shape}."
            )
        spec = tl.Spec(shape, wired.dtype or prediction.dtype)
        items = check_pairing(self.function, tl.Spec(prediction.shape, prediction.dtype), spec)
        if not items.shape and any(weighting is not None for weighting in others):
            raise tl.UsageError(
                "cannot apply weights or a mask, because the function gives one number for the "
                "whole batch. Return each item's loss, and leave the mean to the trainer."
            )
        return spec

    def forward(self, call: tl.Call) -> None:
        _pass_on(call, call.inputs[1].reshape(call.output.shape))


def _ignored(call: tl.Call, array: tl.Array) -> tl.Array:
    """Return which entries along the leading axes of `array` have no weight at all."""
    given = [weighting for weighting in call.inputs[2:] if weighting is not None]
    shape = max((weighting.shape for weighting in given), key=len, default=())
    ignored = call.xp.zeros(shape, bool)
    for weighting in given:
        ignored |= (weighting == 0).reshape(weighting.shape + (1,) * (len(shape) - weighting.ndim))
    while ignored.shape != array.shape[: ignored.ndim]:
        ignored = ignored.all(-1)
    return ignored  # type: ignore[no-any-return]


def _pass_on(call: tl.Call, source: tl.Array) -> None:
    xp, ignored, is_traced = call.xp, _ignored(call, source), isinstance(source, Symbolic)
    call.output[...] = source
    if is_traced or ignored.any():
        items = call.output.reshape(math.prod(ignored.shape), *source.shape[ignored.ndim :])
        # With no item that counts, 1/2 is in the domain of most functions, and is 0 as an id.
        half = xp.full((), 0.5).astype(items.dtype)
        item = xp.where(ignored.all(), half, items[ignored.argmin()])
        item = xp.stop(item) if is_traced and item.dtype.kind == "f" else item
        places = ignored.reshape(ignored.shape + (1,) * (source.ndim - ignored.ndim))
        xp.copyto(call.output, item, where=places)
