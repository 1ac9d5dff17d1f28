"""Writing a choice between whole arrays as an If, so that only the side that is taken runs."""

import collections
import functools
from collections.abc import Container, Sequence

from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.formulas.expressions import Expression, in_order, make
from tapeloom_plugins.formulas.operations import broadcast


def write_choices(
    node: Export, outputs: Sequence[Expression], written: dict[Expression, str]
) -> list[str]:
    """Do as `translate` does, but with one If for the outputs that a single condition chooses."""
    groups, others = collections.defaultdict[Expression, list[Expression]](list), list[Expression]()
    for x in dict.fromkeys(outputs):
        is_choice = x.operation == "where" and not x.operands[0].shape and x not in written
        (groups[x.operands[0]] if is_choice else others).append(x)
    conditions = translate(node, [*groups, *others], written=written)

    def write(group: list[Expression], inside: Export, side: int) -> list[str]:
        chosen = [broadcast(x.operands[1 + side], x.shape) for x in group]
        return write_choices(inside, chosen, dict(written))

    for condition, group in zip(conditions, groups.values(), strict=False):
        names = node.branch(condition, functools.partial(write, group), group)
        written |= zip(group, names, strict=True)
    return [written[x] for x in outputs]


def with_plain_products(
    roots: Sequence[Expression], kept: Container[Expression]
) -> list[Expression]:
    """Return expressions with a product for each `chain`, but for those within what is `kept`."""
    new: dict[Expression, Expression] = {}
    for x in in_order(roots, kept):
        operation = "multiply" if x.operation == "chain" else x.operation
        new[x] = make(operation, [new.get(k, k) for k in x.operands], x.shape, x.dtype, x.setting)
    return [new.get(x, x) for x in roots]
