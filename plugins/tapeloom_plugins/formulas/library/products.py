"""Matrix products, and the sums of products that are computed as such."""

import collections
import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.library.arithmetic import astype
from tapeloom_plugins.formulas.library.arranging import axes_of, axis_of
from tapeloom_plugins.formulas.library.matrices import diagonal
from tapeloom_plugins.formulas.tracer import (
    Tracer,
    Value,
    expression_of,
    implements,
    refuse,
    tracer,
)


class _Term(NamedTuple):
    """An array with a label for each axis, as in `einsum`."""

    array: Tracer
    labels: list[Hashable]

    def without_repeats(self) -> "_Term":
        """Return the diagonal of each two axes that have one label."""
        for at, label in enumerate(self.labels):
            if (first := self.labels.index(label)) < at:
                others = [n for axis, n in enumerate(self.labels) if axis not in (first, at)]
                return _Term(diagonal(self.array, 0, first, at), [*others, label]).without_repeats()
        return self

    def arranged(self, labels: Sequence[Hashable]) -> Tracer:
        """Return the array with these axes in this order, summed over its others."""
        x, kept = self.array, [label for label in self.labels if label in labels]
        if others := tuple(at for at, label in enumerate(self.labels) if label not in labels):
            x = astype(x.sum(others), x.dtype)
        return x.transposed([kept.index(label) for label in labels]).copy()


def _contract(a: _Term, b: _Term, needed: Sequence[Hashable]) -> _Term:
    """Return the product of two terms, summed over the labels that are not `needed`."""
    shared = [label for label in a.labels if label in b.labels]
    stack = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows, columns = ([n for n in t.labels if n in needed and n not in shared] for t in (a, b))
    x, y = a.arranged(stack + rows + summed), b.arranged(stack + summed + columns)
    lead, inner = len(stack), len(stack) + len(summed)
    own, other = x.shape[lead : lead + len(rows)], y.shape[inner:]
    depth = operations.broadcast_shapes(x.shape[lead + len(rows) :], y.shape[lead:inner])
    x = Tracer(operations.broadcast(x.expression, (*x.shape[:lead], *own, *depth)))
    y = Tracer(operations.broadcast(y.expression, (*y.shape[:lead], *depth, *other)))
    x = x.reshaped((*x.shape[:lead], math.prod(own), math.prod(depth)))
    y = y.reshaped((*y.shape[:lead], math.prod(depth), math.prod(other)))
    if not summed:
        product = x * y
    else:
        product = (
            x @ y
            if rows or columns
            else astype((x * y.mT).sum(-1, keepdims=True), (x * y.mT).dtype)
        )
    return _Term(product.reshaped((*product.shape[:-2], *own, *other)), stack + rows + columns)


@implements("matmul", "linalg.matmul")
def _matmul(left: Value, right: Value) -> Expression:
    a, b = expression_of(left), expression_of(right)
    if not a.ndim or not b.ndim:
        raise ValueError("a matrix product needs operands with at least one axis")
    product = operations.matmul(
        a if a.ndim > 1 else operations.reshape(a, (1, a.size)),
        b if b.ndim > 1 else operations.reshape(b, (b.size, 1)),
    )
    *stack, rows, columns = product.shape
    shape = (*stack, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
    return operations.reshape(product, shape)


@implements("dot")
def _dot(a: Value, b: Value) -> Tracer:
    a, b = tracer(a), tracer(b)
    if not a.ndim or not b.ndim:
        return a * b  # type: ignore[no-any-return]
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements("inner")
def _inner(a: Value, b: Value) -> Tracer:
    return _tensordot(a, b, (-1, -1) if tracer(a).ndim and tracer(b).ndim else 0)


@implements("outer", "linalg.outer")
def _outer(a: Value, b: Value) -> Tracer:
    return tracer(a).ravel()[:, None] * tracer(b).ravel()  # type: ignore[no-any-return]


@implements("vecdot", "linalg.vecdot")
def _vecdot(a: Value, b: Value, *, axis: int = -1) -> Tracer:
    def vectors(x: Tracer) -> Tracer:
        at = axis_of(x.ndim, axis)
        return x.transposed([*(other for other in range(x.ndim) if other != at), at])

    return _einsum("...i,...i->...", vectors(tracer(a)), vectors(tracer(b)))


@implements("tensordot", "linalg.tensordot")
def _tensordot(a: Value, b: Value, axes: int | Sequence[int | Sequence[int]] = 2) -> Tracer:
    a, b = tracer(a), tracer(b)
    if isinstance(axes, int):
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = axes_of(a.ndim, axes[0]), axes_of(b.ndim, axes[1])
    if len(left) != len(right):
        raise ValueError(f"tensordot expects as many axes of each array, but got {axes}")
    paired = dict(zip(right, left, strict=True))
    first = _Term(a, list(range(a.ndim)))
    second = _Term(b, [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)])
    return _contract(
        first, second, [n for n in first.labels + second.labels if n not in left]
    ).array


@implements("einsum")
def _einsum(subscripts: str, *operands: Value, optimize: object = False) -> Tracer:
    written, arrow, result = str(subscripts).replace(" ", "").partition("->")
    if written.count(",") + 1 != len(operands):
        raise ValueError(f"einsum expects subscripts such as 'ij,jk->ik', not {subscripts!r}")
    pairs = zip(map(tracer, operands), written.split(","), strict=True)
    terms = [_Term(x, _labels(text, x.ndim - len(text.replace(".", "")))) for x, text in pairs]
    uses = collections.Counter(label for term in terms for label in term.labels)
    if not arrow:
        result = "..." + "".join(sorted(n for n in uses if isinstance(n, str) and uses[n] == 1))
    wanted = _labels(result, sum(isinstance(label, int) for label in uses))
    if any(len(t.labels) != t.array.ndim for t in terms) or len(set(wanted) & set(uses)) != len(
        wanted
    ):
        refuse(
            f"einsum cannot apply {subscripts!r} to shapes {[t.array.shape for t in terms]}. "
            "Give each axis of an array a letter, and use only those after the arrow"
        )
    terms = [term.without_repeats() for term in terms]
    total = terms[0]
    for at, term in enumerate(terms[1:], 2):
        total = _contract(total, term, wanted + [n for later in terms[at:] for n in later.labels])
    return total.arranged(wanted)


def _labels(text: str, unnamed: int) -> list[Hashable]:
    """Return the letters, with negative numbers for the `unnamed` axes of an Ellipsis."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ValueError(f"einsum expects letters and at most one '...', but got {text!r}")
    before, dots, after = text.partition("...")
    return [*before, *range(-unnamed if dots else 0, 0), *after]
