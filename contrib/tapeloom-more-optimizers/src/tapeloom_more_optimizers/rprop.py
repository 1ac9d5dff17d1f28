"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class Rprop(tl.Optimizer):
    """Each weight has a step size, from `lr`, that grows until its gradient changes sign."""

    lr: tl.NonNegative[float] = 1e-2
    etas: tuple[tl.Fraction, tl.Positive[float]] = (0.5, 1.2)
    step_sizes: tuple[tl.NonNegative[float], tl.Positive[float]] = (1e-6, 50.0)

    elementwise = True

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"sign": xp.zeros_like(parameter), "size": xp.full_like(parameter, self.lr)}

    def update(self, update: tl.Update) -> None:
        xp, sign, size = update.xp, update.state["sign"], update.state["size"]
        agreement = xp.sign(update.gradient) * sign
        size *= xp.where(agreement < 0, self.etas[0], xp.where(agreement > 0, self.etas[1], 1))
        xp.clip(size, *self.step_sizes, out=size)
        sign[...] = xp.where(agreement < 0, 0, xp.sign(update.gradient))
        if self.lr:  # The sizes already hold `lr`, so only the schedule's factor is left to apply.
            update.parameter -= update.lr / self.lr * size * sign
