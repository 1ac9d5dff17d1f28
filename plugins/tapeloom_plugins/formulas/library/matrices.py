"""Diagonals, and linear algebra on stacks of small matrices, unrolled column by column.

Each column is eliminated by one update of all that remains, and rows are exchanged by `where`. So
the result can be compiled, exported and differentiated like any other formula. Expressions are
interned, so `solve` and `slogdet` of one matrix share its elimination.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.library.arithmetic import apply, astype, floating, where
from tapeloom_plugins.formulas.library.arranging import concatenate, positions
from tapeloom_plugins.formulas.tracer import (
    Tracer,
    Value,
    call,
    implements,
    read_only_view,
    refuse,
    tracer,
)

_LARGEST = 32  # The formula grows with the size, and compiled code with its cube.


class SlogdetResult(NamedTuple):
    """A determinant's sign, and the logarithm of its absolute value."""

    sign: Tracer
    logabsdet: Tracer


class _Step(NamedTuple):
    """The elimination of the first column of what remains, which is (..., n, n).

    Attributes:
        chosen: Which row is the pivot's, as a mask (..., n, 1).
        row: That row, (..., 1, n). The pivot is its first element.
        multiples: How much of it is taken from each other row, (..., n - 1, 1).
        rest: What then remains, (..., n - 1, n - 1).
    """

    chosen: Tracer
    row: Tracer
    multiples: Tracer
    rest: Tracer

    @property
    def pivot(self) -> Tracer:
        """The pivot, (..., 1, 1)."""
        return self.row[..., :1]


