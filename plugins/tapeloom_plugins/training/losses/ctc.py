"""Connectionist temporal classification (Graves, Fernández, Gomez and Schmidhuber, 2006).

An *alignment* gives each frame a class. It spells the labels that are left once repeats are merged
and blanks removed. It moves through *states*: the labels, with a blank before, between and after.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.training.losses.ctc_decoding import best_path, prefix_search
from tapeloom_plugins.training.losses.sequences import first_row, log_sum_exp, real_steps

_PADDING = -1


@attrs.frozen
class CTC(tl.Loss):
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

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        (batch, time, classes), labels = site.inputs[0].shape, site.inputs[1].shape[1]
        return super().scratch(site) | {
            "target": tl.Scratch((batch, labels), dtype="int64"),
            "real": tl.Scratch((batch, time), dtype=bool),
            "log_probabilities": tl.Scratch((batch, time, classes)),
            # A sum over thousands of frames leaves float32 too few digits for the gradient.
            "reached": tl.Scratch((time + 1, batch, 2 * labels + 1), dtype="float64"),
            "likelihoods": tl.Scratch((batch,), dtype="float64"),
        }

    def weigh(self, call: tl.Call, weights: tl.Array) -> None:
        """Give each row its weight, and note which of the frames count."""
        real, mask = call.scratch["real"], (*call.inputs, None, None)[3]
        by_frame = mask is not None and mask.ndim == 2
        super().weigh(attrs.evolve(call, inputs=call.inputs[:3]) if by_frame else call, weights)
        real[...] = weights[:, None] > 0
        if mask is not None and by_frame:
            if not bool(((mask == 0) | (mask == 1)).all()):
                raise tl.UsageError("expects a mask of 0s and 1s. Give weights for whole rows.")
            real &= mask != 0
            weights *= real.any(axis=1)

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        xp, scratch = call.xp, call.scratch
        real, reached = scratch["real"], scratch["reached"]
        xp.copyto(target, _PADDING, where=weights[:, None] == 0)
        self._check_labels(target, real.sum(axis=1), call.input.shape[2])
        logits = xp.where(real[..., None], call.input, 0)
        scratch["log_probabilities"][...] = logits - log_sum_exp(xp, logits, 2)[..., None]
        lattice = self._lattice(call, target)

        # reached[t, row, s] is ln P(the first t frames end in state s).
        reached[0] = xp.where(xp.arange(reached.shape[2]) == 0, 0, -np.inf)
        for frame, emission in enumerate(lattice.emissions):
            arrived = _advance(xp, reached[frame], lattice.skips) + emission
            reached[frame + 1] = xp.where(real[:, frame, None], arrived, reached[frame])
        scratch["likelihoods"][...] = log_sum_exp(xp, reached[-1] + lattice.ends, 1)
        if (row := first_row(scratch["likelihoods"] == -np.inf)) is not None:
            raise tl.UsageError(f"has no alignment for row {row}: each meets a logit of -inf.")
        losses[...] = -scratch["likelihoods"]

    # By hand, because a derived pass unrolls the frames: docs/sequence-losses.md has the cost.
    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        """Fill in each class's probability, less the share of the alignments that use it there."""
        xp, scratch, lattice = call.xp, call.scratch, self._lattice(call, target)
        real, shares = scratch["real"], scratch["reached"][1:] - scratch["likelihoods"][:, None]
        remaining, skips = lattice.ends, lattice.skips[:, ::-1]
        for frame in reversed(range(len(shares))):
            shares[frame] += remaining
            onward = (remaining + lattice.emissions[frame])[:, ::-1]
            remaining = xp.where(
                real[:, frame, None], _advance(xp, onward, skips)[:, ::-1], remaining
            )
        uses = lattice.classes[..., None] == xp.arange(gradient.shape[2])
        used = xp.exp(shares).astype(gradient.dtype).swapaxes(0, 1) @ uses.astype(gradient.dtype)
        gradient[...] = xp.where(real[..., None], xp.exp(scratch["log_probabilities"]) - used, 0)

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

    def _lattice(self, call: tl.Call, labels: tl.Array) -> "_Lattice":
        xp, given = call.xp, labels != _PADDING
        classes = xp.full((len(labels), 2 * labels.shape[1] + 1), self.blank)
        classes[:, 1::2] = xp.where(given, labels, self.blank)
        emissions = xp.take_along_axis(call.scratch["log_probabilities"], classes[:, None], 2)
        to_last = 2 * given.sum(axis=1)[:, None] - xp.arange(classes.shape[1])
        return _Lattice(
            classes=classes,
            emissions=emissions.swapaxes(0, 1),
            skips=xp.where(classes[:, 2:] != classes[:, :-2], 0, -np.inf),
            ends=xp.where((to_last == 0) | (to_last == 1), 0, -np.inf),
        )


@attrs.frozen
class _Lattice(Picklable):
    """The states of a batch's alignments. What is allowed is 0, and what is not is -inf.

    Attributes:
        classes: (batch, states), each state's class.
        emissions: (time, batch, states), the log-probability of that class.
        skips: (batch, states - 2), whether a state may jump the next, a blank between two labels
            that differ.
        ends: (batch, states), whether an alignment may end there.
    """

    classes: tl.Array
    emissions: tl.Array
    skips: tl.Array
    ends: tl.Array


def _as_logits(row: tl.Array) -> tl.Array:
    """Return the logarithms of a row whose frames are probabilities, and any other as it is."""
    if (row < 0).any() or not np.allclose(row.sum(axis=1), 1, atol=1e-4):
        return row
    with np.errstate(divide="ignore"):
        return np.log(row)


def _advance(xp: Any, before: tl.Array, skips: tl.Array) -> tl.Array:
    """Return the log-probability of arriving in each state: by staying, a step or a skip."""
    after = before.copy()
    after[:, 1:] = xp.logaddexp(before[:, 1:], before[:, :-1])
    after[:, 3::2] = xp.logaddexp(after[:, 3::2], before[:, 1:-2:2] + skips[:, 1::2])
    return after
