"""Whether a formula treats each row of the batch alike and by itself."""

import math

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import scans
from tapeloom_plugins.formulas.expressions import Expression, in_order
from tapeloom_plugins.formulas.operations import ELEMENTWISE
from tapeloom_plugins.formulas.specialising import assumed_equal


def keeps_rows_apart(roots: scans.Several, batch: sizes.Size) -> bool:
    """Whether the rows' results are those of the formula at a batch of 1.

    The batch must stay the slowest part of one axis in every value, and nothing may act along it.
    """

    def axis_of(x: Expression) -> int | None:
        return next((at for at, n in enumerate(x.shape) if batch in sizes.free_axes([n])), None)

    if batch in sizes.free_axes(size for pair in assumed_equal(roots) for size in pair):
        return False
    numbering: set[Expression] = set()  # Values that hold each row's own number.
    for node in in_order(roots):
        axis, name = axis_of(node), node.operation
        if axis is not None:
            rest = [node.shape[axis] // batch, *node.shape[axis + 1 :]]
            if batch in sizes.free_axes(rest):
                return False
        if name == "arange" and batch in node.shape:
            numbering.add(node)
        elif name in ("size", "arange") and batch in sizes.free_axes([node.setting, *node.shape]):
            return False
        for at, x in enumerate(node.operands):
            own = axis_of(x)
            if x in numbering and name in ("reshape", "broadcast"):
                numbering.add(node)
            if name == "gather" and own is not None and not at:
                picks = node.operands[1:][max(own - node.setting, 0) :][:1] * (own >= node.setting)
                is_kept = axis is not None and all(
                    pick in numbering and x.shape[own] == batch for pick in picks
                )
            elif x in numbering and node not in numbering:
                is_kept = name == "gather" and axis_of(node.operands[0]) == node.setting + at - 1
            else:
                is_kept = (
                    own is None
                    or name == "scan"
                    or (axis is not None and _passes(node, x, own, axis))
                )
            if not is_kept:
                return False
    for node, results in scans.results_in(roots).items():
        if batch in sizes.free_axes([node.setting.length]):
            return False
        if not keeps_rows_apart(scans.body_of(node, results), batch):
            return False
    return numbering.isdisjoint(roots)


def terms_of(x: Expression, batch: sizes.Size) -> list[Expression] | None:
    """Return what a value adds up over the batch, or None if it is not just such sums."""
    if batch in sizes.free_axes(x.shape):
        return None
    if x.operation == "size":
        return None if batch in sizes.free_axes([x.setting // batch]) else []
    if x.operation == "sum" and batch in (x.operands[0].shape[axis] for axis in x.setting):
        return [*x.operands]
    is_scaled = x.operation == "multiply" and x.operands[1].number is not None
    if not is_scaled and x.operation not in ("concatenate", "reshape", "broadcast", "cast"):
        return None
    found = [terms_of(part, batch) for part in x.operands[: 1 if is_scaled else None]]
    return (
        None if None in found or x.kind != "f" else [term for each in found for term in each or ()]
    )


def _passes(node: Expression, operand: Expression, old: int, new: int) -> bool:
    """Whether an operation takes the batch from an operand's axis `old` to its own axis `new`."""
    match node.operation:
        case "reshape":
            return math.prod(operand.shape[:old]) == math.prod(node.shape[:new])
        case "slice" | "windows":
            return bool(node.setting.axis != old)
        case "concatenate" | "cumsum" | "cumprod":
            return bool(node.setting != old)
        case "matmul":
            return node.operands[0].shape[-1] != operand.shape[old]
    plain = ("broadcast", "transpose", "sum", "prod", "max", "argmax", "gather")
    return node.operation in ELEMENTWISE or node.operation in plain
