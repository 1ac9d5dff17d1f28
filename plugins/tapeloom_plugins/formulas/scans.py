"""The primitive for recurrences: a step that is repeated along the first axis of some sequences.

The operands of a `scan` are its starts, its sequences, and what is fixed over time. It has no value
of its own. `final` takes a state after the last step, and `steps` stacks any expression of the
step over time. So a gradient can ask for more of a scan without running it a second time.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import attrs

from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import (
    FLOAT,
    Expression,
    dependents,
    in_order,
    leaf,
    make,
    replaced,
)

Several: TypeAlias = Sequence[Expression]
Step: TypeAlias = Callable[[Several, Several], tuple[Several, Several]]
"""A function from the states and one entry of each sequence to the next states and the outputs."""
RESULTS = ("final", "steps")
_Key = TypeVar("_Key")
_unique = itertools.count()


@attrs.frozen(cache_hash=True)
class Recurrence:
    """The setting of a scan. Its expressions have no leaves but its own.

    Attributes:
        states: The leaves for the states before a step.
        entries: Those for one entry of each sequence.
        fixed: Those for the other operands.
        following: The states after the step.
    """

    length: int
    reverse: bool
    states: tuple[Expression, ...]
    entries: tuple[Expression, ...]
    fixed: tuple[Expression, ...]
    following: tuple[Expression, ...]

    @property
    def leaves(self) -> tuple[Expression, ...]:
        """A leaf for each of the scan's operands."""
        return *self.states, *self.entries, *self.fixed


class Scanned(NamedTuple):
    """A scan's final states, and its outputs stacked along a new first axis."""

    finals: list[Expression]
    outputs: list[Expression]


def scan(
    step: Step, starts: Several, sequences: Several, length: int, *, reverse: bool = False
) -> Scanned:
    """Repeat `step`. Whatever it computes from outside values alone is computed only once."""
    states = [leaf(next(_unique), x.shape, x.dtype) for x in starts]
    entries = {leaf(next(_unique), x.shape[1:], x.dtype): x for x in sequences}
    following, outputs = step(states, list(entries))
    pairs = zip(following, starts, strict=True)
    roots = [*(operations.broadcast(operations.cast(a, b.dtype), b.shape) for a, b in pairs)]
    roots += outputs
    moving = dependents(roots, {*states, *entries}.__contains__)
    read = [entry for entry in entries if entry in moving]
    outside = invariants(roots, moving)
    groups = {"state": states, "entry": read, "fixed": outside}
    own = {
        name: tuple(leaf((name, at), x.shape, x.dtype) for at, x in enumerate(group))
        for name, group in groups.items()
    }
    renamed = {k: v for name in groups for k, v in zip(groups[name], own[name], strict=True)}
    body = replaced(roots, renamed)
    following = tuple(body[: len(starts)])
    setting = Recurrence(length, reverse, own["state"], own["entry"], own["fixed"], following)
    node = make("scan", [*starts, *map(entries.__getitem__, read), *outside], (), FLOAT, setting)
    finals = [make("final", [node], x.shape, x.dtype, at) for at, x in enumerate(starts)]
    return Scanned(finals, [steps(node, output) for output in body[len(starts) :]])


def invariants(roots: Several, moving: set[Expression]) -> list[Expression]:
    """Return what a step reads that is the same at every step, but for numbers and positions."""
    counting = dependents(roots, lambda node: node.operation in ("size", "arange"))
    counting -= dependents(roots, lambda node: node.operation in ("leaf", "random"))
    read = [*roots, *(x for node in in_order(roots) if node in moving for x in node.operands)]
    found = (operations.unbroadcast(x) for x in read if x not in moving and x.number is None)
    return [x for x in dict.fromkeys(found) if x not in counting]


def steps(node: Expression, value: Expression) -> Expression:
    """Return an expression of a scan's step at every step, in the order of the sequences."""
    return make("steps", [node], (node.setting.length, *value.shape), value.dtype, value)


def operands_of(node: Expression) -> tuple[Several, Several, Several]:
    """Return a scan's starts, its sequences and its other operands."""
    first, given = len(node.setting.states), node.operands
    second = first + len(node.setting.entries)
    return given[:first], given[first:second], given[second:]


def results_in(
    roots: Iterable[Expression], known: Container[Expression] = ()
) -> dict[Expression, list[Expression]]:
    """Return all that `roots` take from each scan."""
    found: dict[Expression, list[Expression]] = {}
    for node in in_order(roots, known):
        if node.operation in RESULTS:
            found.setdefault(node.operands[0], []).append(node)
    return found


