"""The activations. A NaN always comes out as a NaN, so that the trainer sees it."""

import math
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.internal import ArrayModule
from tapeloom_plugins.formulas.special import normal_cdf


@attrs.frozen
class Identity(tl.Activation):
    """x."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return x


@attrs.frozen
class ReLU(tl.Activation):
    """max(x, 0)."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.maximum(x, 0)

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> tl.Array:
        return y > 0


@attrs.frozen
class LeakyReLU(tl.Activation):
    """x above 0, and `negative_slope`·x otherwise."""

    negative_slope: float = 0.01

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.where(x > 0, x, self.negative_slope * x)


@attrs.frozen
class Tanh(tl.Activation):
    """tanh(x)."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.tanh(x)


@attrs.frozen
class Sigmoid(tl.Activation):
    """1 / (1 + exp(-x))."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> Any:
        return 1 / (1 + xp.exp(-x))


@attrs.frozen
class GELU(tl.Activation):
    """x·Φ(x), where Φ is the normal distribution function or, if `approximate`, its tanh form."""

    approximate: bool = False

    def forward(self, xp: ArrayModule, x: tl.Array) -> Any:
        return x * (_tanh_cdf(xp, x) if self.approximate else normal_cdf(xp, x))

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> Any:
        if not self.approximate:
            return normal_cdf(xp, x) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        cdf, inner_slope = _tanh_cdf(xp, x), math.sqrt(8 / math.pi) * (1 + 3 * _CUBIC * x * x)
        return cdf + x * cdf * (1 - cdf) * inner_slope


_CUBIC = 0.044715


def _tanh_cdf(xp: ArrayModule, x: tl.Array) -> Any:
    """(1 + tanh u) / 2, written as sigmoid(2u) so that nothing cancels below zero."""
    return 1 / (1 + xp.exp(-math.sqrt(8 / math.pi) * (x + _CUBIC * x * x * x)))


@attrs.frozen
class SiLU(tl.Activation):
    """x·sigmoid(x)."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> Any:
        return x / (1 + xp.exp(-x))


@attrs.frozen
class Softplus(tl.Activation):
    """ln(1 + exp(x))."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.logaddexp(x, 0)


@attrs.frozen
class RectifiedSqrt(tl.Activation):
    """√(x + 1) - 1 above 0, and 0 otherwise."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.sqrt(xp.maximum(x, 0) + 1) - 1

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> Any:
        return (x > 0) * (0.5 / (y + 1))


@attrs.frozen
class RectifiedLog(tl.Activation):
    """ln(x + 1) above 0, and 0 otherwise."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.log1p(xp.maximum(x, 0))

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> Any:
        return (x > 0) / (xp.maximum(x, 0) + 1)


@attrs.frozen
class RectifiedTanh(tl.Activation):
    """tanh(x + 1) above 0, and 0 otherwise, so that it jumps to 0.76 at 0."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.where(x <= 0, 0.0, xp.tanh(x + 1))

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> Any:
        return (x > 0) * (1 - y * y)


@attrs.frozen
class ClippedReLU(tl.Activation):
    """min(max(x, 0), `ceiling`)."""

    ceiling: tl.Positive[float] = 20.0

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.minimum(xp.maximum(x, 0), self.ceiling)

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> tl.Array:
        return (y > 0) & (y < self.ceiling)


@attrs.frozen
class ELU(tl.Activation):
    """x above 0, and `alpha`·(exp(x) - 1) otherwise."""

    alpha: float = 1.0

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.where(x > 0, x, self.alpha * xp.expm1(xp.minimum(x, 0)))

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> tl.Array:
        return xp.where(x > 0, 1.0, y + self.alpha)


@attrs.frozen
class HardSigmoid(tl.Activation):
    """`alpha`·x + `beta`, clipped to the range from 0 to 1."""

    alpha: float = 1 / 6
    beta: float = 0.5

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return xp.minimum(xp.maximum(self.alpha * x + self.beta, 0), 1)

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> tl.Array:
        return ((y > 0) & (y < 1)) * self.alpha


@attrs.frozen
class HardSwish(tl.Activation):
    """x times (x/6 + 1/2 clipped to the range from 0 to 1)."""

    def forward(self, xp: ArrayModule, x: tl.Array) -> tl.Array:
        return x * xp.minimum(xp.maximum(x / 6 + 0.5, 0), 1)

    def slope(self, xp: ArrayModule, x: tl.Array, y: tl.Array) -> tl.Array:
        return xp.where(x >= 3, 1.0, (x > -3) * (x / 3 + 0.5))
