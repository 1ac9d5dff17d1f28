"""Muon (Jordan and others, 2024)."""

import math
from typing import Any, Literal

import attrs

import tapeloom as tl


@attrs.frozen
class Muon(tl.Optimizer):
    """Momentum whose singular values are all brought near 1 before it is applied.

    A parameter counts as a matrix with one row for each entry of its first axis. Muon is meant
    for hidden matrices: give it to a plan's group, and leave the rest to AdamW.

    Attributes:
        ns_coefficients: The a, b and c of the Newton-Schulz step X ← aX + (bA + cA²)X, A = XXᵀ.
        ns_steps: How many such steps to take.
        adjust_lr_fn: The step is scaled by √max(1, rows / columns) in the original, or by
            0.2·√max(rows, columns) to be as large as AdamW's.
    """

    weight_decay: tl.NonNegative[float] = 0.1
    momentum: tl.Fraction = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: tl.Positive[float] = 1e-7
    ns_steps: tl.Positive[int] = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"mean": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        gradient, mean = update.gradient, update.state["mean"]
        mean += (1 - self.momentum) * (gradient - mean)
        direction = gradient + self.momentum * (mean - gradient) if self.nesterov else mean
        matrix = direction.reshape(len(direction) if direction.ndim else 1, -1)
        rows, columns = matrix.shape
        if self.adjust_lr_fn == "original":
            size = math.sqrt(max(1, rows / columns))
        else:
            size = 0.2 * math.sqrt(max(rows, columns))
        step = self._orthogonal(update.xp, matrix).reshape(gradient.shape)
        update.parameter *= 1 - update.lr * self.weight_decay
        update.parameter -= update.lr * size * step

    def _orthogonal(self, xp: Any, matrix: tl.Array) -> tl.Array:
        if matrix.shape[0] > matrix.shape[1]:  # The wide form has the smaller XXᵀ.
            return self._orthogonal(xp, matrix.T).T
        linear, cubic, quintic = self.ns_coefficients
        matrix = matrix / max(float(xp.linalg.norm(matrix)), self.eps)
        for _ in range(self.ns_steps):
            gram = matrix @ matrix.T
            matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
        return matrix
