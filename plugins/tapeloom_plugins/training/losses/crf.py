"""The linear-chain conditional random field (Lafferty, McCallum and Pereira, 2001).

A *path* gives each step a tag. Its score is the sum of scores[step, previous tag, tag]. The last
index of those two axes is the *boundary*, which comes before the first tag and after the last.
"""

from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom_plugins.training.losses.sequences import first_row, log_sum_exp, real_steps

_BOUNDARY = -1


@attrs.frozen
class CRFScores(tl.Layer):
    """The last layer of a tagger that trains with the `CRF` loss. It holds the transitions.

    From each tag's score x, (batch, time, tags), it gives (batch, time, tags + 1, tags + 1):
    y[..., i, j] = transitions[i, j] + x[..., j], the score of tag j after tag i. The last row of
    `transitions` scores the first tag of a sequence, and its last column the last tag.
    """

    def output(self, x: tl.Spec) -> tl.Spec:
        if x.ndim != 3 or x.dtype.kind != "f":
            raise tl.UsageError(
                f"expects floats of shape (batch, time, tags), but got {x.dtype} of shape "
                f"{x.shape}."
            )
        return x.with_shape(*x.shape[:2], x.shape[2] + 1, x.shape[2] + 1)

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        return {"transitions": tl.Parameter((x.shape[2] + 1, x.shape[2] + 1))}

    def forward(self, call: tl.Call) -> None:
        with_boundary = call.xp.pad(call.input, ((0, 0), (0, 0), (0, 1)))
        call.output[...] = call.parameters["transitions"] + with_boundary[:, :, None]


@attrs.frozen
class CRF(tl.Loss):
    """The loss for tags that depend on their neighbours: ln Σ exp(a path's score) - the target's.

    The prediction comes from `tl.layers.CRFScores`, and the targets are tags, (batch, time). An
    item is a step, and has an equal share of its row's loss. The chain skips masked steps.
    """

    def decode(
        self, scores: ArrayLike | Sequence[ArrayLike], mask: ArrayLike | None = None
    ) -> list[list[int]]:
        """Return the tags of each row's best path, by the Viterbi algorithm.

        Args:
            scores: The output of `CRFScores`, as an array or a list of rows.
            mask: (batch, time), false at padding.
        """
        rows = real_steps(scores, mask, ("time", "tags + 1", "tags + 1"))
        return [_best_path(row, position) for position, row in enumerate(rows)]

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        shape = prediction.shape
        if len(shape) != 4 or shape[2] != shape[3] or shape[2] < 2 or not shape[1]:
            raise tl.UsageError(
                f"expects scores of shape (batch, time, tags + 1, tags + 1), but got {shape}. "
                "End the model with tl.layers.CRFScores(), which holds the transitions."
            )
        if target.dtype.kind == "f" or target.shape not in (shape[:2], (*shape[:2], 1)):
            raise tl.UsageError(
                f"expects integer tags of shape {shape[:2]}, but got {target.dtype} of shape "
                f"{target.shape}."
            )
        return shape[:2]

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        batch, time, states, _ = site.inputs[0].shape
        return super().scratch(site) | {
            "real": tl.Scratch((batch, time), dtype=bool),
            "previous": tl.Scratch((time + 1, batch), dtype="int64"),
            # A sum over thousands of steps leaves float32 too few digits for the gradient.
            "reached": tl.Scratch((time + 1, batch, states), dtype="float64"),
        }

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        xp, (batch, time, states, _) = call.xp, call.input.shape
        real, previous, reached = (call.scratch[name] for name in ("real", "previous", "reached"))
        real[...] = weights > 0
        _check_targets(target, weights, states - 1)

        # reached[t, row, j] is ln Σ exp(score) over the paths whose first t steps end in tag j.
        reached[...] = -np.inf
        reached[0, :, _BOUNDARY], previous[0] = 0, states - 1
        for step in range(time):
            moves = reached[step][..., None] + _moves(call, step)
            reached[step + 1, :, :_BOUNDARY] = log_sum_exp(xp, moves, 1)
            xp.copyto(reached[step + 1], reached[step], where=~real[:, step, None])
            previous[step + 1] = xp.where(real[:, step], target[:, step], previous[step])

        rows, (_, ends) = xp.arange(batch), _ends(call)
        taken = call.input[rows[:, None], xp.arange(time), previous[:-1].T, target]
        score = xp.where(real, taken, 0).sum(axis=1, dtype="float64") + ends[rows, previous[-1]]
        if (row := first_row(score == -np.inf)) is not None:
            raise tl.UsageError(f"got tags in row {row} that a score of -inf forbids.")
        total = log_sum_exp(xp, reached[-1] + ends, 1)
        losses[...] = ((total - score) / xp.maximum(real.sum(axis=1), 1))[:, None]

    # By hand, because a derived pass unrolls the steps: docs/sequence-losses.md has the cost.
    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        """Fill in the probability of each move, less 1 for those that the target makes."""
        xp, (batch, time) = call.xp, target.shape
        real, previous, reached = (call.scratch[name] for name in ("real", "previous", "reached"))
        rows, (last, ends) = xp.arange(batch), _ends(call)
        final = reached[-1] + ends
        shares = xp.exp(final - log_sum_exp(xp, final, 1)[:, None])  # Of each tag, at this step.
        gradient.fill(0)
        gradient[rows, last, :, _BOUNDARY] = shares
        gradient[rows, last, previous[-1], _BOUNDARY] -= 1
        for step in reversed(range(time)):
            arrived = reached[step + 1, :, None, :_BOUNDARY]
            usable = real[:, step, None, None] & (arrived > -np.inf)
            moves = reached[step][..., None] + _moves(call, step)
            moves = xp.exp(moves - xp.where(usable, arrived, np.inf)) * shares[:, None, :_BOUNDARY]
            gradient[:, step, :, :_BOUNDARY] = moves
            shares = xp.where(real[:, step, None], moves.sum(axis=2), shares)
        gradient[rows[:, None], xp.arange(time), previous[:-1].T, target] -= 1


