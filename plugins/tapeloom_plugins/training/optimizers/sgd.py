"""Stochastic gradient descent."""

from typing import Any, NamedTuple

import attrs

import tapeloom as tl
from tapeloom_plugins.training.optimizers.denormals import flush_now_and_then


class Mix(NamedTuple):
    """The factors on the gradient and on the velocity, whose sum is the direction of a step."""

    gradient: float
    velocity: float


@attrs.frozen
class SGD(tl.Optimizer):
    """Stochastic gradient descent, with optional momentum.

    With g the gradient plus `weight_decay`·w, the velocity is v ← momentum·v + g, and the step is w
    ← w - lr·d.

    The direction d is v by default, and g + momentum·v with `nesterov`. With a
    `momentum_weight` ω it is g + ω·(v - g), which is recur's weighted momentum.
    """

    momentum: tl.Fraction = 0.0
    weight_decay: tl.NonNegative[float] = 0.0
    nesterov: bool = False
    momentum_weight: tl.NonNegative[float] = 1.0

    elementwise = True

    def check(self) -> None:
        if self.nesterov and self.momentum_weight != 1:
            raise tl.UsageError("SGD takes nesterov or a momentum_weight, not both.")

    @property
    def mix(self) -> Mix:
        """How the direction of a step is made of the gradient g and the velocity v."""
        if self.nesterov:
            return Mix(1.0, self.momentum)
        return Mix(1 - self.momentum_weight, self.momentum_weight)

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        # Kept even at momentum 0, because a group's momentum can be raised during a run.
        return {"velocity": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        gradient, velocity = update.gradient, update.state["velocity"]
        if self.weight_decay:
            gradient += self.weight_decay * update.parameter
        if self.momentum:
            velocity *= self.momentum
            velocity += gradient
            of_gradient, of_velocity = self.mix
            gradient *= of_gradient
            gradient += of_velocity * velocity
            flush_now_and_then(update)
        gradient *= update.lr
        update.parameter -= gradient
