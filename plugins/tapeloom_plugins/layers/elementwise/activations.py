"""Activations that are common in mobile networks."""

from typing import Any

import attrs

import tapeloom as tl


@attrs.frozen
class ELU(tl.Activation):
    """x above 0, and `alpha`·(exp(x) - 1) otherwise."""

    alpha: float = 1.0

    def forward(self, xp: Any, x: Any) -> Any:
        return xp.where(x > 0, x, self.alpha * xp.expm1(xp.minimum(x, 0)))

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return xp.where(x > 0, 1.0, y + self.alpha)


@attrs.frozen
class HardSigmoid(tl.Activation):
    """`alpha`·x + `beta`, clipped to the range from 0 to 1."""

    alpha: float = 1 / 6
    beta: float = 0.5

    def forward(self, xp: Any, x: Any) -> Any:
        return xp.minimum(xp.maximum(self.alpha * x + self.beta, 0), 1)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return ((y > 0) & (y < 1)) * self.alpha


@attrs.frozen
class HardSwish(tl.Activation):
    """x times (x/6 + 1/2 clipped to the range from 0 to 1)."""

    def forward(self, xp: Any, x: Any) -> Any:
        return x * xp.minimum(xp.maximum(x / 6 + 0.5, 0), 1)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return xp.where(x >= 3, 1.0, (x > -3) * (x / 3 + 0.5))
