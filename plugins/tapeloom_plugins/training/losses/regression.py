"""Losses on real values, element by element."""

import attrs

import tapeloom as tl


@attrs.frozen
class MSE(tl.Loss):
    """(y - t)²."""

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        losses[...] = (call.input - target) ** 2


@attrs.frozen
class MAE(tl.Loss):
    """|y - t|."""

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        losses[...] = abs(call.input - target)


@attrs.frozen
class Huber(tl.Loss):
    """A loss that is quadratic for small errors and linear for large ones, such as outliers.

    With e = |y - t|, it is e²/2 up to `delta`, and delta·(e - delta/2) beyond.
    """

    delta: tl.Positive[float] = 1.0

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        error = call.input - target
        within = call.xp.clip(error, -self.delta, self.delta)
        losses[...] = within * (error - within / 2)


@attrs.frozen
class Value(tl.Loss):
    """The value itself, with no target: for a graph that computes its own loss."""

    needs_target = False

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        return prediction.shape

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        losses[...] = call.input
