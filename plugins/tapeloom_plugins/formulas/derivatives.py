"""The table of slopes, and reverse-mode differentiation of expressions with it.

Through a chain of element-wise operations, the slopes are multiplied with each other first, and
with the incoming gradient only at the end. The product of the slopes is then known in the forward
pass, and is all that the backward pass needs to keep.

A gradient of zero stays zero, whatever slope it meets: the products are `chain`s. That one rule
covers the branch of `where` that is not taken, masked items and padding.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.convolutions import window_gradient
from tapeloom_plugins.formulas.expressions import (
    FLOAT,
    Expression,
    Window,
    constant,
    dependents,
    in_order,
)
from tapeloom_plugins.formulas.indexing import spread
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.nested import backward_nested
from tapeloom_plugins.formulas.operations import (
    broadcast,
    cut,
    elementwise,
    reshape,
    resized,
    swap_last,
)
from tapeloom_plugins.formulas.through_time import backward_scan
from tapeloom_plugins.formulas.tracer import Tracer, Value, expression_of


def _larger_share(a: Tracer, b: Tracer) -> Tracer:
    """Give a tie half each, so that max(x, 0) + min(x, 0) has the slope 1 at 0 too."""
    return xp.where(a > b, 1.0, xp.where(a == b, 0.5, 0.0))  # type: ignore[no-any-return]


def _power_slopes(y: Tracer, a: Tracer, b: Tracer) -> tuple[Value, Value]:
    """Both are 0 in the limit where their formulas would give 0 · ∞."""
    return b * a ** (xp.where(b == 0, 1, b) - 1), y * xp.log(xp.where(a == 0, 1, a))


def _log_add_exp_slopes(y: Tracer, a: Tracer, b: Tracer) -> tuple[Value, Value]:
    """The gap is 0, not NaN, where both are the same infinity. Other ties keep its slope."""
    gap = a - b
    if b.expression.number is None:
        gap = xp.where((a == b) & (gap != 0), 0.0, gap)
    return xp.sigmoid(gap), xp.sigmoid(-gap)


SLOPES: dict[str, Callable[..., Value]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "chain": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y * (1 / b)),
    "power": _power_slopes,
    "remainder": lambda y, a, b: (1, -(a // b)),
    "negative": lambda y, x: -1,
    "cast": lambda y, x: 1,
    "surrogate": lambda y, value, x: (0, 1),
    "absolute": lambda y, x: xp.sign(x),
    "maximum": lambda y, a, b: (_larger_share(a, b), 1 - _larger_share(a, b)),
    "minimum": lambda y, a, b: (_larger_share(b, a), 1 - _larger_share(b, a)),
    "clip": lambda y, x, low, high: (
        (low <= x) & (x <= high),
        (x < low) & (low <= high),
        (x > high) | (low > high),
    ),
    "where": lambda y, condition, a, b: (0, condition, ~condition),
    "exp": lambda y, x: y,
    "expm1": lambda y, x: xp.exp(x),
    "log": lambda y, x: 1 / x,
    "log1p": lambda y, x: 1 / (1 + x),
    "sqrt": lambda y, x: xp.where(y == 0, 0.0, 0.5 / y),
    "sigmoid": lambda y, x: y * (1 - y),
    "erf": lambda y, x: xp.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "logaddexp": _log_add_exp_slopes,
    "sin": lambda y, x: xp.cos(x),
    "cos": lambda y, x: -xp.sin(x),
    "tan": lambda y, x: 1 + y * y,
    "arcsin": lambda y, x: (1 - x * x) ** -0.5,
    "arccos": lambda y, x: -((1 - x * x) ** -0.5),
    "arctan": lambda y, x: 1 / (1 + x * x),
    "arctan2": lambda y, a, b: tuple(xp.chain(n, 1 / (a * a + b * b)) for n in (b, -a)),
    "sinh": lambda y, x: xp.cosh(x),
    "cosh": lambda y, x: xp.sinh(x),
    "tanh": lambda y, x: 1 - y * y,
    "arcsinh": lambda y, x: (x * x + 1) ** -0.5,
    "arccosh": lambda y, x: (x * x - 1) ** -0.5,
    "arctanh": lambda y, x: 1 / (1 - x * x),
}
"""For each element-wise operation, a function of (result, operands) that gives each one's slope."""
_FLAT = frozenset({"stop", "sign", "floor", "ceil", "rint", "floor_divide"})
"""The operations on floats whose derivative is zero wherever they have one."""
_SMOOTH = frozenset({"add", "subtract", "multiply", "negative", "sigmoid", "tanh", "sin", "cos"})
"""Element-wise operations whose values and slopes are finite wherever their operands are."""
_ONE = constant(1.0)


