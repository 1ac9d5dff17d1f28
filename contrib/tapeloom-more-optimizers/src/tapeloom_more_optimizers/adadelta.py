"""Adadelta (Zeiler, 2012)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class Adadelta(tl.Optimizer):
    """w ← w - lr·d, with d = g·√(u + eps)/√(v + eps), where v averages g² and u averages d²."""

    lr: tl.NonNegative[float] = 1.0
    rho: tl.Fraction = 0.9
    eps: tl.Positive[float] = 1e-6
    weight_decay: tl.NonNegative[float] = 0.0

    elementwise = True

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"square": xp.zeros_like(parameter), "square_step": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        square, square_step = update.state["square"], update.state["square_step"]
        gradient = update.gradient + self.weight_decay * update.parameter
        square += (1 - self.rho) * (gradient * gradient - square)
        step = gradient * update.xp.sqrt((square_step + self.eps) / (square + self.eps))
        square_step += (1 - self.rho) * (step * step - square_step)
        update.parameter -= update.lr * step
