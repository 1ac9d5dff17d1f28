"""The contract for losses: layers that end a graph in a weighted sum."""

from typing import Any, ClassVar, Literal

import attrs

from tapeloom._base.errors import MissingMethodError, UsageError
from tapeloom._base.settings import NonNegative
from tapeloom._graph.call import Array, Call, Scratch, Shape, Site, Spec
from tapeloom._graph.inheriting import disinherit, not_callable
from tapeloom._graph.layer import Layer
from tapeloom._graph.node import Node
from tapeloom._graph.tensors import Symbolic


@attrs.frozen
class Loss(Layer):
    """The figure that training minimises. A subclass gives the loss of each item.

    An item is whatever gets one loss: an element, a row or a time step. This base applies weights
    and masks, and adds the items up.

    As a layer it takes (prediction, target, weights, mask) and gives [Σ weight·loss, Σ weight].
    An item of weight 0 counts for nothing, whatever its prediction and target hold.

    Attributes:
        reduction: Divide by the total weight, or not.
        scale: This loss's factor in a sum of several.
    """

    _kind = "losses"

    needs_target: ClassVar[bool] = True
    target_padding: ClassVar[int | None] = None
    """What fills up short label sequences, for a loss whose targets have lengths of their own."""
    logits: ClassVar[Literal["sigmoid", "softmax"] | None] = None
    """The function that it applies to logits. If a model gives probabilities, it gets theirs."""
    backward_reads = ("inputs",)
    constant_inputs = (1, 2, 3)

    reduction: Literal["mean", "sum"] = attrs.field(default="mean", kw_only=True)
    scale: NonNegative[float] = attrs.field(default=1.0, kw_only=True)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        disinherit(cls, Loss, "measure", ("differentiate", "backward"))

    def items(self, prediction: Spec, target: Spec) -> Shape:
        """Check the target and return the shape of the items: by default, every element."""
        shapes = prediction.shape, target.shape
        if shapes[0] not in (shapes[1], (*shapes[1], 1)) and shapes[1] != (*shapes[0], 1):
            raise UsageError(f"expects targets of shape {shapes[0]}, but got {shapes[1]}.")
        return prediction.shape

    def measure(self, call: Call, target: Array, losses: Array, weights: Array) -> None:
        """Fill `losses` for the prediction `call.input`. It may also scale `weights`."""
        raise MissingMethodError(f"{type(self).__name__} must define measure.")

    def differentiate(self, call: Call, target: Array, gradient: Array) -> None:
        """Fill `gradient` with the derivative of each item's loss by the prediction.

        Leave it out, and it is derived from `measure`.
        """
        raise not_callable(self, "differentiate", "measure")

    def rewired(self, node: Node, maker: Node | None) -> list[Node]:
        """Return nodes that end in this loss's, given the one that makes its prediction.

        A loss can so read what the prediction is made from, where that is quicker.
        """
        return [node]

    def output(self, prediction: Spec, target: Any = None, *weightings: Spec | None) -> Spec:
        """Check that weights and masks cover leading axes of the items."""
        if prediction.dtype.kind != "f":
            raise UsageError(f"expects a floating-point prediction, but got {prediction.dtype}.")
        items = self.items(prediction, target)
        for name, spec in zip(("weights", "a mask"), weightings, strict=False):
            if spec is not None and spec.shape != items[: spec.ndim]:
                allowed = " or ".join(str(items[: axes + 1]) for axes in range(len(items)))
                raise UsageError(f"expects {name} of shape {allowed}, but got {spec.shape}.")
        return prediction.with_shape(2)

    def scratch(self, site: Site) -> dict[str, Scratch]:
        """Ask for the items' losses and weights, and for a target that is safe to compute on."""
        prediction, target = site.inputs[:2]
        items = self.items(prediction, target)
        requests = {"losses": Scratch(items, "forward"), "weights": Scratch(items)}
        if any(spec is not None for spec in site.inputs[2:]):
            requests["ignored"] = Scratch(items, dtype=bool)
        if target is not None:
            # Reshaping here is what stops (N,) from broadcasting against (N, 1).
            shapes = [
                shape for shape in (items, prediction.shape) if Spec(shape, "f").size == target.size
            ]
            ids = target.dtype.kind != "f" and items != prediction.shape
            shape = shapes[0] if shapes and ids else (shapes or [target.shape])[-1]
            requests["target"] = Scratch(shape, dtype="int64" if ids and shape == items else None)
        return requests

    def weigh(self, call: Call, weights: Array) -> None:
        """Fill `weights` with the product of the caller's weights and mask, for each item."""
        weights.fill(1)
        for weighting in call.inputs[2:]:
            if weighting is not None:
                check_weights(weighting)
                weights *= _leading(weighting, weights)

    def forward(self, call: Call) -> None:
        """Weigh and add up the items."""
        xp, scratch = call.xp, call.scratch
        losses, weights, ignored = scratch["losses"], scratch["weights"], scratch.get("ignored")
        target: Any = scratch.get("target")
        self.weigh(call, weights)
        if target is not None:
            target[...] = call.inputs[1].reshape(target.shape)
        if ignored is not None:
            xp.equal(weights, 0, out=ignored)
            if target is not None:
                xp.copyto(target, 0, where=_leading(ignored, target))
        self.measure(call, target, losses, weights)
        losses *= weights
        if ignored is not None:
            xp.copyto(losses, 0, where=ignored)
        call.output[0] = losses.sum(dtype="float64")
        call.output[1] = weights.sum(dtype="float64")

    def backward(self, call: Call) -> None:
        """Weigh the items' derivatives."""
        gradient, scratch = call.input_gradient, call.scratch
        assert gradient is not None
        target: Any = scratch.get("target")
        self.differentiate(call, target, gradient)
        scratch["weights"] *= call.output_gradient[0]
        gradient *= _leading(scratch["weights"], gradient)
        if "ignored" in scratch:
            call.xp.copyto(gradient, 0, where=_leading(scratch["ignored"], gradient))


def check_weights(weights: Array) -> None:
    """Refuse a loss's weights or mask with an element that is negative or NaN."""
    if not isinstance(weights, Symbolic) and not bool(weights.min() >= 0):
        raise UsageError("expects weights and masks of 0 or more, but got less or NaN.")


def _leading(array: Array, like: Array) -> Array:
    """Line `array` up with the leading axes of `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))