def keeps_finite(roots: Collection[Expression]) -> bool:
    """Whether no value or slope can be infinite or NaN, as long as no leaf is."""
    found = {node.operation for node in in_order(roots)}
    steps = itertools.starmap(scans.body_of, scans.results_in(roots).items())
    return found & operations.ELEMENTWISE <= _SMOOTH and all(map(keeps_finite, steps))


class _Term(NamedTuple):
    """Part of a gradient: `source` · `factor`."""

    source: Expression
    factor: Expression = _ONE


def slopes_of(node: Expression) -> Sequence[Expression]:
    """Return an element-wise operation's slope by each of its operands."""
    if node.operation == "activate":
        return [elementwise("slope", node.operands[0], node, setting=node.setting)]
    slopes = SLOPES[node.operation](Tracer(node), *map(Tracer, node.operands))
    return list(map(expression_of, slopes if isinstance(slopes, tuple) else [slopes]))


def _share_of_ties(node: Expression) -> list[Expression]:
    """Return the two factors of a maximum's slope."""
    chosen = elementwise("equal", node.operands[0], node)
    count = operations.reduce("sum", operations.cast(chosen, FLOAT), node.setting)
    return [elementwise("divide", _ONE, count), chosen]


def _product_of_others(node: Expression) -> Expression:
    """Return each factor's slope, which a division alone cannot give at a zero."""
    x, axes = Tracer(node.operands[0]), node.setting
    factors = xp.where(x == 0, 1.0, x)
    beside_zero = (x == 0).sum(axes, keepdims=True) > (x == 0)
    return expression_of(xp.where(beside_zero, 0.0, factors.prod(axes, keepdims=True) / factors))


def _matmul_gradient(
    node: Expression, gradient: Expression, position: int, suspects: Container[Expression] = ()
) -> Expression:
    """A factor among `suspects` may be NaN where its product is skipped, and there counts as 0."""
    left, right = (
        expression_of(xp.where(xp.isfinite(Tracer(x)), Tracer(x), 0.0)) if x in suspects else x
        for x in node.operands
    )
    if position == 0:
        return operations.sum_to(operations.matmul(gradient, swap_last(right)), left.shape)
    if right.ndim == 2:  # One large product, and not a stack of them to add up.
        left, gradient = (
            reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (left, gradient)
        )
    if right.operation == "transpose":  # So that the weight's own layout needs no transposed copy.
        product = swap_last(operations.matmul(swap_last(gradient), left))
    else:
        product = operations.matmul(swap_last(left), gradient)
    return operations.sum_to(product, right.shape)


def _sum_of_later(x: Tracer, axis: int) -> Tracer:
    return xp.flip(xp.flip(x, axis).cumsum(axis), axis)  # type: ignore[no-any-return]


def _cumprod_gradient(node: Expression, gradient: Tracer) -> Expression:
    """Take the first zero for a 1. Its own slope is then a quotient too, and later ones are 0."""
    x, axis = Tracer(node.operands[0]), node.setting
    zeros = (x == 0).cumsum(axis)
    is_first = (x == 0) & (zeros == 1)
    beyond = _sum_of_later(xp.chain(gradient, xp.where(is_first, 1.0, x).cumprod(axis)), axis)
    before = xp.chain(_sum_of_later(xp.chain(gradient, Tracer(node)), axis), 1 / x)
    return expression_of(xp.where(zeros == 0, before, xp.where(is_first, beyond, 0.0)))


