"""Writing some primitives with others, so that every nest is a map or a reduction."""

from collections.abc import Mapping
from typing import TypeVar

from tapeloom_plugins.backends.numba.nests import products
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import Expression, constant, in_order, make
from tapeloom_plugins.formulas.operations import elementwise, reshape, transpose

_Key = TypeVar("_Key")


def lower(roots: Mapping[_Key, Expression]) -> dict[_Key, Expression]:
    """Return `roots` without matrix products, running sums or `argmax`."""
    new: dict[Expression, Expression] = {}
    for node in in_order(roots.values()):
        new[node] = _lowered(node, [new[operand] for operand in node.operands])
    return {key: new[root] for key, root in roots.items()}


def _lowered(node: Expression, operands: list[Expression]) -> Expression:
    match node.operation:
        case "scan" | "steps":
            return scans.rewritten(node, operands, lower)
        case "matmul":
            left, right = operands
            right = reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
            terms = elementwise("multiply", reshape(left, (*left.shape, 1)), right)
            return reshape(operations.reduce("sum", terms, [terms.ndim - 2]), node.shape)
        case "product" | "pack":
            return products.without_copies(node, operands)
        case "transpose":
            moved = [axis for axis in node.setting if operands[0].shape[axis] != 1]
            if moved == sorted(moved):
                return reshape(operands[0], node.shape)
        case "cumsum" | "cumprod":
            return _running(operands[0], node.setting, is_sum=node.operation == "cumsum")
        case "argmax":
            return _argmax(operands[0], *node.setting)
    return make(node.operation, operands, node.shape, node.dtype, node.setting)


def _running(x: Expression, axis: int, *, is_sum: bool) -> Expression:
    def step(totals: scans.Several, entries: scans.Several) -> scans.Scanned:
        total = elementwise("add" if is_sum else "multiply", *totals, *entries)
        return scans.Scanned([total], [total])

    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    sequence = transpose(x, order)
    start = operations.broadcast(constant(not is_sum, x.dtype), sequence.shape[1:])
    (totals,) = scans.scan(step, [start], [sequence], x.shape[axis]).outputs
    return transpose(totals, [order.index(at) for at in range(x.ndim)])


def _argmax(x: Expression, axis: int) -> Expression:
    """Find the first place that holds the maximum or a NaN, as the one with most after it."""
    is_largest = elementwise("equal", x, operations.reduce("max", x, [axis]))
    is_chosen = elementwise("logical_or", is_largest, elementwise("not_equal", x, x))
    size = operations.of_size(x.shape[axis])
    places = reshape(operations.arange(x.shape[axis]), (x.shape[axis], *[1] * (x.ndim - axis - 1)))
    left = elementwise("where", is_chosen, elementwise("subtract", size, places), constant(0))
    return elementwise("subtract", size, operations.reduce("max", left, [axis]))
