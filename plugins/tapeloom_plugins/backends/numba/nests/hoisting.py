"""Taking work out of a scan's loop, where it is done faster for all steps at once.

Single numbers then fill the lanes along time, and many small products with one matrix become one
large product. What needs no state is done before the loop, and what no state needs after it.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from tapeloom_plugins.backends.numba.nests import products
from tapeloom_plugins.backends.numba.nests.fusing import VIEWS, cost_of
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.batching import over_rows
from tapeloom_plugins.formulas.expressions import (
    FLOAT,
    DType,
    Expression,
    dependents,
    in_order,
    leaf,
    make,
    substitute,
)
from tapeloom_plugins.formulas.scans import Several

_Key = TypeVar("_Key")
_PASSING = 2  # Operations that take as long as passing a number to or from the loop.
_SMALLEST_MATRIX = 256
_FULL_ROWS = 24  # A product of so many rows is as fast in the loop, where it stays in cache.


def hoist(
    roots: Mapping[_Key, Expression], precision: DType, fixed: Collection[Expression] | None = None
) -> dict[_Key, Expression]:
    """Return `roots` with shorter loops, and with large products left to the routine.

    If `roots` are a step's, `fixed` is what stays the same from step to step.
    """
    results, new = scans.results_in(roots.values()), dict[Expression, Expression]()
    for node in scans.with_results(roots.values(), results):
        operands = [new.get(operand, operand) for operand in node.operands]
        if node in results:
            new |= _split(node, results[node], operands, precision)
        elif products.is_large(node, in_step=fixed is not None):
            new[node] = products.as_product(
                node, operands, precision, packs=node.operands[1] in (fixed or ())
            )
        elif node not in new:
            new[node] = make(node.operation, operands, node.shape, node.dtype, node.setting)
    return {key: new[root] for key, root in roots.items()}


def _gains(x: Expression, moving: Collection[Expression]) -> bool:
    """Whether an operation is faster for all steps at once."""
    if x.operation == "matmul" and x.operands[1] not in moving:
        rows, count = x.size // x.shape[-1], x.operands[1].size
        is_short = isinstance(rows, int) and rows < _FULL_ROWS
        return is_short and isinstance(count, int) and count >= _SMALLEST_MATRIX
    return x.operation in operations.ELEMENTWISE and x.size == 1


def _repays(moved: Iterable[Expression], passed: int) -> bool:
    working = (x for x in moved if x.operands and x.operation not in VIEWS)
    work = (x.operands[1].size if x.operation == "matmul" else cost_of(x) for x in working)
    return bool(sum(work) > _PASSING * passed)


def _beneath_views(x: Expression) -> Expression:
    return _beneath_views(x.operands[0]) if x.operation in VIEWS else x


def _early(body: Several, entries: Several, moving: set[Expression]) -> list[Expression]:
    """Return the values that are worth computing before the loop, as the loop reads them."""
    ready, nodes = set(entries), in_order(body)
    for x in nodes:
        can_move = x in moving and (x.operation in VIEWS or _gains(x, moving))
        if can_move and ready.issuperset(moving.intersection(x.operands)):
            ready.add(x)
    read = [*body, *(operand for x in nodes if x not in ready for operand in x.operands)]
    passed = [x for x in dict.fromkeys(map(_beneath_views, read)) if x in ready and x.operands]
    return passed if _repays(moving.intersection(in_order(passed)), len(passed)) else []


def _late(following: Several, outputs: Several, moving: set[Expression]) -> list[Expression]:
    """Return the values that the loop must give, for `outputs` to be computed after it."""
    nodes, inside = [x for x in in_order(outputs) if x in moving], set(in_order(following))
    for x in reversed(nodes):
        if x in inside or not (x.operation == "reshape" or _gains(x, moving)):
            inside.update([x, *x.operands])
    moved = [x for x in nodes if x not in inside]
    read = dict.fromkeys([*outputs, *(operand for x in moved for operand in x.operands)])
    passed = [x for x in read if x in moving and x in inside]
    return passed if _repays(moved, len(passed) - len(outputs)) else [*outputs]


def _on(values: Several, given: Mapping[Expression, Expression]) -> list[Expression]:
    return list(substitute(dict(enumerate(values)), given).values())


def _leaves(name: str, likes: Iterable[Expression]) -> list[Expression]:
    return [leaf((name, at), x.shape, x.dtype) for at, x in enumerate(likes)]


def _split(
    node: Expression, results: Several, operands: Several, precision: DType
) -> dict[Expression, Expression]:
    """Return the results of a scan on these operands, with a part before and after its loop."""
    loop, body = node.setting, scans.body_of(node, results)
    given, count = dict(zip(loop.leaves, operands, strict=True)), len(loop.states)
    fixed, sequences = ({x: given[x] for x in group} for group in (loop.fixed, loop.entries))

    def at_all_steps(values: Several, stacks: Mapping[Expression, Expression]) -> Several:
        """Return values of the step, given `stacks` of others. What is outside stays unseen."""
        single, whole = _leaves("single", stacks), _leaves("whole", stacks.values())
        values = _on(values, dict(zip(stacks, single, strict=True)))
        found = over_rows(values, dict(zip(single, whole, strict=True)), loop.length)
        found = list(hoist(dict(enumerate(found)), precision).values())
        return _on(found, fixed | dict(zip(whole, stacks.values(), strict=True)))

    def moving() -> set[Expression]:
        return dependents(body, {*loop.states, *sequences}.__contains__)

    early = _early(body, loop.entries, moving())
    # Comparing a float is quicker than turning a byte into a mask.
    stored = [operations.cast(x, FLOAT) if x.kind == "b" else x for x in early]
    sequences |= zip(own := _leaves("early", stored), at_all_steps(stored, sequences), strict=True)
    body = _on(body, {x: operations.cast(y, x.dtype) for x, y in zip(early, own, strict=True)})
    following, outputs = body[:count], body[count:]
    late = [x for x in _late(following, outputs, moving()) if _beneath_views(x) not in sequences]
    steady = set(in_order(body)) - moving()
    inside = list(hoist(dict(enumerate([*following, *late])), precision, steady).values())

    def step(states: Several, entries: Several) -> tuple[Several, Several]:
        now = dict(zip((*loop.states, *sequences), (*states, *entries), strict=True))
        found = _on(inside, fixed | now)
        return found[:count], found[count:]

    finals, stacks = scans.scan(
        step, operands[:count], [*sequences.values()], loop.length, reverse=loop.reverse
    )
    after = iter(at_all_steps(outputs, sequences | dict(zip(late, stacks, strict=True))))
    return {x: finals[x.setting] if x.operation == "final" else next(after) for x in results}
