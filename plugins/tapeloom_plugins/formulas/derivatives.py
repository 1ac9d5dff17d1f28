"""The table of derivatives, and reverse-mode differentiation of expressions with it.

Through a chain of element-wise operations, the slopes are multiplied with each other first, and
with the incoming gradient only at the end. The product of the slopes is then known in the forward
pass, and is all that the backward pass needs to keep.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from tapeloom_plugins.formulas import arranging, operations  # noqa: F401
from tapeloom_plugins.formulas.expressions import Cut, Expression, constant, in_order
from tapeloom_plugins.formulas.functions import sigmoid
from tapeloom_plugins.formulas.operations import broadcast, elementwise, reshape, swap_last
from tapeloom_plugins.formulas.stand_ins import StandIn, expression_of


def _larger_share(a: Any, b: Any) -> Any:
    """Give a tie half each, so that max(x, 0) + min(x, 0) has the slope 1 at 0 too."""
    return np.where(a > b, 1.0, np.where(a == b, 0.5, 0.0))


def _power_slopes(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Both are 0 in the limit where their formulas would give 0 · ∞."""
    return b * a ** (np.where(b == 0, 1, b) - 1), y * np.log(np.where(a == 0, 1, a))


SLOPES: dict[str, Callable[..., Any]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y * (1 / b)),
    "power": _power_slopes,
    "remainder": lambda y, a, b: (1, -(a // b)),
    "negative": lambda y, x: -1,
    "reciprocal": lambda y, x: -y * y,
    "absolute": lambda y, x: np.sign(x),
    "maximum": lambda y, a, b: (_larger_share(a, b), 1 - _larger_share(a, b)),
    "minimum": lambda y, a, b: (_larger_share(b, a), 1 - _larger_share(b, a)),
    "clip": lambda y, x, low, high: (y == x, (x < low) & (low <= high), (x > high) | (low > high)),
    "exp": lambda y, x: y,
    "expm1": lambda y, x: np.exp(x),
    "log": lambda y, x: 1 / x,
    "log1p": lambda y, x: 1 / (1 + x),
    "sqrt": lambda y, x: 0.5 / y,
    "sigmoid": lambda y, x: y * (1 - y),
    "logaddexp": lambda y, a, b: (sigmoid(_gap(a, b)), sigmoid(-_gap(a, b))),
    "sin": lambda y, x: np.cos(x),
    "cos": lambda y, x: -np.sin(x),
    "tan": lambda y, x: 1 + y * y,
    "arcsin": lambda y, x: (1 - x * x) ** -0.5,
    "arccos": lambda y, x: -((1 - x * x) ** -0.5),
    "arctan": lambda y, x: 1 / (1 + x * x),
    "arctan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda y, x: np.cosh(x),
    "cosh": lambda y, x: np.sinh(x),
    "tanh": lambda y, x: 1 - y * y,
    "arcsinh": lambda y, x: (x * x + 1) ** -0.5,
    "arccosh": lambda y, x: (x * x - 1) ** -0.5,
    "arctanh": lambda y, x: 1 / (1 - x * x),
}
"""For each element-wise operation, a function of (result, operands) that gives each one's slope."""
_FLAT = frozenset({"stop", "sign", "floor", "ceil", "rint", "floor_divide", "cast"})
"""The operations on floats whose derivative is zero wherever they have one."""
_ZERO, _ONE = constant(0.0), constant(1.0)


def _gap(a: Any, b: Any) -> Any:
    """Return a - b, which is 0 and not NaN where both are the same infinity."""
    return a - b if b.expression.number is not None else np.where(a == b, 0.0, a - b)


@attrs.frozen
class _Term:
    """Part of a gradient: `source` · `factor` where all `conditions` hold, and 0 elsewhere.

    The conditions come from `where`. They are applied last, because the slopes in a branch that
    was not taken may be infinite, and multiplying those by 0 would give NaN.
    """

    source: Expression
    factor: Expression = _ONE
    conditions: tuple[Expression, ...] = ()

    def times(self, slope: Any) -> "_Term":
        return attrs.evolve(self, factor=elementwise("multiply", self.factor, expression_of(slope)))

    def value(self, shape: tuple[int, ...]) -> Expression:
        product = elementwise("multiply", self.source, _only(self.conditions, self.factor))
        return broadcast(product, shape)


def _only(conditions: Iterable[Expression], x: Expression) -> Expression:
    for condition in conditions:
        x = elementwise("where", condition, x, _ZERO)
    return x


def _total(parts: Iterable[Expression]) -> Expression:
    return functools.reduce(functools.partial(elementwise, "add"), parts)


def _merged(terms: list[_Term]) -> _Term:
    """Add terms up, keeping the conditions that they all have."""
    common = tuple(c for c in terms[0].conditions if all(c in term.conditions for term in terms))
    factors = collections.defaultdict[Expression, list[Expression]](list)
    for term in terms:
        own = (condition for condition in term.conditions if condition not in common)
        factors[term.source].append(_only(own, term.factor))
    if len(factors) == 1:
        return _Term(terms[0].source, _total(factors[terms[0].source]), common)
    parts = (elementwise("multiply", source, _total(each)) for source, each in factors.items())
    return _Term(_only(common, _total(parts)), _ONE, common)


def _narrowed(term: _Term, node: Expression, operand: Expression) -> _Term:
    """Return the term for an operand that `node` broadcast, by adding up over the repeats."""
    if operand.shape == node.shape:
        return term
    fitting = (
        condition
        for condition in term.conditions
        if np.broadcast_shapes(condition.shape, operand.shape) == operand.shape
    )
    return _Term(operations.sum_to(term.value(node.shape), operand.shape), _ONE, tuple(fitting))


def _elementwise_terms(node: Expression, term: _Term) -> Sequence[_Term | None]:
    if node.operation == "where":
        condition = node.operands[0]
        branches = condition, elementwise("logical_not", condition)
        return [None, *(attrs.evolve(term, conditions=(*term.conditions, c)) for c in branches)]
    if node.operation == "activate":
        return [term.times(elementwise("slope", node.operands[0], node, setting=node.setting))]
    slopes = SLOPES[node.operation](StandIn(node), *map(StandIn, node.operands))
    return [term.times(slope) for slope in (slopes if isinstance(slopes, tuple) else [slopes])]


def _matmul_gradient(node: Expression, gradient: Expression, position: int) -> Expression:
    left, right = node.operands
    if position == 0:
        return operations.sum_to(operations.matmul(gradient, swap_last(right)), left.shape)
    if right.ndim == 2:  # One long product, not a stack of them to add up.
        left, gradient = (
            reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (left, gradient)
        )
    if right.operation == "transpose":  # So that the weight's own layout needs no transposed copy.
        product = swap_last(operations.matmul(swap_last(gradient), left))
    else:
        product = operations.matmul(swap_last(left), gradient)
    return operations.sum_to(product, right.shape)


def _operand_gradient(node: Expression, gradient: Expression, position: int) -> Expression:
    """Return an operand's gradient, for the operations that move elements about or mix them."""
    operand, axis = node.operands[position], node.setting
    match node.operation:
        case "transpose":
            return operations.transpose(gradient, np.argsort(node.setting).tolist())
        case "concatenate":
            start = sum(part.shape[axis] for part in node.operands[:position])
            return operations.cut(gradient, axis, range(start, start + operand.shape[axis]))
        case "slice":  # With a step: every other position reads a zero that is put at the end.
            axis, positions = node.setting.axis, node.setting.positions
            zero = operations.zeros((*node.shape[:axis], 1, *node.shape[axis + 1 :]))
            sources = np.full(operand.shape[axis], len(positions))
            sources[positions] = range(len(positions))
            return operations.take(operations.concatenate([gradient, zero], axis), axis, sources)
        case "cumsum":
            backward = range(node.shape[axis])[::-1]
            sums = operations.cumulative_sum(operations.cut(gradient, axis, backward), axis)
            return operations.cut(sums, axis, backward)
        case "gather":
            return operations.scatter(gradient, node.operands[1:], operand.shape)
        case "scatter":
            return operations.gather(gradient, node.operands[1:])
    return _matmul_gradient(node, gradient, position)


def _operand_terms(
    node: Expression, term: _Term, varying: set[Expression]
) -> Iterator[tuple[Expression, _Term]]:
    """Yield the part of each varying operand's gradient that comes through `node`."""
    first = node.operands[0]
    if node.operation in operations.ELEMENTWISE or node.operation == "broadcast":
        parts = [term] if node.operation == "broadcast" else _elementwise_terms(node, term)
        for operand, part in zip(node.operands, parts, strict=True):
            if operand in varying and part is not None:
                yield operand, _narrowed(part, node, operand)
    elif node.operation == "sum":
        yield first, term
    elif node.operation == "max":  # Ties share the gradient.
        chosen = operations.cast(elementwise("equal", first, node), "f")
        count = operations.reduce("sum", chosen, node.setting)
        yield first, term.times(elementwise("divide", _ONE, count)).times(chosen)
    elif node.operation == "reshape":
        conditions = (reshape(broadcast(c, node.shape), first.shape) for c in term.conditions)
        yield first, _Term(reshape(term.value(node.shape), first.shape), _ONE, tuple(conditions))
    else:
        for position, operand in enumerate(node.operands):
            if operand in varying:
                yield operand, _Term(_operand_gradient(node, term.value(node.shape), position))


def _assembled(node: Expression, pieces: list[tuple[Cut, Expression]]) -> Iterator[_Term]:
    """Join the gradients of a value's slices, with zeros between them: one term for each axis."""
    for axis in dict.fromkeys(cut.axis for cut, _ in pieces):
        along = [(cut.positions, gradient) for cut, gradient in pieces if cut.axis == axis]
        edges = {0, node.shape[axis], *(e for run, _ in along for e in (run.start, run.stop))}
        parts = []
        for start, stop in itertools.pairwise(sorted(edges)):
            covering = [
                operations.cut(gradient, axis, range(start - run.start, stop - run.start))
                for run, gradient in along
                if start in run
            ]
            gap = operations.zeros((*node.shape[:axis], stop - start, *node.shape[axis + 1 :]))
            parts.append(_total(covering or [gap]))
        yield _Term(operations.concatenate(parts, axis))


def varying_with(roots: Iterable[Expression], leaves: Iterable[Expression]) -> set[Expression]:
    """Return all that `roots` need through which a gradient can pass back to one of `leaves`."""
    varying = set(leaves)
    for node in in_order(roots):
        if (
            node.kind == "f"
            and node.operation not in _FLAT
            and not varying.isdisjoint(node.operands)
        ):
            varying.add(node)
    return varying


def gradients(
    seeds: Sequence[tuple[Expression, Expression]], leaves: Sequence[Expression]
) -> list[Expression]:
    """Return the gradient of each of `leaves`, given pairs of a result and its gradient."""
    results = [result for result, _ in seeds]
    varying = varying_with(results, leaves)
    terms = collections.defaultdict[Expression, list[_Term]](list)
    slices = collections.defaultdict[Expression, list[tuple[Cut, Expression]]](list)
    for result, seed in seeds:
        terms[result].append(_Term(seed))
    found = {}
    for node in reversed(in_order(results)):
        if node not in varying or not (arrived := [*terms[node], *_assembled(node, slices[node])]):
            continue
        term = _merged(arrived)
        if not node.operands:
            found[node] = term.value(node.shape)
        elif node.operation == "slice" and node.setting.positions.step == 1:
            slices[node.operands[0]].append((node.setting, term.value(node.shape)))
        else:
            for operand, part in _operand_terms(node, term, varying):
                terms[operand].append(part)
    return [found.get(leaf) or operations.zeros(leaf.shape) for leaf in leaves]
