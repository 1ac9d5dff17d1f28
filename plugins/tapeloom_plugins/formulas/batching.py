"""Turning the expression of one row into that of many, for an array module to run."""

from collections.abc import Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import Expression, make
from tapeloom_plugins.formulas.operations import broadcast, reshape
from tapeloom_plugins.formulas.scans import Several

_ALONG_AXES = ("sum", "prod", "max", "argmax")
_ALONG_AN_AXIS = ("concatenate", "cumsum", "cumprod")


def over_rows(
    roots: Several,
    by_row: Mapping[Expression, Expression],
    rows: int,
    shared: Mapping[Expression, Expression] | None = None,
) -> list[Expression]:
    """Return `roots` with a new first axis of rows, as JAX's `vmap` does.

    Args:
        roots: Expressions for one row.
        by_row: For the leaves that differ from row to row, their values with that axis.
        rows: Its size.
        shared: Replacements for other leaves.
    """
    new, results = {**by_row, **(shared or {})}, scans.results_in(roots)
    stacked = set(by_row)

    def whole(x: Expression) -> Expression:
        return broadcast(new[x], (rows, *x.shape))

    for node in scans.with_results(roots, results):
        if node in new:
            continue
        if stacked.isdisjoint(node.operands):
            new[node] = node.on(new[x] for x in node.operands)
        elif node.operation == "scan":
            given = {own: new[x] for own, x in zip(node.setting.leaves, node.operands, strict=True)}
            pairs = zip(node.setting.leaves, node.operands, strict=True)
            new |= _scan(node, results[node], given, {k for k, x in pairs if x in stacked}, rows)
            stacked.update(results[node])
        else:
            operands = [whole(x) if x in stacked else new[x] for x in node.operands]
            new[node] = _stacked(node, operands, rows)
            stacked.add(node)
    return list(map(whole, roots))


def _stacked(node: Expression, operands: list[Expression], rows: int) -> Expression:
    """Return one operation for all rows. An operand that has gained an axis differs by row."""
    name, setting, shape = node.operation, node.setting, (rows, *node.shape)
    pairs = list(zip(node.operands, operands, strict=True))

    def lined_up(old: Expression, x: Expression, ndim: int) -> Expression:
        return x if x.ndim == old.ndim else reshape(x, (rows, *[1] * (ndim - old.ndim), *old.shape))

    if name in operations.ELEMENTWISE or name in ("broadcast", "matmul"):
        operands = [lined_up(old, x, node.ndim) for old, x in pairs]
        return make(name, operands, shape, node.dtype, setting)
    if name in ("gather", "scatter"):  # The rows become one more index.
        ndim = max(index.ndim for index in node.operands[1:])
        indices = [reshape(operations.arange(rows), (rows, *[1] * ndim))]
        indices += [lined_up(old, x, ndim) for old, x in pairs[1:]]
        x = _moved(broadcast(operands[0], (rows, *node.operands[0].shape)), 0, setting)
        inner = (*node.shape[:setting], rows, *node.shape[setting:])
        return _moved(make(name, [x, *indices], inner, node.dtype, setting), setting, 0)
    if name in ("slice", "windows"):
        setting = attrs.evolve(setting, axis=setting.axis + 1)
    elif name in (*_ALONG_AXES, "transpose"):
        setting = (*[0] * (name == "transpose"), *(axis + 1 for axis in setting))
    elif name in _ALONG_AN_AXIS:
        setting += 1
    elif name != "reshape":
        raise tl.UsageError(f"The operation {name!r} cannot run on many rows at once.")
    operands = [broadcast(x, (rows, *old.shape)) for old, x in pairs]
    return make(name, operands, shape, node.dtype, setting)


def _moved(x: Expression, source: int, target: int) -> Expression:
    order = [axis for axis in range(x.ndim) if axis != source]
    return operations.transpose(x, np.insert(order, target, source).astype(int).tolist())


def _scan(
    node: Expression,
    results: Several,
    given: dict[Expression, Expression],
    stacked: set[Expression],
    rows: int,
) -> dict[Expression, Expression]:
    """Return a scan's results. `given` has its operands by leaf, of which some are `stacked`."""
    loop, body = node.setting, scans.body_of(node, results)
    stacked = stacked | set(loop.states)

    def step(states: Several, entries: Several) -> tuple[Several, Several]:
        now = given | dict(zip((*loop.states, *loop.entries), (*states, *entries), strict=True))
        by_row = {own: now.pop(own) for own in stacked}
        found = over_rows(body, by_row, rows, now)
        return found[: len(states)], found[len(states) :]

    starts = [broadcast(given[x], (rows, *x.shape)) for x in loop.states]
    sequences = [_moved(given[x], 0, 1) if x in stacked else given[x] for x in loop.entries]
    finals, outputs = scans.scan(step, starts, sequences, loop.length, reverse=loop.reverse)
    return scans.by_result(results, scans.Scanned(finals, [_moved(x, 0, 1) for x in outputs]))