def with_results(
    roots: Iterable[Expression],
    results: Mapping[Expression, Several],
    known: Container[Expression] = (),
) -> list[Expression]:
    """Return what `in_order` does, but with each scan followed at once by all its `results`."""
    nodes = (node for node in in_order(roots, known) if node.operation not in RESULTS)
    return [each for node in nodes for each in (node, *results.get(node, ()))]


def body_of(node: Expression, results: Several) -> list[Expression]:
    """Return what a step must compute: the next states, and each value that `results` stack."""
    return [*node.setting.following, *(x.setting for x in results if x.operation == "steps")]


def rewritten(
    node: Expression,
    operands: Several,
    rewrite: Callable[[dict[Expression, Expression]], dict[Expression, Expression]],
) -> Expression:
    """Return a `scan` or a `steps` on other operands, with its step's expressions rewritten."""
    if node.operation == "steps":
        return steps(operands[0], rewrite({node: node.setting})[node])
    loop = node.setting
    count = leaf("count", (loop.length,))  # So that the length is rewritten as any size is.
    groups = loop.states, loop.entries, loop.fixed, loop.following
    new = rewrite({x: x for group in (*groups, [count]) for x in group})
    parts = (tuple(new[x] for x in group) for group in groups)
    return make("scan", operands, (), FLOAT, Recurrence(new[count].size, loop.reverse, *parts))


def as_step(read: Several, roots: Several, fixed: Mapping[Expression, Expression]) -> Step:
    """Return the step that computes `roots`: the next states, and then the outputs.

    They are in terms of `read`, which stands for the states and the entries, and of `fixed`.
    """

    def step(states: Several, entries: Several) -> tuple[Several, Several]:
        found = replaced(roots, {**fixed, **dict(zip(read, (*states, *entries), strict=True))})
        return found[: len(states)], found[len(states) :]

    return step


def by_result(results: Several, scanned: Scanned) -> dict[Expression, Expression]:
    """Match a scan's `results` with those of another that has the same states and stacks."""
    stacks = iter(scanned.outputs)
    return {
        x: scanned.finals[x.setting] if x.operation == "final" else next(stacks) for x in results
    }


def in_chunks(roots: Mapping[_Key, Expression]) -> dict[_Key, Expression]:
    """Return `roots` with each scan as a scan over chunks, each of about √length steps.

    A gradient keeps nothing of a scan inside a step. So it then keeps only each chunk's first state
    and runs the chunk again, and its memory grows with the square root of the length.
    """
    results, new = results_in(roots.values()), dict[Expression, Expression]()
    for node in with_results(roots.values(), results):
        if node not in new:
            new[node] = node.on(new[operand] for operand in node.operands)
        if node in results:
            new |= by_result(results[node], _chunked(new[node], body_of(node, results[node])))
    return {key: new[root] for key, root in roots.items()}


def _chunked(node: Expression, body: Several) -> Scanned:
    loop, (state, sequences, fixed) = node.setting, operands_of(node)
    step = as_step([*loop.states, *loop.entries], body, dict(zip(loop.fixed, fixed, strict=True)))
    length, reverse = loop.length, loop.reverse
    root = max(math.isqrt(length), 1)
    # A size that divides the length leaves no rest, which would need its own code.
    size = min(range(-(-root // 2), root + 1), key=lambda n: (length % n > 0, -n))
    count, rest = divmod(length, size)

    def chunk(states: Several, entries: Several) -> Scanned:
        return scan(step, states, entries, size, reverse=reverse)

    def whole_chunks(states: Several) -> Scanned:
        parts = [operations.cut(x, 0, slice(count * size)) for x in sequences]
        parts = [operations.reshape(x, (count, size, *x.shape[1:])) for x in parts]
        finals, found = scan(chunk, states, parts, count, reverse=reverse)
        return Scanned(finals, [operations.reshape(x, (count * size, *x.shape[2:])) for x in found])

    def the_rest(states: Several) -> Scanned:
        parts = [operations.cut(x, 0, slice(count * size, None)) for x in sequences]
        return scan(step, states, parts, rest, reverse=reverse)

    order, pieces = -1 if reverse else 1, []
    for run in [whole_chunks, *[the_rest] * bool(rest)][::order]:
        state, found = run(state)
        pieces.append(found)
    joined = [operations.concatenate(parts[::order], 0) for parts in zip(*pieces, strict=True)]
    return Scanned(list(state), joined)
