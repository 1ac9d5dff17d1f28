"""ONNX's sequences, as scripted PyTorch uses them for lists of time steps.

A list is held as its entries stacked along a new first axis, so they must have one shape.
"""

import numpy as np

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results, UnknownValueError
from tapeloom_plugins.formats.onnx.importing.translation import ScopedOperator
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.branch import If


def moved(operator: Operator, value: str, source: int, target: int, rank: int | None) -> str:
    """Return a value with one axis moved to another place."""
    if source == target:
        return value
    if rank is None:
        raise UnknownValueError(f"needs the number of axes of {value!r} to be known.")
    if not -rank <= min(source, target) <= max(source, target) < rank:
        raise tl.UsageError(f"asks for axis {source or target} of a value with {rank} axes.")
    order = list(range(rank))
    order.insert(target % rank, order.pop(source))
    return str(operator.add(tl.layers.Transpose(tuple(order)), value))


def rank_of(operator: ScopedOperator, value: str) -> int | None:
    """Return a value's number of axes, if that is known."""
    shape = operator.scope.values.describe(value)[1]
    return None if shape is None else len(shape)


def extended(operator: ScopedOperator, entries: str, more: str) -> str:
    """Return one list after another."""
    if operator.scope.makers.get(entries) == "SequenceEmpty":
        return more
    # An empty list does not know the shape of its entries, so it cannot be concatenated.
    joined = Node("join", tl.layers.Concatenate(0), ("entries", "more"), ("both",))
    both, only = Body.of(joined.reads(), [joined], ["both"]), Body.of(joined.reads(), [], ["more"])
    has_any = operator.add(tl.layers.Cast("bool"), operator.add(tl.layers.Shape(0, 1), entries))
    return str(operator.add(If(both, only, at_binding=True), has_any, entries, more))


def empty(operator: Operator) -> Results:
    """SequenceEmpty."""
    operator.attribute("dtype")  # The first entry decides it.
    return operator.add(tl.layers.Constant(np.zeros(0)))


def construct(operator: Operator) -> Results:
    """SequenceConstruct."""
    entries = [operator.add(tl.layers.Unsqueeze(0), value) for value in operator.inputs]
    return operator.add(tl.layers.Concatenate(0), *entries)


def append(operator: ScopedOperator) -> Results:
    """SequenceInsert."""
    if operator.input(2):
        operator.refuse("a position")
    more = operator.add(tl.layers.Unsqueeze(0), operator.input(1))
    return extended(operator, str(operator.input(0)), more)


def entry(operator: Operator) -> Results:
    """SequenceAt."""
    position = operator.input(1)
    if operator.known_shape(1) != ():
        position = operator.add(tl.layers.Reshape(()), position)
    return operator.add(tl.layers.Gather(0), operator.input(0), position)


def length(operator: Operator) -> Results:
    """SequenceLength."""
    return operator.add(tl.layers.Squeeze(0), operator.add(tl.layers.Shape(0, 1), *operator.inputs))


def from_tensor(operator: ScopedOperator) -> Results:
    """SplitToSequence, into entries of one size."""
    x, axis, split = str(operator.input(0)), operator.attribute("axis", 0), operator.constant(1)
    rank, add, layers = rank_of(operator, x), operator.add, tl.layers
    sizes = {1} if split is None else set(split.reshape(-1).tolist())
    if (operator.input(1) and split is None) or len(sizes) != 1:
        raise tl.UsageError("needs to split into entries of one constant size.")
    # ONNX Runtime also drops the axis if the size is given as a scalar, which PyTorch relies on.
    if not operator.attribute("keepdims", 1) and sizes == {1} and (split is None or not split.ndim):
        return moved(operator, x, axis, 0, rank)
    parts = [add(layers.Shape(0, axis), x), [-1, *sizes]]
    parts += [add(layers.Shape(axis + 1), x)] if axis + 1 else []
    entries = add(layers.Reshape(), x, add(layers.Concatenate(0), *parts))
    return moved(operator, entries, axis - (axis < 0), 0, rank and rank + 1)


def to_tensor(operator: ScopedOperator) -> Results:
    """ConcatFromSequence."""
    entries, axis = str(operator.input(0)), operator.attribute("axis")
    rank, add, layers = rank_of(operator, entries), operator.add, tl.layers
    if operator.attribute("new_axis", 0):
        return moved(operator, entries, 0, axis, rank)
    at = axis - (axis < 0)  # The list's axis goes just before the one that it is merged with.
    separate = moved(operator, entries, 0, at, rank)
    first, second = (add(layers.Shape(n, n + 1 or None), separate) for n in (at, at + 1))
    sizes = [add(layers.Shape(0, at), separate), add(layers.Multiply(), first, second)]
    sizes += [add(layers.Shape(at + 2), separate)] if at + 2 else []
    return add(layers.Reshape(None, True), separate, add(layers.Concatenate(0), *sizes))
