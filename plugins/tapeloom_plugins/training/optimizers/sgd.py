"""Stochastic gradient descent."""

from typing import Any

import attrs

import tapeloom as tl
from tapeloom_plugins.training.optimizers.denormals import flush_now_and_then


@attrs.frozen
class SGD(tl.Optimizer):
    """Stochastic gradient descent, with optional momentum.

    With g the gradient plus `weight_decay`·w, the velocity is v ← momentum·v + g, and the step is w
    ← w - lr·d.

    The direction d is v by default, and g + momentum·v with `nesterov`. With a
    `momentum_weight` ω it is g + ω·(v - g), which is recur's weighted momentum.

    With a `soft_start` x, as in recur, the momentum after n updates is at most 1 - x/(n + 2x). It
    begins at ½, and has come half of the way to 1 after 2x updates.
    """

    momentum: tl.Fraction = 0.0
    weight_decay: tl.NonNegative[float] = 0.0
    nesterov: bool = False
    momentum_weight: tl.NonNegative[float] = 1.0
    soft_start: tl.NonNegative[float] = attrs.field(default=0.0, kw_only=True)

    elementwise = True

    def check(self) -> None:
        if self.nesterov and self.momentum_weight != 1:
            raise tl.UsageError("SGD takes nesterov or a momentum_weight, not both.")

    def _momentum_after(self, updates: int) -> float:
        if not self.soft_start:
            return self.momentum
        return min(self.momentum, 1 - self.soft_start / (updates + 2 * self.soft_start))

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        # Kept even at momentum 0, because a group's momentum can be raised during a run.
        return {"velocity": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        gradient, velocity = update.gradient, update.state["velocity"]
        if self.weight_decay:
            gradient += self.weight_decay * update.parameter
        if self.momentum:
            velocity *= self._momentum_after(update.count - 1)
            velocity += gradient
            if self.nesterov:  # It looks ahead, by the next update's momentum.
                gradient += self._momentum_after(update.count) * velocity
            else:
                gradient *= 1 - self.momentum_weight
                gradient += self.momentum_weight * velocity
            flush_now_and_then(update)
        gradient *= update.lr
        update.parameter -= gradient
