"""Gradients of the operators that only move, repeat or drop elements."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.training.backward import Back, Rule


def _reshape(back: Back, position: int) -> str:
    return back.reshape(back.gradient, back.shape(back.x))


def _transpose(back: Back, position: int) -> str:
    order = back.setting("perm")
    return back.add("Transpose", back.gradient, perm=order and np.argsort(order).tolist())


def _expand(back: Back, position: int) -> str:
    shape = back.values.shape
    return back.sum_to(back.gradient, shape(back.y), back.x, shape(back.x))


def _concatenate(back: Back, position: int) -> str:
    parts, axis = back.operation.inputs, back.setting("axis")
    if not back.shared:
        sizes = back.sizes(*(back.shape(part, axis, axis + 1 or None) for part in parts))
        pieces = back.export.add_many("Split", len(parts), back.gradient, sizes, axis=axis)
        back.shared.update(enumerate(pieces))
    return str(back.shared[position])


def _split(back: Back, position: int) -> str:
    parts = (back.backward.gradient_of(back.export, name) for name in back.operation.outputs)
    return back.add("Concat", *parts, axis=back.setting("axis", 0))


def scattered(back: Back, places: str, *, spare: int = 0) -> str:
    """Add each element of the gradient at its place in the flattened input.

    The first `spare` places come before the input's, and are dropped.
    """
    add, integers = back.add, back.integers
    zeros = add("Expand", 0, add("Add", add("Size", back.x), integers(spare)))
    # ONNX Runtime shares a ScatterND among threads, which can lose sums at repeated places.
    flat = (back.reshape(value, -1) for value in (places, back.gradient))
    sums = add("ScatterElements", zeros, *flat, reduction="add")
    sums = add("Slice", sums, integers(spare), back.shape(sums)) if spare else sums
    return back.reshape(sums, back.shape(back.x))


def _by_place(back: Back, position: int) -> str:
    """Run the operator on the elements' numbers, from 1, to see where each result came from."""
    whole, operation = back.export.with_dtype("int64"), back.operation
    numbers = whole.add("Range", 1, whole.add("Add", whole.add("Size", back.x), 1), 1)
    inputs = [back.reshape(numbers, back.shape(back.x)), *operation.inputs[1:]]
    if operation.name == "Pad":  # It then fills with 0, which is no element's number.
        inputs[2:3] = [""]
    places = whole.add(operation.name, *inputs, **operation.settings)
    if position:  # The value that Pad fills with.
        padding = back.add("Where", whole.add("Equal", places, 0), back.gradient, 0)
        return back.add("ReduceSum", padding, keepdims=0)
    return scattered(back, places, spare=1)


def _slice(back: Back, position: int) -> str:
    add, integers = back.add, back.integers
    starts, axes, steps = (back.input(at) for at in (1, 3, 4))
    is_dense = not steps or np.all(back.values.constant(steps) == 1)
    if not (axes and is_dense):
        return _by_place(back, position)
    sizes, kept = (add("Gather", back.shape(value), axes) for value in (back.x, back.y))
    starts = add("Where", add("Less", starts, integers(0)), add("Add", starts, sizes), starts)
    room = add("Sub", sizes, kept)
    before = add("Min", add("Max", starts, integers(0)), room)
    # Not Pad's own `axes`, which ONNX Runtime misreads when it moves a Transpose past it.
    missing = add("Sub", back.shape(back.x), back.shape(back.y))
    before = add("ScatterElements", missing, axes, before)
    return add("Pad", back.gradient, back.sizes(before, add("Sub", missing, before)))


def _gather(back: Back, position: int) -> str:
    """Work on (before, axis, after), so that a large table needs no number for each element."""
    add, axis = back.add, back.setting("axis", 0) % len(back.axes(back.x))
    before, after = (
        add("ReduceProd", back.sizes(1, back.shape(back.x, *span)))
        for span in ((0, axis), (axis + 1, None))
    )
    rows = back.reshape(back.input(1), 1, -1, 1)
    parts = back.reshape(back.gradient, before, back.shape(rows, 1, 2), after)
    zeros = add("Expand", 0, back.sizes(before, back.shape(back.x, axis, axis + 1), after))
    rows = add("Expand", rows, back.shape(parts))
    sums = add("ScatterElements", zeros, rows, parts, axis=1, reduction="add")
    return back.reshape(sums, back.shape(back.x))


def _scatter(back: Back, position: int) -> str:
    name, reduction = back.operation.name, back.setting("reduction", "none")
    if reduction not in ("none", "add"):
        raise tl.UsageError(f"has no gradient with the reduction {reduction!r}.")
    indices, axis = back.input(1), back.setting("axis")
    if position:
        return back.add(name.replace("Scatter", "Gather"), back.gradient, indices, axis=axis)
    if reduction == "add":
        return back.gradient
    return back.add(name, back.gradient, indices, back.filled(back.input(2), 0), axis=axis)


_PLACING = ("Pad", "GatherND", "GatherElements", "Tile", "Trilu")
RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(_PLACING, _by_place),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    "Transpose": _transpose,
    "Expand": _expand,
    "Concat": _concatenate,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
}
