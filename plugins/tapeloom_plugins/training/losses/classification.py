"""Losses on logits."""

import attrs

import tapeloom as tl
from tapeloom.extend import Symbolic


@attrs.frozen
class CrossEntropy(tl.Loss):
    """The loss for choosing one of several classes, from logits y.

    It is -Σ t·ln softmax(y) over the last axis, where t is class ids or probabilities.

    Attributes:
        class_weights: An item's weight is multiplied by that of its class, or by their mean
            under its probabilities.
        label_smoothing: The share of t that is spread evenly over all classes. An item keeps the
            weight that it has without smoothing.
    """

    logits = "softmax"

    class_weights: tuple[tl.NonNegative[float], ...] | None = None
    label_smoothing: tl.Fraction = attrs.field(default=0.0, kw_only=True)

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        if prediction.ndim < 1 or prediction.shape[-1] < 2:
            raise tl.UsageError(
                f"expects logits for two or more classes, but got shape {prediction.shape}. "
                "For one logit, use binary_cross_entropy."
            )
        items, classes = prediction.shape[:-1], prediction.shape[-1]
        ids = target.dtype.kind != "f" and target.shape in (items, (*items, 1))
        if not ids and target.shape != prediction.shape:
            raise tl.UsageError(
                f"expects integer class ids of shape {items} or probabilities of shape "
                f"{prediction.shape}, but got {target.dtype} of shape {target.shape}."
            )
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise tl.UsageError(
                f"has {len(self.class_weights)} class weights for {classes} classes."
            )
        return items

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        logits = site.inputs[0].shape
        return super().scratch(site) | {
            "exponentials": tl.Scratch(logits),
            "sums": tl.Scratch((*logits[:-1], 1)),
        }

    def check_ids(self, ids: tl.Array, classes: int) -> None:
        """Refuse an id that has no logit."""
        low, high = int(ids.min()), int(ids.max())
        if low < 0 or high >= classes:
            raise tl.UsageError(
                f"expects class ids from 0 to {classes - 1}, but got {low if low < 0 else high}. "
                "Number the classes from 0, and leave items out with a mask."
            )

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        xp, logits = call.xp, call.input
        shifted, sums = call.scratch["exponentials"], call.scratch["sums"]
        xp.subtract(logits, logits.max(axis=-1, keepdims=True, out=sums), out=shifted)
        if self.class_weights is not None and "class_weights" not in call.scratch:
            # Kept with the call and outside the arena, so that it reaches a device only once.
            call.scratch["class_weights"] = xp.asarray(self.class_weights, logits.dtype)
        factors = call.scratch.get("class_weights")
        if target.dtype.kind == "f":
            if not isinstance(target, Symbolic) and bool(target.min() < 0):
                raise tl.UsageError(f"expects probabilities, but got {float(target.min())}.")
            mass = target.sum(axis=-1)
            # Where the target is 0 the logit may be -inf, and 0·∞ must count as 0.
            chosen = xp.where(target == 0, 0, target * shifted).sum(axis=-1)
            weights *= 1 if factors is None else (target * factors).sum(axis=-1)
        else:
            mass, chosen = 1, self._chosen(call, shifted, target)
            weights *= 1 if factors is None else xp.take(factors, target)
        if self.label_smoothing:
            chosen = chosen + self.label_smoothing * (mass * shifted.mean(axis=-1) - chosen)
        xp.exp(shifted, out=shifted).sum(axis=-1, keepdims=True, out=sums)
        losses[...] = mass * xp.log(sums[..., 0]) - chosen

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        call.xp.divide(call.scratch["exponentials"], call.scratch["sums"], out=gradient)
        if self.label_smoothing:
            gradient -= self.label_smoothing / gradient.shape[-1]
        kept = 1 - self.label_smoothing
        if target.dtype.kind == "f":
            gradient *= target.sum(axis=-1, keepdims=True)
            gradient -= kept * target
        else:
            gradient.reshape(-1)[self._positions(call, target)] -= kept

    def _chosen(self, call: tl.Call, logits: tl.Array, ids: tl.Array) -> tl.Array:
        """Return each item's logit for its class."""
        if isinstance(ids, Symbolic):  # A gather refuses an id past the end, but not one below 0.
            ids = call.xp.where(ids < 0, logits.shape[-1], ids)
            return call.xp.take_along_axis(logits, ids[..., None], -1)[..., 0]
        self.check_ids(ids, logits.shape[-1])
        return logits.reshape(-1)[self._positions(call, ids)]

    def _positions(self, call: tl.Call, ids: tl.Array) -> tl.Array:
        """Return where each item's class is among the flattened logits."""
        starts: tl.Array = call.xp.arange(0, call.input.size, call.input.shape[-1])
        return starts.reshape(ids.shape) + ids


@attrs.frozen
class BinaryCrossEntropy(tl.Loss):
    """The loss for yes-or-no targets t, from 0 to 1, with one logit y for each.

    It is -t·ln sigmoid(y) - (1 - t)·ln sigmoid(-y).

    Attributes:
        class_weights: The weights of negative and of positive items.
        label_smoothing: The share of the way that t moves toward 1/2.
    """

    logits = "sigmoid"

    class_weights: tuple[tl.NonNegative[float], tl.NonNegative[float]] | None = None
    label_smoothing: tl.Fraction = attrs.field(default=0.0, kw_only=True)

    def check_targets(self, target: tl.Array) -> None:
        """Refuse a target that is no probability."""
        low, high = float(target.min()), float(target.max())
        if low < 0 or high > 1:
            raise tl.UsageError(f"expects targets from 0 to 1, but got {low if low < 0 else high}.")

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        xp, logits = call.xp, call.input
        if not isinstance(target, Symbolic):
            self.check_targets(target)
        xp.logaddexp(logits, 0, out=losses)
        losses -= logits * self._smoothed(target)
        if self.class_weights is not None:
            negative, positive = self.class_weights
            weights *= negative + (positive - negative) * target

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        tl.activations.Sigmoid().apply(call.xp, call.input, gradient)
        gradient -= self._smoothed(target)

    def _smoothed(self, target: tl.Array) -> tl.Array:
        return target + self.label_smoothing * (0.5 - target) if self.label_smoothing else target
