"""The gradient of a scan, which is a scan in the other direction.

Its states are the gradients of the states, and the running sums of the fixed operands' gradients.
It reads the states and the costly values of each step, and works the rest out again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import Expression, in_order, leaf
from tapeloom_plugins.formulas.operations import reshape, swap_last

Differentiate: TypeAlias = Callable[
    [Sequence[tuple[Expression, Expression]], Sequence[Expression]], list[Expression]
]
COSTLY = frozenset(
    {"exp", "expm1", "log", "log1p", "power", "tanh", "sigmoid", "logaddexp", "erf", "sin", "cos"}
    | {"activate"}
)
_LARGEST_KEPT = 512  # A larger element-wise value takes longer to fetch than to compute.
_SMALLEST_PRODUCT = 64


class _Product(NamedTuple):
    """A term of a weight's gradient, leftᵀ · right. One product can add it up for all steps."""

    left: Expression
    right: Expression


def backward_scan(
    node: Expression,
    errors: Mapping[Expression, Expression],
    varying: set[Expression],
    differentiate: Differentiate,
) -> list[tuple[Expression, Expression]]:
    """Return pairs of an operand and a part of its gradient.

    Args:
        node: The scan.
        errors: The gradients of its results.
        varying: The leaves of its step that need a gradient.
        differentiate: Gives a step's gradients, from pairs of a result and its gradient.
    """
    loop: scans.Recurrence = node.setting
    outer = dict(zip(loop.leaves, node.operands, strict=True))
    states, entries, fixed = (
        [x for x in group if x in varying] for group in (loop.states, loop.entries, loop.fixed)
    )
    following = dict(zip(loop.states, loop.following, strict=True))
    stacked = {x.setting: error for x, error in errors.items() if x.operation == "steps"}
    finals = {
        loop.states[x.setting]: error for x, error in errors.items() if x.operation == "final"
    }
    seeds = [
        (value, leaf(("error", at), value.shape, value.dtype))
        for at, value in enumerate([*map(following.__getitem__, states), *stacked])
    ]
    wanted = [*states, *entries, *fixed]
    found = dict(zip(wanted, differentiate(seeds, wanted), strict=True))
    products = [(x, term) for x in fixed for term in _terms(found[x]) if _as_product(term)]
    rests = {x: [term for term in _terms(found[x]) if (x, term) not in products] for x in fixed}
    sums = {x: terms for x, terms in rests.items() if terms}
    running = {x: leaf(("total", at), x.shape, x.dtype) for at, x in enumerate(sums)}
    roots = [found[x] for x in states]
    roots += [operations.total([running[x], operations.total(sums[x])]) for x in sums]
    roots += [found[x] for x in entries]
    roots += [factor for _, term in products for factor in _as_product(term) or ()]
    forward, backward = in_order([*loop.following, *stacked]), in_order(roots)
    kept = [*loop.states, *(x for x in forward if _is_worth_keeping(x) and can_keep(x, backward))]
    read = [*(seed for _, seed in seeds), *loop.entries, *kept]
    read[len(states) : len(states)] = running.values()
    step = scans.as_step(read, roots, {x: outer[x] for x in loop.fixed})
    starts = [finals.get(x) or operations.zeros(x.shape, x.dtype) for x in (*states, *sums)]
    sequences = [*stacked.values(), *(outer[x] for x in loop.entries)]
    sequences += [scans.steps(node, x) for x in kept]
    last, stacks = scans.scan(step, starts, sequences, loop.length, reverse=not loop.reverse)
    parts = list(zip((*states, *sums, *entries), (*last, *stacks), strict=False))
    factors = (reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in stacks[len(entries) :])
    for x, _ in products:
        product = operations.matmul(swap_last(next(factors)), next(factors))
        parts.append((x, reshape(product, x.shape)))
    return [(outer[x], part) for x, part in parts]


def _terms(x: Expression) -> list[Expression]:
    """Return the terms of a sum that have its whole shape."""
    terms, waiting = [], [x]
    while waiting:
        term = waiting.pop()
        if term.operation == "add" and all(each.shape == x.shape for each in term.operands):
            waiting += term.operands
        elif term.number != 0:
            terms.append(term)
    return terms


def _as_product(term: Expression) -> _Product | None:
    is_turned = term.operation == "transpose" and term.setting[-2:] == (
        term.ndim - 1,
        term.ndim - 2,
    )
    source = term.operands[0] if is_turned or term.operation == "reshape" else term
    if source.operation != "matmul" or sizes.free_axes(source.shape) or {*source.shape[:-2]} - {1}:
        return None
    if source.size < _SMALLEST_PRODUCT or sizes.lowest(source.operands[1].shape[-2]) > source.size:
        return None
    left, right = swap_last(source.operands[0]), source.operands[1]
    return _Product(right, left) if is_turned else _Product(left, right)


def can_keep(x: Expression, backward: Sequence[Expression]) -> bool:
    """Whether a backward pass, whose expressions are given in order, may read a stored `x`.

    Not if it compares a maximum with its operand: computed again, that may round otherwise.
    """
    after, beside = {x}, set(x.operands)
    for node in backward if x.operation == "max" else ():
        for found in after, beside:
            if node is not x and not found.isdisjoint(node.operands):
                found.add(node)
        if node.kind == "b" and node in after and node in beside:
            return False
    return True


def _is_worth_keeping(x: Expression) -> bool:
    size = sizes.lowest(x.size)
    if x.operation in ("matmul", "sum", "max"):
        return size < sum(sizes.lowest(operand.size) for operand in x.operands)
    return x.operation in COSTLY and size <= _LARGEST_KEPT
