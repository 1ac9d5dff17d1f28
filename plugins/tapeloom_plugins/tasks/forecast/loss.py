"""The quantile, or pinball, loss (Koenker and Bassett, 1978)."""

import attrs

import tapeloom as tl


@attrs.frozen
class Quantile(tl.Loss):
    """The pinball loss, which is least when the prediction y is the `level` quantile of t.

    It is level·(t - y) where y < t, and (1 - level)·(y - t) elsewhere.
    """

    level: tl.Fraction = 0.5

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        call.xp.subtract(call.input, target, out=losses)
        losses *= (losses > 0).astype(losses.dtype) - self.level

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        gradient[...] = call.input > target
        gradient -= self.level