def _moves(call: tl.Call, step: int) -> tl.Array:
    """Return one step's scores for moving to a tag, (batch, tags + 1, tags). Padding gives 0."""
    real = call.scratch["real"][:, step, None, None]
    moves: tl.Array = call.xp.where(real, call.input[:, step, :, :_BOUNDARY], 0)
    return moves


def _ends(call: tl.Call) -> tuple[tl.Array, tl.Array]:
    """Return each row's last real step, and the scores there for ending after each tag."""
    xp, real = call.xp, call.scratch["real"]
    last = (real * xp.arange(real.shape[1])).max(axis=1)
    ends = call.input[xp.arange(len(real)), last, :, _BOUNDARY]
    return last, xp.where(real.any(axis=1, keepdims=True), ends, 0)


def _check_targets(target: tl.Array, weights: tl.Array, tags: int) -> None:
    wrong = (target < 0) | (target >= tags)
    if (row := first_row(wrong)) is not None:
        raise tl.UsageError(
            f"expects tags from 0 to {tags - 1}, but row {row} has "
            f"{int(target[row][wrong[row]][0])}. Leave padding out with a mask."
        )
    if (row := first_row((weights > 0) & (weights < weights.max(axis=1)[:, None]))) is not None:
        raise tl.UsageError(
            f"scores whole sequences, but the steps of row {row} have different weights. "
            "Give one weight for each row."
        )


def _best_path(scores: tl.Array, row: int) -> list[int]:
    if not len(scores):
        return []
    best, sources = scores[0, _BOUNDARY, :_BOUNDARY], []
    for step in scores[1:, :_BOUNDARY, :_BOUNDARY]:
        moves = best[:, None] + step
        best = moves.max(axis=0)
        sources.append(moves.argmax(axis=0))
    best = best + scores[-1, :_BOUNDARY, _BOUNDARY]
    if best.max() == -np.inf:
        raise tl.UsageError(f"decode found no path for row {row}: each meets a score of -inf.")
    path = [int(best.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return path[::-1]
