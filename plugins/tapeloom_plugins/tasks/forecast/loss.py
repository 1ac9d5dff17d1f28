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
        error = call.input - target
        losses[...] = error * ((error > 0).astype(error.dtype) - self.level)
