"""Connectionist temporal classification (Graves, Fernández, Gomez and Schmidhuber, 2006).

An *alignment* gives each frame a class. It spells the labels that are left once repeats are merged
and blanks removed. It moves through *states*: the labels, with a blank before, between and after.
"""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom_plugins.training.losses.chains import ChainLoss, fold
from tapeloom_plugins.training.losses.ctc_decoding import best_path, prefix_search
from tapeloom_plugins.training.losses.sequences import first_row, log_sum_exp, real_steps

_PADDING = -1


@attrs.frozen
class CTC(ChainLoss):
    """The loss for labels whose timing is unknown: -ln Σ P(alignment), over all that spell them.

    The prediction is logits or a softmax, (batch, time, classes). Targets are
    (batch, labels), padded with -1. An item is a row, so weights are (batch,). A mask of shape
    (batch, time) marks the real frames, and a row that has none counts for nothing.

    Attributes:
        blank: The class that stands for no label.
    """

    blank: tl.NonNegative[int] = 0

    logits = "softmax"
    target_padding = _PADDING
    _impossible = "has no alignment for row {row}: each meets a logit of -inf."
    _free_axes = (2, 2, 1, 1)

    def decode(
        self,
        logits: ArrayLike | Sequence[ArrayLike],
        mask: ArrayLike | None = None,
        *,
        beam: int | None = None,
    ) -> list[list[int]]:
        """Return each row's labels.

        Args:
            logits: (batch, time, classes), or a list of (time, classes). Probabilities will do.
            mask: (batch, time), false at padding.
            beam: How many prefixes to keep in a search for the likeliest labels. Without it,
                each frame takes its likeliest class.
        """
        if beam is not None and (not isinstance(beam, int | np.integer) or beam < 1):
            raise tl.UsageError(f"decode expects a whole beam of 1 or more, but got {beam!r}.")
        rows = real_steps(logits, mask, ("time", "classes"))
        if any(row.shape[1] <= self.blank for row in rows):
            raise tl.UsageError(f"decode got too few classes for a blank of {self.blank}.")
        if beam is None:
            return [best_path(row, self.blank) for row in rows]
        return [prefix_search(_as_logits(row), self.blank, beam) for row in rows]

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        if prediction.ndim != 3 or prediction.shape[2] <= self.blank:
            raise tl.UsageError(
                f"expects logits of shape (batch, time, classes) that include the blank, class "
                f"{self.blank}, but got {prediction.shape}."
            )
        whole = target.dtype.kind in "iu" or not target.size
        if not whole or target.ndim != 2 or target.shape[0] != prediction.shape[0]:
            raise tl.UsageError(
                f"expects integer targets of shape ({prediction.shape[0]}, labels), padded with "
                f"-1, but got {target.dtype} of shape {target.shape}."
            )
        return prediction.shape[:1]

    def output(
        self, prediction: tl.Spec, target: Any = None, *weightings: tl.Spec | None
    ) -> tl.Spec:
        output = super().output(prediction, target, *weightings[:1])
        for mask in weightings[1:]:
            if mask is not None and mask.shape != prediction.shape[: min(mask.ndim, 2)]:
                raise tl.UsageError(
                    f"expects a mask of the frames, of shape {prediction.shape[:2]}, "
                    f"but got {mask.shape}."
                )
        return output

    def _tables(self, prediction: tl.Spec, target: tl.Spec) -> dict[str, tl.Spec]:
        # Spare states come after the end. They let label sequences of like lengths share code.
        batch, states = target.shape[0], 2 * target.shape[1] + 1
        grain = max(16, 2 ** (states.bit_length() - 3)) if isinstance(states, int) else 1
        return {
            "real": tl.Spec(prediction.shape[:2], bool),
            "classes": tl.Spec((batch, -(-states // grain) * grain), "int64"),
            "last state": tl.Spec((batch,), "int64"),
        }

    def _read(self, call: tl.Call, weights: tl.Array, *tables: tl.Array) -> None:
        xp, (real, classes, last), mask = call.xp, tables, (*call.inputs, None, None)[3]
        by_frame = mask is not None and mask.ndim == 2
        self.weigh(attrs.evolve(call, inputs=call.inputs[:3]) if by_frame else call, weights)
        real[...] = weights[:, None] > 0
        if mask is not None and by_frame:
            if not bool(((mask == 0) | (mask == 1)).all()):
                raise tl.UsageError("expects a mask of 0s and 1s. Give weights for whole rows.")
            real &= mask != 0
            weights *= real.any(axis=1)
        labels = xp.where(weights[:, None] > 0, call.inputs[1].astype("int64"), _PADDING)
        self._check_labels(labels, real.sum(axis=1), call.site.inputs[0].shape[2])
        classes[...], last[...] = self.blank, 2 * (labels != _PADDING).sum(axis=1)
        classes[:, 1 : 2 * labels.shape[1] : 2] = xp.where(labels == _PADDING, self.blank, labels)

    def _row_losses(self, xp: Any, prediction: tl.Array, *tables: tl.Array) -> tl.Array:
        (real, classes, last), states = tables, np.arange(tables[1].shape[1])
        # A state may jump the one before it if that is a blank between two labels that differ.
        skips = xp.where(classes != xp.pad(classes[:, :-2], ((0, 0), (2, 0))), 0, -np.inf)

        def step(reached: tl.Array, logits: tl.Array) -> list[tl.Array]:
            """`reached` is ln P(the frames so far end in each state)."""
            emitted = xp.take_along_axis(logits, classes, 1) - log_sum_exp(xp, logits, 1)[:, None]
            earlier = xp.pad(reached, ((0, 0), (2, 0)), constant_values=-np.inf)
            ways = reached, earlier[:, 1:-1], earlier[:, :-2] + skips
            top = tl.stop_gradient(functools.reduce(xp.maximum, ways, np.finfo(np.float32).min))
            shares = sum(xp.exp((way - top).astype(logits.dtype)) for way in ways)
            return [top + (xp.log(shares) + emitted)]

        # A sum over thousands of frames leaves float32 too few digits for the gradient.
        start = xp.zeros(classes.shape, "float64") + np.where(states == 0, 0, -np.inf)
        (reached,) = fold(step, [start], real, prediction)
        ends = (last[:, None] == states) | (last[:, None] == states + 1)
        return -log_sum_exp(xp, xp.where(ends, reached, -np.inf), 1)

    def _check_labels(self, labels: tl.Array, frames: tl.Array, classes: int) -> None:
        given = labels != _PADDING
        wrong = (labels < _PADDING) | (labels >= classes) | (labels == self.blank)
        if (row := first_row(wrong)) is not None:
            raise tl.UsageError(
                f"expects labels from 0 to {classes - 1} other than the blank, {self.blank}, but "
                f"row {row} has {int(labels[row][wrong[row]][0])}. Pad with -1."
            )
        if (row := first_row(given[:, 1:] & ~given[:, :-1])) is not None:
            raise tl.UsageError(f"expects padding at the end, but row {row} has a label after -1.")
        repeats = (given[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(axis=1)
        needed = given.sum(axis=1) + repeats
        if (row := first_row(needed > frames)) is not None:
            raise tl.UsageError(
                f"has no alignment for row {row}: its labels need {int(needed[row])} frames, one "
                f"each and a blank between repeats, but it has {int(frames[row])}. Leave the row "
                "out, or make the model give more frames."
            )


def _as_logits(row: tl.Array) -> tl.Array:
    """Return the logarithms of a row whose frames are probabilities, and any other as it is."""
    if (row < 0).any() or not np.allclose(row.sum(axis=1), 1, atol=1e-4):
        return row
    with np.errstate(divide="ignore"):
        return np.log(row)
