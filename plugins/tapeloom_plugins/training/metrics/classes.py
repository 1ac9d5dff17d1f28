"""Metrics for classes that are not balanced. Each comes from counts over all of the data."""

from typing import Any, ClassVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.training.metrics.figures import alike, class_ids

_SCORE_BINS = 2**14


@attrs.frozen
class ClassMetric(tl.Metric):
    """A figure for each class against the rest, as their plain mean. One logit is class 1's.

    Attributes:
        of: Give the figure of this class alone.
        multilabel: Each logit is a question of its own, with a target of 0 or 1. Binary
            cross-entropy implies it.
    """

    of: tl.NonNegative[int] | None = None
    multilabel: bool = attrs.field(default=False, kw_only=True)

    logits = "either"

    @property
    def label(self) -> str:
        name = type(self).__name__.lower()
        return name if self.of is None else f"class_{self.of}_{name}"

    def for_sigmoids(self) -> tl.Metric:
        return attrs.evolve(self, multilabel=True)

    def _is_exclusive(self, prediction: tl.Array) -> bool:
        """Whether the logits on the last axis compete for one answer."""
        return prediction.ndim > 1 and prediction.shape[-1] > 1 and not self.multilabel

    def _truths(self, xp: Any, prediction: tl.Array, target: tl.Array) -> Any:
        """Return whether each item is of each class, with the classes on the last axis."""
        has_ids = self.multilabel and target.size != prediction.size
        if not (self._is_exclusive(prediction) or has_ids):
            return _with_classes(alike(prediction, target) > 0.5)
        if target.shape == prediction.shape and ((target > 0.5).sum(-1) > 1).any():
            raise tl.UsageError(
                f"{type(self).__name__} got an item with several classes. Give it multilabel=True."
            )
        return class_ids(prediction, target)[..., None] == xp.arange(prediction.shape[-1])

    def _mean(self, figures: tl.Array, counted: tl.Array) -> float:
        """Return the chosen class's figure, or the mean of those that are `counted`."""
        if self.of is not None and self.of >= max(len(figures), 2):
            raise tl.UsageError(f"There is no class {self.of} among {len(figures)} logits.")
        if self.of is not None and len(figures) > 1:
            return float(figures[self.of])
        if self.of == 0:
            raise tl.UsageError("A single logit is that of class 1. Leave out `of`.")
        return float(figures[counted].mean() if counted.any() else figures[0])


def _with_classes(x: tl.Array) -> tl.Array:
    return x[:, None] if x.ndim == 1 else x


@attrs.frozen
class _FromCounts(ClassMetric):
    """Hits over a mix of predictions and true items. A class that has neither is left out."""

    _true_share: ClassVar[float]
    """The share of true items in the mix."""

    def bins(self, prediction: tl.Shape) -> tl.Shape:
        return (prediction[-1] if len(prediction) > 1 else 1, 4)

    def measure(self, xp: Any, prediction: tl.Array, target: tl.Array) -> Any:
        truths = self._truths(xp, prediction, target)
        classes, said = xp.arange(truths.shape[-1]), _with_classes(prediction > 0)
        if self._is_exclusive(prediction):
            said = prediction.argmax(-1)[..., None] == classes
        return 4 * classes + 2 * truths + said

    def finish(self, mean: Any) -> float:
        _, false_alarms, misses, hits = mean.T
        share = hits + (1 - self._true_share) * false_alarms + self._true_share * misses
        return self._mean(hits / np.where(share, share, 1), hits + false_alarms + misses > 0)


@attrs.frozen
class Precision(_FromCounts):
    """The share of a class's predictions that are right, or 0 if it has none."""

    _true_share = 0.0


@attrs.frozen
class Recall(_FromCounts):
    """The share of a class's items that are found, or 0 if it has none."""

    _true_share = 1.0


@attrs.frozen
class F1(_FromCounts):
    """The harmonic mean of a class's precision and recall."""

    _true_share = 0.5


@attrs.frozen
class AUC(ClassMetric):
    """The area under the ROC curve: the chance that an item of a class outscores one that is not.

    So that memory does not grow with the data, close log-odds may count as ties: within 0.0002
    around 0, 0.15% at 10 and 1% at 10,000. A class that all items have, or none, is left out.
    """

    def bins(self, prediction: tl.Shape) -> tl.Shape:
        return (prediction[-1] if len(prediction) > 1 else 1, 2, _SCORE_BINS)

    def measure(self, xp: Any, prediction: tl.Array, target: tl.Array) -> Any:
        truths, odds = self._truths(xp, prediction, target), _with_classes(prediction)
        odds = xp.clip(xp.nan_to_num(odds.astype("float64")), -1e30, 1e30)
        if self._is_exclusive(prediction):
            odds = odds - odds.max(-1, keepdims=True)
            powers, is_top = xp.exp(odds), odds.argmax(-1)[..., None] == xp.arange(odds.shape[-1])
            # The others' sum is taken apart from the largest, which would drown it.
            lesser = xp.where(is_top, 0, powers)
            others = lesser.sum(-1, keepdims=True) - lesser + ~is_top
            odds = odds - xp.log(xp.maximum(others, 1e-300))
        spread = xp.arcsinh(4 * odds)  # Squashed twice, so that scores of any size get a bin.
        places = xp.floor((spread / xp.hypot(spread, 5) + 1) * (_SCORE_BINS / 2))
        places = xp.clip(places, 0, _SCORE_BINS - 1).astype("int64")
        return (2 * xp.arange(truths.shape[-1]) + truths) * _SCORE_BINS + places

    def finish(self, mean: Any) -> float:
        others, own = mean[:, 0], mean[:, 1]
        pairs = others.sum(1) * own.sum(1)
        wins = (own * (others.cumsum(1) - others / 2)).sum(1)
        return self._mean(wins / np.where(pairs, pairs, np.nan), pairs > 0)
