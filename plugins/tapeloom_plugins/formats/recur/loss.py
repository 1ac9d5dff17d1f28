"""The loss of recur's multi-class text models."""

import attrs

import tapeloom as tl


@attrs.frozen
class RecurCrossEntropy(tl.Loss):
    """Cross-entropy within one of `classes` equal blocks of logits, each with its own softmax.

    A target is an index among all the logits, so it picks the block as well as the symbol.
    """

    classes: tl.Positive[int] = 1

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        if not prediction.ndim or prediction.shape[-1] % self.classes:
            raise tl.UsageError(
                f"expects {self.classes} equal blocks of logits, but got shape {prediction.shape}."
            )
        items = prediction.shape[:-1]
        if target.dtype.kind not in "iu" or target.shape not in (items, (*items, 1)):
            raise tl.UsageError(
                f"expects integer ids of shape {items}, but got {target.dtype} of shape "
                f"{target.shape}."
            )
        return items

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        low, high, count = int(target.min()), int(target.max()), call.input.shape[-1]
        if low < 0 or high >= count:
            raise tl.UsageError(
                f"expects ids from 0 to {count - 1}, but got {low if low < 0 else high}."
            )
        logarithms, rows, _, symbols = self._log_softmax(call, target)
        losses[...] = -logarithms[rows, symbols].reshape(losses.shape)

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        logarithms, rows, blocks, symbols = self._log_softmax(call, target)
        errors = call.xp.exp(logarithms)
        errors[rows, symbols] -= 1
        gradient.fill(0)
        gradient.reshape(len(rows), self.classes, -1)[rows, blocks] = errors

    def _log_softmax(
        self, call: tl.Call, target: tl.Array
    ) -> tuple[tl.Array, tl.Array, tl.Array, tl.Array]:
        """Return the log-softmax of each target's block, and its row, block and symbol."""
        xp, ids, size = call.xp, target.reshape(-1), call.input.shape[-1] // self.classes
        rows, blocks = xp.arange(ids.size), ids // size
        logits = call.input.reshape(ids.size, self.classes, size)[rows, blocks]
        logits -= logits.max(axis=1, keepdims=True)
        logits -= xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
        return logits, rows, blocks, ids % size
