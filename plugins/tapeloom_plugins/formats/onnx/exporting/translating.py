"""Writing traced expressions as ONNX nodes."""

import graphlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.elements import ELEMENTS
from tapeloom_plugins.formats.onnx.exporting.free_axes import FreeAxes, varying
from tapeloom_plugins.formats.onnx.exporting.writing import END, Export, tensor_type
from tapeloom_plugins.formulas.expressions import Expression, dtype_of, in_order
from tapeloom_plugins.formulas.formula import Formula

_Aligned: TypeAlias = tuple[Expression, ...]
"""The expression at one place of a formula, in each trial."""
_DRAWS = {"random": "RandomUniformLike", "standard_normal": "RandomNormalLike"}


def structure(formula: Formula) -> int:
    """Return a hash of a formula that leaves out its sizes and the values of its constants."""
    hashes: dict[Expression, int] = {}
    for node in in_order(formula.outputs.values()):
        setting = None if node.operation == "constant" else node.setting
        if node.operation == "random":
            setting = node.setting.order, node.setting.method
        if node.operation == "slice":
            setting = node.setting.axis, str(node.setting.positions.step)  # -1 hashes as -2 does.
        operands = [hashes[operand] for operand in node.operands]
        hashes[node] = hash((node.operation, node.ndim, node.kind, setting, *operands))
    return hash(tuple(hashes[root] for root in formula.outputs.values()))


def _operands(aligned: _Aligned) -> list[_Aligned]:
    return list(zip(*(each.operands for each in aligned), strict=True))


def translate(
    node: Export,
    trials: Sequence[Formula],
    leaves: Mapping[str, str],
    free: FreeAxes,
    loop: tuple[Export, Mapping[str, str]] | None = None,
) -> dict[str, str]:
    """Write a formula, and return the ONNX names of its outputs.

    Args:
        node: Where to write. Its dtype is that of the floats.
        trials: The formula at each trial size.
        leaves: ONNX names, by the leaves' names.
        free: The writer of sizes, for the same trials.
        loop: A loop's body and its own leaves. Only what depends on those is written there.
    """
    if len(set(map(structure, trials))) > 1:
        raise varying("its operations change with their sizes")
    body, moving_leaves = loop or (node, {})
    roots = {name: tuple(trial.outputs[name] for trial in trials) for name in trials[0].outputs}
    needs: dict[_Aligned, list[_Aligned]] = {}
    waiting = list(roots.values())
    while waiting:
        if (aligned := waiting.pop()) not in needs:
            needs[aligned] = _operands(aligned)
            waiting += needs[aligned]
    names: dict[_Aligned, str] = {}
    moving: set[_Aligned] = set()
    for aligned in graphlib.TopologicalSorter(needs).static_order():
        is_leaf, setting = aligned[0].operation == "leaf", aligned[0].setting
        if (is_leaf and setting in moving_leaves) or not moving.isdisjoint(needs[aligned]):
            moving.add(aligned)
        if is_leaf:
            names[aligned] = (moving_leaves if aligned in moving else leaves)[setting]
        else:
            operands = [names[operand] for operand in needs[aligned]]
            names[aligned] = _write(body if aligned in moving else node, aligned, operands, free)
            if node.hints is not None and len(trials) > 1:
                node.hints.types.setdefault(names[aligned], _type_of(node, aligned))
    return {name: names[root] for name, root in roots.items()}


