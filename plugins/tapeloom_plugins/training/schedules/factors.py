"""Learning-rate schedules. Each gives the factor on the rate for update i, counted from 0."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import attrs

import tapeloom as tl
from tapeloom_plugins.training.monitoring import monitored, sign_of


@attrs.frozen
class Constant(tl.Schedule):
    """A factor that is always `value`."""

    value: tl.NonNegative[float] = 1.0

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        return self.value


@attrs.frozen
class Step(tl.Schedule):
    """Multiply by `rate` once in `every` updates, or at each update in a list."""

    every: tl.Positive[int] | tuple[tl.NonNegative[int], ...]
    rate: tl.NonNegative[float] = 0.1

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        if isinstance(self.every, int):
            return self.rate ** (update // self.every)
        return self.rate ** sum(update >= boundary for boundary in self.every)


@attrs.frozen
class Exponential(tl.Schedule):
    """A smooth decay: the factor is rate^(i / steps)."""

    rate: tl.Positive[float]
    steps: tl.Positive[int] = 1

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        return math.pow(self.rate, update / self.steps)


@attrs.frozen
class Linear(tl.Schedule):
    """A straight line from 1 to `final` over `steps` updates, and then `final`."""

    steps: tl.Positive[int]
    final: tl.NonNegative[float] = 0.0

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        return self.final + (1 - self.final) * max(0.0, 1 - update / self.steps)


@attrs.frozen
class Cosine(tl.Schedule):
    """Half a cosine from 1 to `final` over `steps` updates, and then `final` or a `restart`."""

    steps: tl.Positive[int]
    final: tl.NonNegative[float] = 0.0
    restart: bool = False

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        elapsed = update % self.steps if self.restart else min(update, self.steps)
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * elapsed / self.steps)) / 2


@attrs.frozen
class WarmUp(tl.Schedule):
    """A linear rise, (i + 1) / steps, over the first `steps` updates.

    The schedule `then` follows, and counts its updates from the end of the rise.
    """

    steps: tl.Positive[int]
    then: tl.Schedule | str = "constant"

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        later = tl.Schedule.resolve(self.then).factor(max(0, update - self.steps), state)
        return later * min(1.0, (update + 1) / self.steps)

    def observe(self, record: Mapping[str, float], state: dict[str, Any]) -> None:
        tl.Schedule.resolve(self.then).observe(record, state)


@attrs.frozen
class ReduceOnPlateau(tl.Schedule):
    """A factor that falls whenever a figure of the history, `monitor`, stops improving.

    After more than `patience` records with no new best, it is multiplied by `rate`, but never goes
    below `floor`.

    `best` says whether `monitor` should be low or high, as for `EarlyStopping`.
    """

    rate: tl.Fraction = 0.5
    patience: tl.NonNegative[int] = 2
    floor: tl.NonNegative[float] = 0.0
    monitor: str = "validation_loss"
    best: Literal["lowest", "highest"] | None = None

    def factor(self, update: int, state: Mapping[str, Any]) -> float:
        return float(state.get("factor", 1.0))

    def observe(self, record: Mapping[str, float], state: dict[str, Any]) -> None:
        figure = monitored(record, self.monitor, "ReduceOnPlateau")
        score = sign_of(self.monitor, self.best) * figure
        if score < state.get("best", math.inf):
            state.update(best=score, waited=0)
        elif state.get("waited", 0) < self.patience:
            state["waited"] = state.get("waited", 0) + 1
        else:
            state.update(factor=max(self.floor, self.factor(0, state) * self.rate), waited=0)
