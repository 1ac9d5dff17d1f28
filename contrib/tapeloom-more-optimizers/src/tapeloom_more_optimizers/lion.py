"""Lion (Chen and others, 2023)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class Lion(tl.Optimizer):
    """w ← w - lr·(sign(β₁m + (1 - β₁)g) + weight_decay·w), and then m ← β₂m + (1 - β₂)g."""

    lr: tl.NonNegative[float] = 1e-4
    betas: tuple[tl.Fraction, tl.Fraction] = (0.9, 0.99)
    weight_decay: tl.NonNegative[float] = 0.0

    elementwise = True

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"mean": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        mean, (first, second) = update.state["mean"], self.betas
        direction = update.xp.sign(first * mean + (1 - first) * update.gradient)
        update.parameter -= update.lr * (direction + self.weight_decay * update.parameter)
        mean += (1 - second) * (update.gradient - mean)
