"""The linear-chain conditional random field (Lafferty, McCallum and Pereira, 2001).

A *path* gives each step a tag. Its score is the sum of scores[step, previous tag, tag]. The last
index of those two axes is the *boundary*, which comes before the first tag and after the last.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.extend import Node, Use
from tapeloom_plugins.formulas.replacing import named_after
from tapeloom_plugins.training.losses.chains import ChainLoss, fold
from tapeloom_plugins.training.losses.sequences import (
    finite_max,
    first_row,
    log_sum_exp,
    real_steps,
)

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
class CRF(ChainLoss):
    """The loss for tags that depend on their neighbours: ln Σ exp(a path's score) - the target's.

    The prediction comes from `tl.layers.CRFScores`, and the targets are tags, (batch, time). An
    item is a step, and has an equal share of its row's loss. The chain skips masked steps.
    """

    _impossible = "got tags in row {row} that a score of -inf forbids."
    _free_axes = (2, 2, 2, 0)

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

    def _tables(self, prediction: tl.Spec, target: tl.Spec) -> dict[str, tl.Spec]:
        steps = prediction.shape[:2]
        return {"real": tl.Spec(steps, bool), "tags": tl.Spec(steps, "int64")}

    def _read(self, call: tl.Call, weights: tl.Array, *tables: tl.Array) -> None:
        xp, (real, tags) = call.xp, tables
        self.weigh(call, steps := xp.empty(real.shape, weights.dtype))
        real[...], weights[...] = steps > 0, steps.sum(axis=1)
        tags[...] = xp.where(real, call.inputs[1].reshape(real.shape), 0)
        _check_targets(tags, steps, self._count_tags(call.site.inputs[0].shape))

    def _row_losses(self, xp: Any, prediction: tl.Array, *tables: tl.Array) -> tl.Array:
        (real, tags, *transitions), batch = tables, prediction.shape[0]
        boundary = self._count_tags(prediction.shape)

        def at(values: tl.Array, index: tl.Array) -> Any:
            return xp.take_along_axis(values.reshape(batch, -1), index[:, None], 1)[:, 0]

        def step(*given: tl.Array) -> list[tl.Array]:
            """`reached` + `excess` is ln Σ exp(score) up to each tag, less the target's score."""
            reached, excess, previous, ends, scores, tag = given
            moves = transitions[0] if transitions else scores
            reached = log_sum_exp(xp, reached[:, :, None] + moves[..., :_BOUNDARY], 1)
            if transitions:
                reached, taken = reached + scores, moves[previous, tag] + at(scores, tag)
            else:
                taken, ends = at(moves, previous * (boundary + 1) + tag), moves[..., _BOUNDARY]
            top = finite_max(xp, reached, 1)  # Taking it out leaves float32 its digits.
            reached = xp.pad(reached - top, ((0, 0), (0, 1)), constant_values=-np.inf)
            return [reached, excess + (top[:, 0] - taken), tag, ends]

        zeros = xp.zeros((batch, boundary + 1))
        first = zeros + xp.where(np.arange(boundary + 1) == boundary, 0, -np.inf)
        starts = first, xp.zeros(batch, "float64"), xp.full(batch, boundary), zeros
        reached, excess, last, ends = fold(step, starts, real, prediction, tags)
        if transitions:
            ends = xp.where(real.any(axis=1, keepdims=True), transitions[0][:, _BOUNDARY], 0)
        total = excess + log_sum_exp(xp, reached + ends, 1) - at(ends, last)
        is_forbidden = (excess == np.inf) | (at(ends, last) == -np.inf)
        losses: tl.Array = xp.where(is_forbidden, np.inf, total / xp.maximum(real.sum(axis=1), 1))
        return losses

    def _count_tags(self, shape: tl.Shape) -> int:
        return shape[2] - 1

    def rewired(self, node: Node, maker: Node | None) -> list[Node]:
        """Read the tags' scores and the transitions apart, so that their sums are never stored."""
        if type(self) is not CRF or maker is None or type(maker.layer) is not CRFScores:
            return [node]
        if (use := maker.parameters["transitions"]) != Use(use.name):
            return [node]
        # Named as parts of the layer, so that stopping its gradient stops theirs.
        scores, moves = (f"{maker.name} > {part}" for part in ("scores", "transitions"))
        apart = named_after(_OnParts, self)(reduction=self.reduction, scale=self.scale)
        return [
            Node(scores, tl.layers.Identity(), maker.inputs, (scores,)),
            Node(moves, tl.layers.Identity(), (use.name,), (moves,)),
            Node(node.name, apart, (scores, *node.inputs[1:]), node.outputs, {"moves": Use(moves)}),
        ]


@attrs.frozen
class _OnParts(CRF):
    """The loss on what `CRFScores` adds up: its input, and the transitions as a parameter."""

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        return super().items(CRFScores().output(prediction), target)

    def parameters(self, x: tl.Spec, *others: tl.Spec | None) -> dict[str, tl.Parameter]:
        return {"moves": CRFScores().parameters(x)["transitions"]}

    def _count_tags(self, shape: tl.Shape) -> int:
        return shape[2]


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
