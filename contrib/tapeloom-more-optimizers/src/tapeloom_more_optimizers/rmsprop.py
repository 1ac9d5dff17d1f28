"""RMSprop (Tieleman and Hinton, 2012)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class RMSprop(tl.Optimizer):
    """b ← momentum·b + g/(√v + eps), w ← w - lr·b, where v is g's mean square or variance."""

    lr: tl.NonNegative[float] = 1e-2
    alpha: tl.Fraction = 0.99
    eps: tl.Positive[float] = 1e-8
    weight_decay: tl.NonNegative[float] = 0.0
    momentum: tl.Fraction = 0.0
    centered: bool = False

    elementwise = True

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {slot: xp.zeros_like(parameter) for slot in ("mean", "square", "velocity")}

    def update(self, update: tl.Update) -> None:
        mean, square, velocity = (update.state[slot] for slot in ("mean", "square", "velocity"))
        gradient = update.gradient + self.weight_decay * update.parameter
        mean += (1 - self.alpha) * (gradient - mean)
        square += (1 - self.alpha) * (gradient * gradient - square)
        spread = update.xp.maximum(square - mean * mean, 0) if self.centered else square
        velocity[...] = self.momentum * velocity + gradient / (update.xp.sqrt(spread) + self.eps)
        update.parameter -= update.lr * velocity
