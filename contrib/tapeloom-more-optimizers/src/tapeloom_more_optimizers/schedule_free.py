"""Schedule-Free AdamW (Defazio and others, 2024)."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class ScheduleFreeAdamW(tl.Optimizer):
    """AdamW with an average in place of momentum and of a decaying rate.

    z takes the steps, x is an average of z, and gradients are taken at y = (1 - β₁)z + β₁x.
    The live weights are y, and the weights for use are x. With v Adam's mean square:

    rate = lr·min(1, t / `warmup_steps`), z ← z - rate·(g / (√(v / (1 - β₂ᵗ)) + eps) + decay·y),
    x ← x + c·(z - x), where c is this step's share of the sum of rate² so far.
    """

    lr: tl.NonNegative[float] = 0.0025
    betas: tuple[tl.Fraction, tl.Fraction] = (0.9, 0.999)
    eps: tl.Positive[float] = 1e-8
    weight_decay: tl.NonNegative[float] = 0.0
    warmup_steps: tl.NonNegative[int] = 0

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        state = {slot: xp.zeros_like(parameter) for slot in ("z", "x", "square")}
        return state | {"rate_squares": xp.zeros((), parameter.dtype)}

    def update(self, update: tl.Update) -> None:
        y, z, x = update.parameter, update.state["z"], update.state["x"]
        square, rate_squares = update.state["square"], update.state["rate_squares"]
        if update.count == 1:  # Weights may have been loaded since `start`.
            z[...] = x[...] = y
        first, second = self.betas
        rate = update.lr * min(1, update.count / max(1, self.warmup_steps))
        square += (1 - second) * (update.gradient**2 - square)
        root = update.xp.sqrt(square / (1 - second**update.count))
        z -= rate * (update.gradient / (root + self.eps) + self.weight_decay * y)
        rate_squares += rate**2
        if rate_squares:
            x += rate**2 / rate_squares * (z - x)
        y[...] = z + first * (x - z)

    def follow_weights(self, update: tl.Update, before: tl.Array) -> None:
        for slot in ("z", "x"):
            update.xp.copyto(update.state[slot], update.parameter, where=update.parameter != before)

    def for_use(self, update: tl.Update) -> tl.Array:
        return update.state["x"]
