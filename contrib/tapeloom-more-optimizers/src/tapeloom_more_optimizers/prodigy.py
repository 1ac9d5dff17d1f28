"""Prodigy (Mishchenko and Defazio, 2024)."""

from collections.abc import Sequence
from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class Prodigy(tl.Optimizer):
    """Adam that estimates its own step size d, from how far all the weights have moved.

    With β₃ = √β₂, w₀ the first weights, and sums over every parameter that Prodigy trains:

    r ← β₃r + (1 - β₃)·lr·d²·Σ g(w₀ - w), s ← β₃s + (1 - β₃)·lr·d²·g,
    m ← β₁m + (1 - β₁)dg, v ← β₂v + (1 - β₂)d²g², w ← w - lr·d·(m / (√v + d·eps) + decay·w),
    and for the next update d ← max(d, `d_coef`·r / Σ|s|).

    Attributes:
        lr: A factor on d, best left at 1.
        d0: The first estimate.
    """

    lr: tl.NonNegative[float] = 1.0
    betas: tuple[tl.Fraction, tl.Fraction] = (0.9, 0.999)
    eps: tl.Positive[float] = 1e-8
    weight_decay: tl.NonNegative[float] = 0.0
    d0: tl.Positive[float] = 1e-6
    d_coef: tl.Positive[float] = 1.0

    elementwise = True

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {slot: xp.zeros_like(parameter) for slot in ("origin", "s", "mean", "square")}

    def start_shared(self, xp: Any) -> dict[str, tl.Array]:
        return {"d": xp.full((), self.d0), "next_d": xp.full((), self.d0), "r": xp.zeros(())}

    def update_shared(self, shared: dict[str, tl.Array], updates: Sequence[tl.Update]) -> None:
        d, decay = float(shared["next_d"]), self.betas[1] ** 0.5
        r, total = decay * float(shared["r"]), 0.0
        for update in updates:
            origin, s = update.state["origin"], update.state["s"]
            if update.count == 1:  # Weights may have been loaded since `start`.
                origin[...] = update.parameter
            share = (1 - decay) * update.lr * d**2
            r += share * float((update.gradient * (origin - update.parameter)).sum())
            s *= decay
            s += share * update.gradient
            total += float(abs(s).sum())
        shared["d"][...], shared["r"][...] = d, r
        shared["next_d"][...] = max(d, self.d_coef * r / total) if total else d

    def update(self, update: tl.Update) -> None:
        mean, square = update.state["mean"], update.state["square"]
        d = update.shared["d"].astype(mean.dtype)
        scaled = d * update.gradient
        mean += (1 - self.betas[0]) * (scaled - mean)
        square += (1 - self.betas[1]) * (scaled**2 - square)
        direction = mean / (update.xp.sqrt(square) + d * self.eps)
        update.parameter -= update.lr * d * (direction + self.weight_decay * update.parameter)

    def follow_weights(self, update: tl.Update, before: tl.Array) -> None:
        update.state["origin"] += update.parameter - before  # Only its own steps are distance.
