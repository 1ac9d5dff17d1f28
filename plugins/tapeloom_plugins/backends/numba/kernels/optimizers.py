"""The gradient's norm, and SGD and Adam in one pass each over the flat buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.programs import at_once, in_turn
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST, each_element, each_row, spans
from tapeloom_plugins.training.optimizers.adam import Adam, AdamW
from tapeloom_plugins.training.optimizers.sgd import SGD


def _square(values: Row) -> Any:
    return np.square(values[0])


def square_norm(flat: tl.Array, threads: int) -> Callable[[], float]:
    """Return a function that gives the sum of the squares of what `flat` then holds."""
    parts = spans(flat.size, threads, ELEMENT_COST / 4)
    totals, code = np.zeros(len(parts), np.float32), compiled(_square, unroll=8)
    run = at_once(each_row(code, flat[part], total=totals[at:]) for at, part in enumerate(parts))

    def norm() -> float:
        run()
        return float(sum(totals.tolist()))

    return norm


def _adam(weights: Row, gradients: Row, means: Row, squares: Row, settings: Row) -> None:
    factor, size, epsilon, shrink, decay, *betas = settings.scalars(9)
    first, first_rest, second, second_rest = betas
    weight = weights[0]
    gradient = factor * gradients[0] + decay * weight
    means[0] = mean = first * means[0] + first_rest * gradient
    squares[0] = square = second * squares[0] + second_rest * gradient * gradient
    weights[0] = shrink * weight - size * mean / (np.sqrt(square) + epsilon)


def _adam_settings(adam: Adam) -> tuple[list[float], Callable[[float, int], tuple[float, ...]]]:
    (first, second), decay = adam.betas, adam.weight_decay
    shrinking = decay if adam.decoupled else 0.0
    fixed = [decay - shrinking, first, 1 - first, second, 1 - second]
    return fixed, lambda lr, count: (*adam.corrected(lr, count), 1 - lr * shrinking)


def _sgd(moving: bool, weights: Row, gradients: Row, velocities: Row, settings: Row) -> None:
    factor, lr, momentum, of_gradient, of_velocity, decay = settings.scalars(6)
    weight = weights[0]
    direction = factor * gradients[0] + decay * weight
    if moving:
        velocities[0] = velocity = momentum * velocities[0] + direction
        direction = of_gradient * direction + of_velocity * velocity
    weights[0] = weight - lr * direction


def _sgd_settings(sgd: SGD) -> tuple[list[float], Callable[[float, int], tuple[float, ...]]]:
    if sgd.soft_start:
        return [sgd.weight_decay], lambda lr, count: (lr, *sgd.mix(count))
    return [*sgd.mix(1), sgd.weight_decay], lambda lr, count: (lr,)


def fused_update(
    optimizer: Any, updates: Sequence[tl.Update], threads: int
) -> Callable[[float, int, float], None] | None:
    """Return a function of (lr, count, gradient factor) that updates the weights in one pass.

    The result is None for anything but float32 with exactly SGD, Adam or AdamW, since a subclass
    may have another rule.
    """
    if not updates or updates[0].parameter.dtype != np.float32:
        return None
    if type(optimizer) in (Adam, AdamW):
        code, (fixed, varying) = compiled(_adam), _adam_settings(optimizer)
    elif type(optimizer) is SGD:
        code, (fixed, varying) = compiled(_sgd, bool(optimizer.momentum)), _sgd_settings(optimizer)
    else:
        return None
    settings = np.array([0, *varying(0, 1), *fixed], np.float32)
    changing = settings[: -len(fixed)]
    run = in_turn(
        each_element(
            code, u.parameter, u.gradient, *u.state.values(), threads=threads, scalars=settings
        )
        for u in updates
    )

    def apply(lr: float, count: int, factor: float) -> None:
        changing[:] = (factor, *varying(lr, count))
        run()

    return apply
