"""The initializers. A weight is (out, in, ...), and further axes multiply fan-in and fan-out."""

import math
from typing import NamedTuple

import attrs
import numpy as np

import tapeloom as tl


class _Fans(NamedTuple):
    """How many inputs feed one output, and how many outputs one input feeds."""

    fan_in: int
    fan_out: int


def _fans(shape: tl.Shape) -> _Fans:
    outputs, inputs, *window = (*shape, 1, 1)
    return _Fans(max(1, inputs * math.prod(window)), max(1, outputs * math.prod(window)))


@attrs.frozen
class Uniform(tl.Initializer):
    """Uniform from `low` to `high`."""

    low: float = -0.05
    high: float = 0.05

    def sample(self, random: np.random.Generator, shape: tl.Shape) -> tl.Array:
        return random.uniform(self.low, self.high, shape)


@attrs.frozen
class Normal(tl.Initializer):
    """Gaussian."""

    mean: float = 0.0
    deviation: tl.NonNegative[float] = 1.0

    def sample(self, random: np.random.Generator, shape: tl.Shape) -> tl.Array:
        return random.normal(self.mean, self.deviation, shape)


@attrs.frozen
class FanInUniform(tl.Initializer):
    """Uniform in ±1/√fan_in, as PyTorch's layers start. A bias gives its layer's `fan_in`."""

    fan_in: tl.NonNegative[int] | None = None

    def sample(self, random: np.random.Generator, shape: tl.Shape) -> tl.Array:
        bound = (self.fan_in or _fans(shape).fan_in) ** -0.5
        return random.uniform(-bound, bound, shape)


@attrs.frozen
class Xavier(tl.Initializer):
    """Uniform in ±gain·√(6 / (fan_in + fan_out)) (Glorot and Bengio, 2010)."""

    gain: float = 1.0

    def sample(self, random: np.random.Generator, shape: tl.Shape) -> tl.Array:
        return self.gain * math.sqrt(6 / sum(_fans(shape))) * random.uniform(-1, 1, shape)


@attrs.frozen
class Kaiming(tl.Initializer):
    """Gaussian with variance 2 / fan_in, for ReLU layers (He and others, 2015)."""

    def sample(self, random: np.random.Generator, shape: tl.Shape) -> tl.Array:
        return random.normal(0, math.sqrt(2 / _fans(shape).fan_in), shape)


@attrs.frozen
class Orthogonal(tl.Initializer):
    """Orthonormal rows or columns, whichever are fewer, times `gain`."""

    gain: float = 1.0

    def sample(self, random: np.random.Generator, shape: tl.Shape) -> tl.Array:
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diag(r))  # Without this, QR's sign convention biases the draw.
        return np.reshape(self.gain * (q if rows >= columns else q.T), shape)
