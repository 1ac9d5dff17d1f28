"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class Adagrad(tl.Optimizer):
    """s ← s + g², w ← w - lr/(1 + (t - 1)·lr_decay) · g/(√s + eps)."""

    lr: tl.NonNegative[float] = 1e-2
    lr_decay: tl.NonNegative[float] = 0.0
    weight_decay: tl.NonNegative[float] = 0.0
    initial_accumulator_value: tl.NonNegative[float] = 0.0
    eps: tl.Positive[float] = 1e-10

    elementwise = True

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"sum": xp.full_like(parameter, self.initial_accumulator_value)}

    def update(self, update: tl.Update) -> None:
        gradient = update.gradient + self.weight_decay * update.parameter
        update.state["sum"] += gradient * gradient
        rate = update.lr / (1 + (update.count - 1) * self.lr_decay)
        update.parameter -= rate * gradient / (update.xp.sqrt(update.state["sum"]) + self.eps)
