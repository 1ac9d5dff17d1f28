"""Building a formula again: at real sizes of its free axes, or on other leaves."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import array_calls, operations, scans, stable
from tapeloom_plugins.formulas.expressions import Expression, dependents, in_order, make

_Key = TypeVar("_Key")


def specialise(
    roots: Mapping[_Key, Expression],
    axes: Mapping[sizes.Size, sizes.Length],
    leaves: Mapping[Expression, Expression] | None = None,
) -> dict[_Key, Expression]:
    """Return `roots` at these sizes, and on these `leaves`, with all that then simplifies.

    An axis that is not in `axes` stays free.

    Raises:
        ValueError: If shapes that might have agreed turn out not to.
        IndexError: If a position turns out to be beyond its axis.
    """
    known: dict[int, int] = {}

    def real(size: int) -> int:
        if axes and isinstance(size, sizes.Size) and size not in known:
            known[size] = sizes.evaluate(size, {k: axes.get(k, k) for k in sizes.free_axes([size])})
        return known.get(size, size)

    new = dict(leaves or {})
    for node in in_order(roots.values(), new):
        operands, shape = [new[each] for each in node.operands], tuple(map(real, node.shape))
        name, setting = node.operation, node.setting
        match name:
            case "size":
                result = operations.of_size(real(setting))
            case "arange":
                result = operations.arange(*shape)
            case "cast":
                result = operations.cast(operands[0], node.dtype)
            case "activate" | "slope":
                result = operations.elementwise(name, *operands, setting=setting)
            case _ if name in operations.ELEMENTWISE:
                result = stable.apply(name, *operands)
            case "sum" | "prod" | "max" | "argmax":
                result = operations.reduce(name, operands[0], setting)
            case "broadcast" | "reshape":
                result = getattr(operations, name)(operands[0], shape)
            case "transpose":
                result = operations.transpose(operands[0], setting)
            case "slice":
                bounds = slice(real(setting.start), real(setting.stop), setting.step)
                result = operations.cut(operands[0], setting.axis, bounds)
            case "concatenate":
                result = operations.concatenate(operands, setting, math.inf)
            case "gather":
                result = operations.gather(operands[0], operands[1:], setting)
            case "scan" | "steps":
                result = scans.rewritten(node, operands, lambda step: specialise(step, axes))
            case "cumprod":
                result = operations.accumulate(name, operands[0], setting)
            case "windows":
                result = operations.windows(operands[0], setting)
            case "matmul":
                result = operations.matmul(*operands)
            case _:
                result = make(name, operands, shape, node.dtype, setting)
        if result.shape != shape:
            raise ValueError(f"{name} gives shape {result.shape}, and not {shape}")
        new[node] = result
    return {name: new[root] for name, root in roots.items()}


def assumed_equal(roots: scans.Several) -> set[tuple[int, int]]:
    """Return the pairs of free sizes that must be equal for `roots` to hold as they stand.

    Where a pair is not, an axis has turned out to be of size 1 and to broadcast, or the code fails.
    """
    pairs: set[tuple[int, int]] = set()
    for node in in_order(roots):
        name = node.operation
        for x in node.operands:
            lined_up = list(zip(x.shape[::-1], node.shape[::-1], strict=False))
            if name in operations.ELEMENTWISE or name == "broadcast":
                pairs.update(pair for pair in lined_up if pair[0] != 1)
            elif name == "matmul":
                pairs.update(pair for pair in lined_up[2:] if pair[0] != 1)
                pairs.add((node.operands[0].shape[-1], node.operands[1].shape[-2]))
            elif name == "concatenate":
                pairs.update(p for at, p in enumerate(lined_up[::-1]) if at != node.setting)
            elif name == "reshape":
                pairs.add((x.size, node.size))
        if name in ("gather", "scatter"):
            shape = operations.broadcast_shapes(*(x.shape for x in node.operands[1:]))
            found = (zip(x.shape[::-1], shape[::-1], strict=False) for x in node.operands[1:])
            pairs.update(pair for each in found for pair in each if pair[0] != 1)
        if name == "scan":
            pairs.update((x.shape[0], node.setting.length) for x in scans.operands_of(node)[1])
    for node, results in scans.results_in(roots).items():
        pairs |= assumed_equal(scans.body_of(node, results))
    return {(a, b) for a, b in pairs if a != b}


def reads_unset_memory(roots: Mapping[_Key, Expression]) -> list[_Key]:
    """Return the roots that read an element which was never assigned. Sizes must be real."""
    suspects = dependents(roots.values(), lambda node: node.operation == "unset")
    flags: dict[Expression, np.ndarray] = {}
    for node in in_order([root for root in roots.values() if root in suspects]):
        if node not in suspects:
            continue
        given = [flags.get(x, np.broadcast_to(False, x.shape)) for x in node.operands]
        indices = [
            array_calls.fold(index) for index in node.operands[1:] * (node.operation == "gather")
        ]
        if node.operation == "concatenate":
            flags[node] = np.concatenate(given, node.setting)
        elif node.operation == "gather" and all(indices):
            arrays = (
                np.broadcast_to(operations.unbroadcast(i).value, i.shape) for i in indices if i
            )
            flags[node] = given[0][(slice(None),) * node.setting + tuple(arrays)]
        elif node.operation in operations.MOVES - {"gather"}:
            flags[node] = array_calls.view(node, np, given[0])
        elif node.operation == "where":  # The condition decides, as with `out=` and `where=`.
            flags[node] = np.broadcast_to(given[0] | (given[1] & given[2]), node.shape)
        else:
            is_unset = node.operation == "unset" or any(each.any() for each in given)
            flags[node] = np.broadcast_to(is_unset, node.shape)
    return [name for name, root in roots.items() if root in flags and flags[root].any()]
