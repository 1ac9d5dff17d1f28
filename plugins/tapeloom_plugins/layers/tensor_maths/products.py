"""Matrix products, and sums of products that are wired as such."""

import collections
import re
from typing import Any, NamedTuple

import tapeloom as tl
from tapeloom_plugins.layers.tensor_maths.operands import (
    Value,
    Wired,
    alike,
    axes_of,
    count,
    implements,
    length,
)


class _Term(NamedTuple):
    """A tensor with a label for each axis, as in `einsum`."""

    tensor: Wired
    labels: list[Any]

    def arranged(self, labels: list[Any]) -> Wired:
        """Return the tensor with these axes in this order, summed over its others."""
        x, kept = self.tensor, [label for label in self.labels if label in labels]
        if others := tuple(at for at, label in enumerate(self.labels) if label not in labels):
            x = tl.layers.ReduceSum(others)(x)
        return x if kept == labels else x.transpose([kept.index(label) for label in labels])

    def as_matrices(self, batch: list[Any], rows: list[Any], columns: list[Any]) -> Wired:
        """Return the tensor as (*batch, rows, columns)."""
        x = self.arranged(batch + rows + columns)
        if len(rows) == len(columns) == 1:
            return x
        groups = [*([label] for label in batch), rows, columns]
        return x.reshape([count(self.tensor, tuple(map(self.labels.index, g))) for g in groups])


def _contract(a: _Term, b: _Term, needed: list[Any]) -> _Term:
    """Return the product of two terms, summed over the labels that are not `needed`."""
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows, columns = ([n for n in term.labels if n in needed and n not in shared] for term in (a, b))
    product = a.as_matrices(batch, rows, summed) @ b.as_matrices(batch, summed, columns)
    if not len(rows) == len(columns) == 1:
        sizes = [length(product, axis) for axis in range(len(batch))]
        for term, labels in ((a, rows), (b, columns)):
            sizes += [length(term.tensor, term.labels.index(label)) for label in labels]
        product = product.reshape(sizes)
    return _Term(product, batch + rows + columns)


@implements("matmul")
def _matmul(a: Value, b: Value) -> Wired:
    return tl.layers.MatMul()(*alike(a, b))


@implements("dot")
def _dot(a: Value, b: Value) -> Wired:
    left, right = alike(a, b)
    if not left.ndim or not right.ndim:
        return left * right
    return left @ right if right.ndim <= 2 else _tensordot(left, right, (-1, -2))


@implements("outer")
def _outer(a: Value, b: Value) -> Wired:
    left, right = alike(a, b)
    return left.reshape(-1, 1) * right.ravel()


@implements("tensordot")
def _tensordot(a: Value, b: Value, axes: Any = 2) -> Wired:
    a, b = alike(a, b)
    if isinstance(axes, int):
        axes = (list(range(-axes, 0)), list(range(axes)))
    left, right = axes_of(a, axes[0]), axes_of(b, axes[1])
    if len(left) != len(right):
        raise tl.UsageError(f"tensordot expects as many axes of each tensor, but got {axes}.")
    paired = dict(zip(right, left, strict=True))
    first = _Term(a, list(range(a.ndim)))
    second = _Term(b, [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)])
    _check_sizes([first, second])
    needed = [label for label in first.labels + second.labels if label not in left]
    return _contract(first, second, needed).tensor


@implements("einsum")
def _einsum(subscripts: Any, *operands: Value, optimize: Any = False) -> Wired:
    written, arrow, result = str(subscripts).replace(" ", "").partition("->")
    if written.count(",") + 1 != len(operands):
        raise tl.UsageError(f"einsum expects subscripts such as 'ij,jk->ik', not {subscripts!r}.")
    pairs = zip(alike(*operands), written.split(","), strict=True)
    terms = [_Term(x, _labels(text, x.ndim - len(text.replace(".", "")))) for x, text in pairs]
    uses = collections.Counter(label for term in terms for label in term.labels)
    if not arrow:
        result = "..." + "".join(sorted(n for n in uses if isinstance(n, str) and uses[n] == 1))
    wanted = _labels(result, sum(isinstance(label, int) for label in uses))
    distinct = all(len(set(term.labels)) == len(term.labels) == term.tensor.ndim for term in terms)
    if not distinct or len(set(wanted) & set(uses)) != len(wanted):
        raise tl.UsageError(
            f"einsum cannot apply {subscripts!r} to shapes {[t.tensor.shape for t in terms]}. "
            "Give each axis of a tensor a letter of its own, and use only those after the arrow."
        )
    _check_sizes(terms)
    total = terms[0]
    for at, term in enumerate(terms[1:], 2):
        total = _contract(total, term, wanted + [n for later in terms[at:] for n in later.labels])
    return total.arranged(wanted)


def _labels(text: str, unnamed: int) -> list[Any]:
    """Return the letters, with negative numbers for the `unnamed` axes of an Ellipsis."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise tl.UsageError(f"einsum expects letters and at most one '...', but got {text!r}.")
    before, dots, after = text.partition("...")
    return [*before, *range(-unnamed if dots else 0, 0), *after]


def _check_sizes(terms: list[_Term]) -> None:
    """Refuse paired axes of different sizes, which merging them could hide."""
    sizes: dict[Any, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            if isinstance(size, int) and size != 1 and sizes.setdefault(label, size) != size:
                shapes = [one.tensor.shape for one in terms]
                raise tl.UsageError(f"Cannot pair sizes {sizes[label]} and {size} in {shapes}.")
