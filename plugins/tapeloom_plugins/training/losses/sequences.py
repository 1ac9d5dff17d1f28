"""What the losses on whole sequences share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl


def finite_max(xp: Any, x: tl.Array, axis: int) -> tl.Array:
    """Return the maximum along an axis, which stays, as a finite number with no slope."""
    top: tl.Array = xp.maximum(x.max(axis=axis, keepdims=True), np.finfo(np.float32).min)
    return tl.stop_gradient(top)


def log_sum_exp(xp: Any, x: tl.Array, axis: int) -> tl.Array:
    """Return ln Σ exp(x) along an axis. It is -inf where every term is."""
    top = finite_max(xp, x, axis)
    total: tl.Array = xp.log(xp.exp(x - top).sum(axis=axis)) + top.squeeze(axis)
    return total


def first_row(faults: tl.Array) -> int | None:
    """Return the first row in which anything is true, or None."""
    rows = faults.any(axis=tuple(range(1, faults.ndim)))
    return int(rows.argmax()) if bool(rows.any()) else None


def real_steps(
    batch: ArrayLike | Sequence[ArrayLike], mask: ArrayLike | None, axes: tuple[str, ...]
) -> list[tl.Array]:
    """Return each row of a padded or ragged batch in float64, without its masked steps.

    Args:
        batch: An array of rows, or a list of them.
        mask: (batch, time), false at padding.
        axes: The names of one row's axes, time first.
    """
    rows = [np.asarray(row, "float64") for row in batch]  # type: ignore[union-attr]
    for row in rows:
        if row.ndim != len(axes):
            raise tl.UsageError(
                f"decode expects rows of shape ({', '.join(axes)}), but got {row.shape}. "
                "Put a single sequence in a list."
            )
    if mask is not None:
        real = np.asarray(mask, bool)
        if real.ndim != 2 or [len(row) for row in rows] != [real.shape[1]] * len(real):
            raise tl.UsageError(f"decode expects a mask of shape (batch, time), not {real.shape}.")
        rows = [row[steps] for row, steps in zip(rows, real, strict=True)]
    for position, row in enumerate(rows):
        if not (row < np.inf).all():
            raise tl.UsageError(f"decode got NaN or +inf in row {position}. Mask its padding.")
    return rows