@implements("diagonal")
@read_only_view
def diagonal(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    """Return the diagonal of two axes, as a new last one."""
    moved: Tracer = call("moveaxis", tracer(x), (axis1, axis2), (-2, -1))
    *lead, rows, columns = moved.shape
    down, across = max(-offset, 0), max(offset, 0)
    count = sizes.maximum(sizes.minimum(rows - down, columns - across), 0)
    flat, first = moved.reshaped((*lead, rows * columns)), down * columns + across
    if isinstance(columns, sizes.Size):
        return flat[..., first + positions(count) * (columns + 1)]
    return flat[..., first : first + count * (columns + 1) : columns + 1].copy()


@implements("diag")
def _diag(v: Value, k: int = 0) -> Tracer:
    if (v := tracer(v)).ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(
            f"diag expects one vector or one matrix, but got shape {v.shape}. For a batch, write "
            "np.linalg.diagonal(x), or x[..., None] * np.eye(n)"
        )
    v = concatenate([v, operations.zeros((abs(k),), v.expression.dtype)])
    at = positions(v.shape[0])
    return where(at - at[:, None] == k, v[:, None] if k > 0 else v, astype(0, v.dtype))


@implements("linalg.diagonal")
def _diagonal_of_each(x: Value, *, offset: int = 0) -> Tracer:
    return diagonal(x, offset, -2, -1)


def _square(name: str, value: Value) -> Tracer:
    a = floating(value)
    if a.ndim < 2 or int(a.shape[-2]) != int(a.shape[-1]) or not a.shape[-1]:
        raise ValueError(f"{name} expects square matrices on the last two axes, not {a.shape}")
    if a.shape[-1] > _LARGEST:
        refuse(
            f"linalg.{name} takes matrices of up to {_LARGEST} rows, but got {a.shape[-1]}. "
            "Work on blocks, or write a layer with a backward pass of its own"
        )
    return a


def _first_largest(column: Tracer) -> Tracer:
    """Return a mask for the first of the largest elements of a column (..., n, 1)."""
    if (count := column.shape[-2]) == 1:
        return tracer(True)
    if count == 2:
        is_second = column[..., 1:, :] > column[..., :1, :]
        return concatenate([~is_second, is_second], -2)
    is_largest = column >= column.max(-2, keepdims=True)
    ranks = where(is_largest, np.arange(count, 0.0, -1)[:, None], 0.0)
    return ranks >= ranks.max(-2, keepdims=True)  # type: ignore[no-any-return]


def _exchanged(x: Tracer, chosen: Tracer) -> tuple[Tracer, Tracer]:
    """Return the chosen row, and the others with the first in its place."""
    first, others = x[..., :1, :], x[..., 1:, :]
    if x.shape[-2] == 1:
        return first, others
    is_moved = chosen[..., 1:, :]
    if x.shape[-2] == 2:
        return where(is_moved, others, first), where(is_moved, first, others)
    return where(chosen, x, 0.0).sum(-2, keepdims=True), where(is_moved, first, others)


def _sign(chosen: Tracer) -> Tracer:
    """Return what an exchange does to the determinant."""
    return where(chosen[..., :1, :] if chosen.ndim else chosen, 1.0, -1.0)


def _step(a: Tracer) -> _Step:
    chosen = _first_largest(abs(a[..., :1]))
    row, others = _exchanged(a, chosen)
    pivot = row[..., :1]
    multiples = others[..., :1] / where(pivot == 0, 1.0, pivot)  # Then the whole column is 0.
    return _Step(chosen, row, multiples, others[..., 1:] - multiples * row[..., 1:])


def _steps(a: Tracer) -> list[_Step]:
    """Return Gaussian elimination with partial pivoting."""
    steps = [_step(a)]
    while steps[-1].rest.shape[-1]:
        steps.append(_step(steps[-1].rest))
    return steps


@implements("linalg.solve")
def _solve(a: Value, b: Value) -> Tracer:
    a, b = _square("solve", a), floating(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if not b.ndim or sizes.differ(b.shape[-2:-1], a.shape[-1:]):
        raise ValueError(
            f"solve expects b of shape (..., {a.shape[-1]}, columns) or one vector, but got "
            f"{b.shape}. For a vector in each row, write solve(a, b[..., None])[..., 0]"
        )
    steps, reduced = _steps(a), []
    b = b.reshaped(operations.resized(b.shape, b.ndim - 2, a.shape[-1]))
    for step in steps:
        row, others = _exchanged(b, step.chosen)
        reduced.append(row)
        b = others - step.multiples * row
    x = reduced[-1] / steps[-1].pivot
    for step, row in zip(steps[-2::-1], reduced[-2::-1], strict=True):
        known = step.row[..., 1:].mT * x
        known = known.sum(-2, keepdims=True) if known.shape[-2] > 1 else known
        x = concatenate([(row - known) / step.pivot, x], -2)
    return x  # type: ignore[no-any-return]


@implements("linalg.inv")
def _inv(a: Value) -> Tracer:
    a = _square("inv", a)
    return _solve(a, np.eye(a.shape[-1]))


@implements("linalg.det")
def _det(a: Value) -> Tracer:
    """Columns are exchanged too. A zero pivot then comes last, where its gradient is right."""
    a, factors = _square("det", a), []
    while a.shape[-1] > 2:
        chosen = _first_largest(abs(a).max(-2, keepdims=True).mT)
        step = _step(concatenate(_exchanged(a.mT, chosen), -2).mT)
        factors.append((_sign(chosen) * _sign(step.chosen) * step.pivot)[..., 0, 0])
        a = step.rest
    last = a[..., 0, 0]
    last = last * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0] if a.shape[-1] == 2 else last
    return functools.reduce(operator.mul, [*factors, last])


@implements("linalg.slogdet")
def _slogdet(a: Value) -> SlogdetResult:
    steps = _steps(_square("slogdet", a))
    signed = [_sign(step.chosen) * step.pivot for step in steps[:-1]] + [steps[-1].pivot]
    sign = functools.reduce(operator.mul, [apply("sign", pivot) for pivot in signed])
    total = functools.reduce(operator.add, [apply("log", abs(step.pivot)) for step in steps])
    return SlogdetResult(sign[..., 0, 0], total[..., 0, 0])


@implements("linalg.cholesky")
def _cholesky(a: Value, *, upper: bool = False) -> Tracer:
    """As in NumPy, only one triangle is read."""
    a = _square("cholesky", a)
    if upper:
        return _cholesky(a.mT).mT
    columns = []
    for done in range(a.shape[-1]):
        root = apply("sqrt", a[..., :1, :1])
        below = a[..., 1:, :1] / root
        above = operations.zeros((*a.shape[:-2], done, 1), root.expression.dtype)
        columns.append(concatenate([above, root, below], -2))
        a = a[..., 1:, 1:] - below * below.mT
    return concatenate(columns, -1)
