"""Adagrad (Duchi, Hazan and Singer, 2011), as recur has it."""

from types import ModuleType

import attrs

import tapeloom as tl


@attrs.frozen
class RecurAdagrad(tl.Optimizer):
    """s ← s + g², and w ← w - lr·g / √(`ballast` + s)."""

    ballast: tl.Positive[float] = 200.0

    elementwise = True

    def start(self, xp: ModuleType, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"squares": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        gradient, squares = update.gradient, update.state["squares"]
        squares += gradient * gradient
        gradient /= update.xp.sqrt(squares + self.ballast)
        gradient *= update.lr
        update.parameter -= gradient
