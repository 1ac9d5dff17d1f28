"""Forward-mode differentiation, with the same table of slopes as reverse mode.

A value's *tangent* is its derivative along one direction of the leaves. The tangent of a result is
a column of its Jacobian, and that of a gradient is a column of the Hessian.
"""

import functools
from collections.abc import Mapping

import tapeloom as tl
from tapeloom_plugins.formulas import derivatives, operations, scans
from tapeloom_plugins.formulas.expressions import Expression, leaf, replaced
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.operations import elementwise, zeros
from tapeloom_plugins.formulas.recording import explaining
from tapeloom_plugins.formulas.scans import Several
from tapeloom_plugins.formulas.tracer import Tracer, expression_of

_LINEAR = operations.MOVES | {"sum", "cumsum", "concatenate", "scatter"}
_chain = functools.partial(elementwise, "chain")


def tangents(
    roots: Several, seeds: Mapping[Expression, Expression]
) -> tuple[list[Expression], list[Expression]]:
    """Return `roots` and their tangents, given the tangents of some leaves.

    A scan becomes one that carries both, so the roots that come back share their work with the
    tangents.

    Raises:
        UsageError: If an operation has no tangent, such as a `slope` that cannot be traced.
    """
    varying, results = derivatives.varying_with(roots, seeds), scans.results_in(roots)
    values: dict[Expression, Expression] = {}
    found = dict(seeds)
    for node in scans.with_results(roots, results):
        if node in values:
            continue
        values[node] = new = node.on(values[x] for x in node.operands)
        given = [found.get(x) for x in node.operands]
        if node not in varying or not any(given):
            continue
        if node.operation == "scan":
            plain, slopes = _through_time(new, results[node], given)
            values, found = values | plain, found | slopes
        else:
            found[node] = _tangent(new, given)
    return [values[x] for x in roots], [found.get(x) or zeros(x.shape, x.dtype) for x in roots]


def _tangent(node: Expression, given: list[Expression | None]) -> Expression:
    name, pairs = node.operation, list(zip(node.operands, given, strict=True))
    if name in _LINEAR:  # The same operation on the tangents, with the same indices.
        return node.on(t or (zeros(x.shape, x.dtype) if x.kind == "f" else x) for x, t in pairs)
    if name in derivatives.SLOPES or name == "activate":
        terms = [_chain(s, t) for s, t in zip(derivatives.slopes_of(node), given, strict=True) if t]
    elif name == "slope":
        terms = [_slope_tangent(node, given)]
    elif name == "matmul":
        (a, of_a), (b, of_b) = pairs
        terms = [operations.matmul(x, y) for x, y in ((of_a, b), (a, of_b)) if x and y]
    elif name in ("max", "prod", "cumprod") and given[0]:
        # A gradient is linear in its seed, so its own gradient by that seed is the tangent.
        x, seed = (leaf(("of", at), y.shape, y.dtype) for at, y in enumerate((given[0], node)))
        (back,) = derivatives.gradients([(node.on([x]), seed)], [x])
        terms = replaced(derivatives.gradients([(back, given[0])], [seed]), {x: node.operands[0]})
    else:
        raise tl.UsageError(f"The operation {name!r} has no tangent.")
    total = operations.total(terms)
    return operations.broadcast(operations.cast(total, node.dtype), node.shape)


def _slope_tangent(node: Expression, given: list[Expression | None]) -> Expression:
    """Trace an activation's own `slope`, and differentiate that."""
    x, y, *ways = (leaf(("slope", at), node.shape, node.dtype) for at in range(4))
    with explaining(method := node.setting.owner.slope, "float64"):
        slope = expression_of(method(node.setting.activation, xp, Tracer(x), Tracer(y)))
    real = [*node.operands, *(tangent or zeros(node.shape, node.dtype) for tangent in given)]
    found = tangents([slope], dict(zip((x, y), ways, strict=True)))[1][0]
    return replaced([found], dict(zip((x, y, *ways), real, strict=True)))[0]


def _through_time(
    node: Expression, results: Several, given: list[Expression | None]
) -> tuple[dict[Expression, Expression], dict[Expression, Expression]]:
    """Return a scan's results anew, and the tangents of some, given those of the operands."""
    loop, (starts, sequences, fixed) = node.setting, scans.operands_of(node)
    outer = {own: tangent for own, tangent in zip(loop.leaves, given, strict=True) if tangent}
    varying = derivatives.varying_leaves(loop, outer)
    states, entries, others = (
        [x for x in group if x in varying] for group in (loop.states, loop.entries, loop.fixed)
    )
    seeds = {
        x: leaf(("tangent", at), x.shape, x.dtype)
        for at, x in enumerate([*states, *entries, *others])
    }
    values, slopes = tangents(scans.body_of(node, results), seeds)
    count, stacked = len(starts), [x for x in results if x.operation == "steps"]
    following = [*values[:count], *(slopes[loop.states.index(x)] for x in states)]
    roots = [*following, *values[count:], *slopes[count:]]
    read = [*loop.states, *map(seeds.__getitem__, states)]
    read += [*loop.entries, *map(seeds.__getitem__, entries)]
    known = dict(zip(loop.fixed, fixed, strict=True)) | {seeds[x]: outer[x] for x in others}
    step = scans.as_step(read, roots, known)
    starts = [*starts, *(outer.get(x) or zeros(x.shape, x.dtype) for x in states)]
    sequences = [*sequences, *map(outer.__getitem__, entries)]
    both = scans.scan(step, starts, sequences, loop.length, reverse=loop.reverse)
    ends = dict(zip(map(loop.states.index, states), both.finals[count:], strict=True))
    found = {x: ends[x.setting] for x in results if x.operation == "final" and x.setting in ends}
    stacks = zip(stacked, slopes[count:], both.outputs[len(stacked) :], strict=True)
    found |= {x: stack for x, slope, stack in stacks if slope.number != 0}
    return scans.by_result(results, both), found
