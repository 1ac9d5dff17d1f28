"""Losses on real values, element by element."""

import attrs

import tapeloom as tl


@attrs.frozen
class MSE(tl.Loss):
    """(y - t)²."""

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        call.xp.subtract(call.input, target, out=losses)
        losses *= losses

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        call.xp.subtract(call.input, target, out=gradient)
        gradient *= 2


@attrs.frozen
class MAE(tl.Loss):
    """|y - t|."""

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        call.xp.abs(call.xp.subtract(call.input, target, out=losses), out=losses)

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        call.xp.sign(call.xp.subtract(call.input, target, out=gradient), out=gradient)


@attrs.frozen
class Huber(tl.Loss):
    """A loss that is quadratic for small errors and linear for large ones, such as outliers.

    With e = |y - t|, it is e²/2 up to `delta`, and delta·(e - delta/2) beyond.
    """

    delta: tl.Positive[float] = 1.0

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        xp = call.xp
        xp.abs(xp.subtract(call.input, target, out=losses), out=losses)
        within = xp.minimum(losses, self.delta)
        losses -= within / 2
        losses *= within

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        call.xp.subtract(call.input, target, out=gradient)
        call.xp.clip(gradient, -self.delta, self.delta, out=gradient)


@attrs.frozen
class Value(tl.Loss):
    """The value itself, with no target: for a graph that computes its own loss."""

    needs_target = False

    def items(self, prediction: tl.Spec, target: tl.Spec) -> tl.Shape:
        return prediction.shape

    def measure(self, call: tl.Call, target: tl.Array, losses: tl.Array, weights: tl.Array) -> None:
        losses[...] = call.input

    def differentiate(self, call: tl.Call, target: tl.Array, gradient: tl.Array) -> None:
        gradient.fill(1)