def _overlapped(gradient: Tracer, window: Window, shape: tuple[int, ...]) -> Expression:
    """Add windows up where they were taken. Their parts of one step's width do not overlap."""
    frames, step = xp.moveaxis(gradient, window.axis, -2), window.step
    *lead, count, _ = frames.shape
    blocks, untouched = -(-window.width // step), [(0, 0)] * len(lead)
    parts = []
    for at in range(blocks):  # One more block holds the places that come after the last window.
        part = frames[..., at * step : (at + 1) * step]
        widths = [*untouched, (at, blocks - at), (0, step - part.shape[-1])]
        parts.append(xp.pad(part, widths).expression)
    total = Tracer(operations.total(parts)).reshape(*lead, (count + blocks) * step)
    total = xp.moveaxis(total[..., : shape[window.axis]], -1, window.axis)
    return reshape(total.expression, shape)


def _operand_gradient(node: Expression, gradient: Expression, position: int) -> Expression:
    """Return an operand's gradient, for the operations that move elements about or mix them."""
    operand, axis = node.operands[position], node.setting
    match node.operation:
        case "reshape":
            return reshape(gradient, operand.shape)
        case "transpose":
            return operations.transpose(gradient, np.argsort(node.setting).tolist())
        case "concatenate":
            part = cut(gradient, axis, slice(*node.edges[position : position + 2]))
            return reshape(part, operand.shape)
        case "slice" if axis.step in (None, 1):
            first, count = sizes.sliced(size := operand.shape[axis.axis], axis.bounds)
            ends = (resized(operand.shape, axis.axis, n) for n in (first, size - first - count))
            before, after = (operations.zeros(end, gradient.dtype) for end in ends)
            return operations.concatenate([before, gradient, after], axis.axis)
        case "convolve" | "spread":
            return window_gradient(node, gradient, position)
        case "slice":
            return spread(operations.zeros(operand.shape), gradient, axis.axis, axis.bounds)
        case "cumsum":
            return _sum_of_later(Tracer(gradient), axis).expression
        case "cumprod":
            return _cumprod_gradient(node, Tracer(gradient))
        case "windows":
            return _overlapped(Tracer(gradient), node.setting, operand.shape)
        case "gather":
            return operations.scatter(gradient, node.operands[1:], operand.shape, axis)
        case "scatter":
            return operations.gather(gradient, node.operands[1:], axis)
    raise tl.UsageError(f"The operation {node.operation!r} has no gradient.")


def _run_of(node: Expression) -> range | None:
    """Return the positions of a slice, if they are known and neighbours."""
    if node.operation != "slice" or node.setting.step not in (None, 1):
        return None
    size, bounds = node.operands[0].shape[node.setting.axis], node.setting.bounds
    return None if sizes.free_axes([size, bounds.start, bounds.stop]) else range(size)[bounds]


def _assembled(
    shape: tuple[int, ...], axis: int, pieces: list[tuple[range, Expression]]
) -> Expression:
    """Join the gradients of a value's slices along one axis, with zeros between them."""
    edges = sorted({0, shape[axis], *(e for run, _ in pieces for e in (run.start, run.stop))})
    places = {edge: at for at, edge in enumerate(edges)}
    covering: list[list[Expression]] = [[] for _ in edges[1:]]
    for run, gradient in pieces:
        for at in range(places[run.start], places[run.stop]):
            own = slice(edges[at] - run.start, edges[at + 1] - run.start)
            covering[at].append(cut(gradient, axis, own))
    parts = [
        operations.total(found or [operations.zeros(resized(shape, axis, stop - start))])
        for found, (start, stop) in zip(covering, itertools.pairwise(edges), strict=True)
    ]
    return operations.concatenate(parts, axis) if parts else operations.zeros(shape)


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


def varying_leaves(loop: scans.Recurrence, given: Iterable[Expression]) -> set[Expression]:
    """Return some leaves of a scan's step, and all the states that come to vary with them."""
    found = set(given)
    while True:
        varying, pairs = varying_with(loop.following, found), (loop.states, loop.following)
        if not (more := {old for old, new in zip(*pairs, strict=True) if new in varying} - found):
            return found
        found |= more


def _scan_gradients(
    node: Expression,
    errors: Mapping[Expression, Expression],
    varying: set[Expression],
    suspects: set[Expression],
) -> list[tuple[Expression, Expression]]:
    loop = node.setting
    pairs = list(zip(loop.leaves, node.operands, strict=True))
    leaves = varying_leaves(loop, [own for own, given in pairs if given in varying])
    roots = scans.body_of(node, list(errors))
    skipped = {own for own, given in pairs if given in suspects}  # By the step that it lies in.
    is_safe = not skipped and keeps_finite(roots) and not dependents(roots, lambda x: x.kind == "b")
    changing = {*loop.states, *loop.entries, *skipped}
    suspects = set() if is_safe else dependents(roots, changing.__contains__)
    differentiate = functools.partial(gradients, finite=is_safe, suspects=suspects)
    return backward_scan(node, errors, leaves, differentiate)


class _Backward:
    """The gradients that have reached each expression. `product` multiplies them by slopes."""

    def __init__(self, varying: set[Expression], product: str, suspects: set[Expression]) -> None:
        self._suspects = suspects
        self._errors = collections.defaultdict[Expression, dict[Expression, Expression]](dict)
        self._varying, self._product = varying, functools.partial(elementwise, product)
        self.terms = collections.defaultdict[Expression, list[_Term]](list)
        self._slices: dict[Expression, dict[int, list[tuple[range, Expression]]]] = {}

    def value(self, term: _Term, node: Expression) -> Expression:
        return broadcast(self._product(*term), node.shape)

    def merged(self, node: Expression) -> _Term | None:
        """Add up all that has reached an expression."""
        along = self._slices.pop(node, {}).items()
        joined = [_Term(_assembled(node.shape, axis, pieces)) for axis, pieces in along]
        factors = collections.defaultdict[Expression, list[Expression]](list)
        for source, factor in self.terms.pop(node, []) + joined:
            factors[source].append(factor)
        terms = [_Term(source, operations.total(each)) for source, each in factors.items()]
        if len(terms) > 1:
            return _Term(operations.total(itertools.starmap(self._product, terms)))
        return terms[0] if terms else None

    def pass_on(self, node: Expression, term: _Term) -> None:
        """Give each varying operand its part of an expression's gradient."""
        if run := _run_of(node):
            pieces = self._slices.setdefault(node.operands[0], {}).setdefault(node.setting.axis, [])
            pieces.append((run, self.value(term, node)))
        elif node.operation in (*scans.RESULTS, "result"):
            self._errors[node.operands[0]][node] = self.value(term, node)
        else:
            for operand, part in self._parts(node, term):
                self.terms[operand].append(part)

    def pass_through(self, node: Expression) -> None:
        """Give the operands of a scan or a nested graph their gradients, from all its results'."""
        if errors := self._errors.pop(node, {}):
            of_scan = functools.partial(_scan_gradients, suspects=self._suspects)
            rule = of_scan if node.operation == "scan" else backward_nested
            for operand, part in rule(node, errors, self._varying):
                self.terms[operand].append(_Term(part))

    def _parts(self, node: Expression, term: _Term) -> Iterator[tuple[Expression, _Term]]:
        def times(*slopes: Expression) -> _Term:
            return _Term(term.source, functools.reduce(self._product, slopes, term.factor))

        name, first = node.operation, node.operands[0]
        if name in operations.ELEMENTWISE or name == "broadcast":
            slopes = [_ONE] if name == "broadcast" else slopes_of(node)
            for operand, slope in zip(node.operands, slopes, strict=True):
                if operand in self._varying and slope.number != 0:
                    part = times(slope)
                    if operand.shape != node.shape:  # It was broadcast, so add up the repeats.
                        part = _Term(operations.sum_to(self.value(part, node), operand.shape))
                    if operand.dtype != node.dtype:
                        part = _Term(operations.cast(self.value(part, operand), operand.dtype))
                    yield operand, part
        elif name in ("sum", "max", "prod"):
            slopes = _share_of_ties(node) if name == "max" else []
            yield first, times(_product_of_others(node)) if name == "prod" else times(*slopes)
        else:
            gradient = self.value(term, node)
            for position, operand in enumerate(node.operands):
                if operand in self._varying and name == "matmul":
                    yield operand, _Term(_matmul_gradient(node, gradient, position, self._suspects))
                elif operand in self._varying:
                    yield operand, _Term(_operand_gradient(node, gradient, position))


def gradients(
    seeds: Sequence[tuple[Expression, Expression]],
    leaves: Sequence[Expression],
    *,
    finite: bool = False,
    suspects: Iterable[Expression] = (),
) -> list[Expression]:
    """Return the gradient of each of `leaves`, given pairs of a result and its gradient.

    If every slope is known to be `finite`, plain products do, which are cheaper. `suspects` are the
    factors of matrix products that may not be finite where the gradient is zero.
    """
    results = [result for result, _ in seeds]
    varying = varying_with(results, leaves)
    backward, found = _Backward(varying, "multiply" if finite else "chain", set(suspects)), {}
    for result, seed in seeds:
        backward.terms[result].append(_Term(seed))
    for node in reversed(in_order(results)):
        if node.operation in ("scan", "nested"):
            backward.pass_through(node)
        elif node in varying and (term := backward.merged(node)):
            if node.operands:
                backward.pass_on(node, term)
            else:
                found[node] = backward.value(term, node)
    return [found.get(leaf) or operations.zeros(leaf.shape) for leaf in leaves]