def _type_of(node: Export, aligned: _Aligned) -> tuple[np.dtype[Any], list[int | None]]:
    axes = zip(*(each.shape for each in aligned), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    return dtype_of(aligned[0].kind, node.dtype), shape


def _write(node: Export, aligned: _Aligned, operands: list[str], free: FreeAxes) -> str:
    first, shapes = aligned[0], [each.shape for each in aligned]
    add, setting, dtype = node.add, first.setting, dtype_of(first.kind, node.dtype)
    match first.operation:
        case "constant":
            return free.constant([each.value for each in aligned])
        case "activate":
            return node.activate(setting.activation, operands[0])
        case "cast":
            return add("Cast", *operands, to=tensor_type(dtype))
        case "sum" | "max":
            return add(f"Reduce{first.operation.title()}", *operands, node.integers(*setting))
        case "argmax":
            return add("ArgMax", *_as_numbers(node, first, operands), axis=setting[0])
        case "cumsum" if first.ndim == 1 and first.kind == "i" and _are_ones(_operands(aligned)[0]):
            count = node.with_dtype(dtype)  # This is how `arange` is traced.
            return count.add(
                "Range", 1, count.add("Add", free.integer(*zip(*shapes, strict=True)), 1), 1
            )
        case "cumsum":
            return add("CumSum", *operands, node.constant(setting, "int64"))
        case "matmul":
            return add("MatMul", *operands)
        case "broadcast":
            return add("Expand", *operands, free.shape(shapes))
        case "reshape":
            return _reshape(node, aligned, operands[0], free)
        case "transpose":
            return add("Transpose", *operands, perm=setting)
        case "slice":
            return _slice(node, aligned, operands[0], free)
        case "concatenate":
            return add("Concat", *operands, axis=setting)
        case "gather" if len(operands) == 2:
            return add("Gather", *operands)
        case "gather":
            return add("GatherND", operands[0], _index_rows(node, aligned, operands, free))
        case "scatter":
            zeros = add("Expand", node.constant(0, dtype), free.shape(shapes))
            rows = _index_rows(node, aligned, operands, free)
            return add("ScatterND", zeros, rows, operands[0], reduction="add")
        case "random" if node.hints is not None:
            return _draw(node, setting.method, free.shape(shapes))
        case "random":
            raise tl.UsageError(
                "draws random numbers when it predicts, which a file cannot repeat. Draw them "
                "only if call.training."
            )
        case name if name not in ELEMENTS:
            raise tl.UsageError(f"uses the operation {name!r}, which has no ONNX form.")
        case name if name.startswith(("less", "greater")):
            operands = _as_numbers(node, first, operands)
    typed = node.with_dtype(dtype_of(first.operands[-1].kind, node.dtype))
    return ELEMENTS[first.operation](typed, *operands)


def _draw(node: Export, method: str, shape: str) -> str:
    """Return new random numbers in each run, as a method of NumPy's generator would give them."""
    if method not in _DRAWS:
        raise tl.UsageError(
            f"draws from call.random.{method}, which ONNX lacks. Use random, uniform, normal or "
            "standard_normal."
        )
    return node.add(_DRAWS[method], node.add("Expand", 0, shape))


def _are_ones(aligned: _Aligned) -> bool:
    return all(each.number == 1 for each in aligned)


def _as_numbers(node: Export, expression: Expression, operands: list[str]) -> list[str]:
    """ONNX gives truth values no order."""
    if expression.operands[0].kind != "b":
        return operands
    return [node.add("Cast", operand, to=tensor_type("int32")) for operand in operands]


def _reshape(node: Export, aligned: _Aligned, x: str, free: FreeAxes) -> str:
    """Where only axes of size 1 come and go, no size need be named."""
    old, new = (
        list(zip(*(each.shape for each in side), strict=True))
        for side in (_operands(aligned)[0], aligned)
    )
    one = (1,) * len(aligned)
    if [sizes for sizes in old if sizes != one] != [sizes for sizes in new if sizes != one]:
        return node.add("Reshape", x, free.shape([each.shape for each in aligned]), allowzero=1)
    for operator, shape in (("Squeeze", old), ("Unsqueeze", new)):
        if axes := [axis for axis, sizes in enumerate(shape) if sizes == one]:
            x = node.add(operator, x, node.integers(*axes))
    return x


def _slice(node: Export, aligned: _Aligned, x: str, free: FreeAxes) -> str:
    """Prefer a fixed bound, from the start or from the end. ONNX clamps it as Python does."""
    axis, step = aligned[0].setting.axis, aligned[0].setting.positions.step
    ranges = [each.setting.positions for each in aligned]
    sizes = np.array([each.operands[0].shape[axis] for each in aligned])

    def bound(values: Any) -> str:
        for fixed in (max(values), min(values - sizes)):
            clamped = np.clip(fixed + sizes * (fixed < 0), 0, sizes)
            if (clamped == values).all():
                return node.integers(fixed)
        return free.shape([[value] for value in values])

    beyond = np.array([each.start + len(each) * step for each in ranges])
    if (beyond >= sizes if step > 0 else beyond < 0).all():
        stop = node.integers(END if step > 0 else -END)
    else:
        stop = bound([each.stop for each in ranges])
    start = bound([each.start for each in ranges])
    return node.add("Slice", x, start, stop, node.integers(axis), node.integers(step))


def _index_rows(node: Export, aligned: _Aligned, operands: list[str], free: FreeAxes) -> str:
    """Return the indices of a gather or scatter, broadcast and stacked along a new last axis."""
    add, last = node.add, node.integers(-1)
    shape = free.shape([np.broadcast_shapes(*(i.shape for i in e.operands[1:])) for e in aligned])
    columns = [add("Unsqueeze", add("Expand", index, shape), last) for index in operands[1:]]
    return add("Concat", *columns, axis=-1)
