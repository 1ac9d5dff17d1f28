"""What depends on the number of updates, in a form that can be traced.

The schedules and optimizers work these few numbers out in plain Python, which is faster for them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import tapeloom as tl


def factor_of(schedule: tl.Schedule | str, state: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Return the function that gives a schedule's factor for an update, counted from 0."""
    chosen = tl.Schedule.resolve(schedule)
    if type(chosen) is tl.schedules.WarmUp:
        later, steps = factor_of(chosen.then, state), chosen.steps
        return lambda n: later(np.maximum(n - steps, 0)) * np.minimum((n + 1) / steps, 1)
    if type(chosen).observe is not tl.Schedule.observe:
        raise tl.UsageError(
            f"has a {type(chosen).__name__}, which follows a history that a file does not have. "
            "Set trainer.schedule = None, and feed the file its learning_rate."
        )
    own = _FACTORS.get(type(chosen))
    return lambda update: own(chosen, update) if own else chosen.factor(update, state)


def _step(schedule: Any, update: Any) -> Any:
    if isinstance(schedule.every, int):
        return schedule.rate ** (update // schedule.every)
    return math.prod(np.where(update >= edge, schedule.rate, 1.0) for edge in schedule.every)


def _cosine(schedule: Any, update: Any) -> Any:
    steps, final = schedule.steps, schedule.final
    elapsed = update % steps if schedule.restart else np.minimum(update, steps)
    return final + (1 - final) * (1 + np.cos(math.pi * elapsed / steps)) / 2


_FACTORS: dict[type, Callable[[Any, Any], Any]] = {
    tl.schedules.Step: _step,
    tl.schedules.Cosine: _cosine,
    tl.schedules.Exponential: lambda s, update: np.exp(math.log(s.rate) / s.steps * update),
    tl.schedules.Linear: lambda s, update: (
        s.final + (1 - s.final) * np.maximum(1 - update / s.steps, 0)
    ),
}


def corrected(adam: Any, lr: Any, count: Any) -> tuple[Any, Any]:
    """Do `Adam.corrected`. In float32, 1 - βᵗ as it stands would lose half of its digits."""
    first, second = (-np.expm1(count * math.log(beta)) if beta else 1.0 for beta in adam.betas)
    root = np.sqrt(second)
    return lr * root / first, adam.eps * root if adam.form == "pytorch" else adam.eps


def mix(sgd: Any, lr: Any, count: Any) -> tuple[Any, Any, Any]:
    """Do `SGD.mix`."""

    def momentum_after(updates: Any) -> Any:
        if not sgd.soft_start:
            return sgd.momentum
        return np.minimum(sgd.momentum, 1 - sgd.soft_start / (updates + 2 * sgd.soft_start))

    if sgd.nesterov:
        return momentum_after(count - 1), 1.0, momentum_after(count)
    return momentum_after(count - 1), 1 - sgd.momentum_weight, sgd.momentum_weight
