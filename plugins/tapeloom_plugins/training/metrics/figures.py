"""The metrics. Those for classes take logits, and targets that are ids or probabilities."""

import math
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.internal import ArrayModule


def class_ids(prediction: tl.Array, target: tl.Array) -> tl.Array:
    """Return each item's class, from ids or probabilities."""
    if target.shape == prediction.shape:
        return target.argmax(axis=-1)  # type: ignore[no-any-return]
    if target.size * prediction.shape[-1] != prediction.size or target.dtype.kind == "f":
        raise tl.UsageError(
            f"A class metric expects integer targets of shape {prediction.shape[:-1]}, "
            f"but got {target.dtype} of shape {target.shape}."
        )
    return target.reshape(prediction.shape[:-1]).astype("int64")


def _chosen(xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> tl.Array:
    """Return the logit of each item's class. Masked items may hold any id."""
    ids = xp.clip(class_ids(prediction, target), 0, prediction.shape[-1] - 1)
    return xp.take_along_axis(prediction, ids[..., None], axis=-1)


def alike(prediction: tl.Array, target: tl.Array) -> tl.Array:
    """Return a target in the prediction's shape."""
    if target.size != prediction.size:
        raise tl.UsageError(
            f"A metric expects targets of shape {prediction.shape}, but got {target.shape}."
        )
    return target.reshape(prediction.shape)


@attrs.frozen
class BinaryAccuracy(tl.Metric):
    """The share of logits whose sign agrees with a target of 0 or 1."""

    logits = "sigmoid"

    def measure(self, xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> Any:
        return (prediction > 0) == (alike(prediction, target) > 0.5)


@attrs.frozen
class Accuracy(tl.Metric):
    """The share of items whose class has the largest logit. With one logit, its sign decides."""

    logits = "either"

    def measure(self, xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> Any:
        if prediction.ndim == 1 or prediction.shape[-1] == 1:
            return BinaryAccuracy().measure(xp, prediction, target)
        return prediction.argmax(axis=-1) == class_ids(prediction, target)


@attrs.frozen
class TopKAccuracy(tl.Metric):
    """The share of items whose class is among the `k` largest logits. Ties count against it."""

    logits = "either"

    k: tl.Positive[int] = 5

    @property
    def label(self) -> str:
        return f"top_{self.k}_accuracy"

    def measure(self, xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> Any:
        return (prediction >= _chosen(xp, prediction, target)).sum(axis=-1) <= self.k


@attrs.frozen
class Perplexity(tl.Metric):
    """exp of the mean cross-entropy."""

    logits = "softmax"

    def measure(self, xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> Any:
        shifted = prediction - prediction.max(axis=-1, keepdims=True)
        if target.shape == prediction.shape:
            chosen = xp.where(target == 0, 0, target * shifted).sum(axis=-1)
        else:
            chosen = _chosen(xp, shifted, target)[..., 0]
        return xp.log(xp.exp(shifted).sum(axis=-1)) - chosen

    def finish(self, mean: float) -> float:
        return math.inf if mean > 700 else math.exp(mean)


@attrs.frozen
class MAE(tl.Metric):
    """The mean of |y - t|."""

    def measure(self, xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> tl.Array:
        return xp.abs(prediction - alike(prediction, target))


@attrs.frozen
class MSE(tl.Metric):
    """The mean of (y - t)²."""

    def measure(self, xp: ArrayModule, prediction: tl.Array, target: tl.Array) -> Any:
        return (prediction - alike(prediction, target)) ** 2


@attrs.frozen
class RMSE(MSE):
    """The square root of the mean of (y - t)²."""

    def finish(self, mean: float) -> float:
        return math.sqrt(mean)
