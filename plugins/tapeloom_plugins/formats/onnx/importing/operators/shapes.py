"""Operators that make, rearrange, cut and index tensors."""

from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results

_REARRANGEMENTS: dict[str, tuple[str, dict[str, int | None]]] = {
    "Concat": ("Concatenate", {"axis": None}),
    "Gather": ("Gather", {"axis": 0}),
    "Identity": ("Identity", {}),
    "Shape": ("Shape", {"start": 0, "end": None}),
    "Transpose": ("Transpose", {"perm": None}),
}


def integers(operator: Operator, attribute: str, position: int) -> tuple[Any, str | None]:
    """Return (setting, input) for sizes or axes. Old opsets have them as an attribute."""
    if (stored := operator.constant(position)) is not None:
        return tuple(stored.reshape(-1).tolist()), None
    return operator.attribute(attribute), operator.input(position)


def rearrangement(operator: Operator) -> Results:
    """An operator whose attributes are a layer's settings."""
    name, defaults = _REARRANGEMENTS[operator.type]
    settings = [operator.attribute(*pair) for pair in defaults.items()]
    return operator.add(getattr(tl.layers, name)(*settings), *operator.inputs)


def with_sizes(operator: Operator) -> Results:
    """An operator that takes a tensor and one list of sizes or axes."""
    setting, given = integers(operator, "axes", 1)
    if operator.type == "Reshape":
        layer = tl.layers.Reshape(setting, bool(operator.attribute("allowzero", 0)))
    else:
        # To ONNX Runtime, squeezing an empty list of axes is squeezing all of size 1.
        unlisted = operator.type == "Squeeze" and setting == ()
        layer = getattr(tl.layers, operator.type)(None if unlisted else setting)
    return operator.add(layer, operator.input(0), given)


def filled(operator: Operator) -> Results:
    """ConstantOfShape."""
    value = operator.attribute("value", np.zeros(1, "float32")).reshape(())
    setting, given = integers(operator, "shape", 0)
    return operator.add(tl.layers.Expand(setting), value, given)


def tiled(operator: Operator) -> Results:
    """Tile: put an axis of size 1 before each axis, expand those, and merge each pair again."""
    add, layers, (x, repeats) = operator.add, tl.layers, operator.inputs
    sizes = add(layers.Shape(), x)
    ones = add(layers.Expand(), np.int64(1), add(layers.Shape(), sizes))

    def before_each_size(counts: str | None) -> str:
        columns = [add(layers.Unsqueeze((1,)), each) for each in (counts, sizes)]
        return add(layers.Reshape((-1,)), add(layers.Concatenate(1), *columns))

    paired = add(layers.Reshape(None, True), x, before_each_size(ones))
    copies = add(layers.Expand(), paired, before_each_size(repeats))
    return add(layers.Reshape(None, True), copies, add(layers.Multiply(), sizes, repeats))


def number_range(operator: Operator) -> Results:
    """Range."""
    operator.attribute("stash_type")  # It only concerns 16-bit floats, which are widened.
    return operator.add(tl.layers.Range(), *operator.inputs)


def flatten(operator: Operator) -> Results:
    """Flatten, which also merges the axes before `axis`."""
    x, axis = operator.input(0), operator.attribute("axis", 1)
    if axis == 0:
        return operator.add(tl.layers.Reshape((1, -1)), x)
    flat = operator.add(tl.layers.Flatten(axis), x)
    if axis == 1:
        return flat
    sizes = operator.add(tl.layers.Concatenate(), [-1], operator.add(tl.layers.Shape(-1), flat))
    return operator.add(tl.layers.Reshape(), flat, sizes)


def sliced(operator: Operator) -> Results:
    """Slice."""
    names = ("starts", "ends", "axes", "steps")
    settings, inputs = zip(
        *(integers(operator, n, at) for at, n in enumerate(names, 1)), strict=True
    )
    (starts, stops, axes, steps), (given, *others) = settings, inputs
    add, layers, x = operator.add, tl.layers, operator.input(0)
    if (inputs[3] or min(steps or [1]) < 0) and min(starts or [-2]) < -1:
        # Going backward from before the first element, ONNX takes that one, and Python none.
        chosen = inputs[2] or axes or np.arange(operator.shape(1)[0])
        sizes = add(layers.Gather(), add(layers.Shape(), x), chosen)
        starts, given = None, add(layers.Maximum(), given or starts, add(layers.Negate(), sizes))
    return add(layers.Slice(starts, stops, axes, steps), x, given, *others)


def split(operator: Operator) -> Results:
    """Split."""
    (sizes, given), count = integers(operator, "split", 1), operator.output_count
    parts = None if given else sizes or operator.attribute("num_outputs", count)
    layer = tl.layers.Split(parts, operator.attribute("axis", 0))
    return operator.add(layer, operator.input(0), given, outputs=count)


def pad(operator: Operator) -> Results:
    """Pad."""
    pads, given_pads = integers(operator, "pads", 1)
    axes, given_axes = integers(operator, "axes", 3)
    value, given_value = operator.attribute("value", 0.0), operator.input(2)
    if (stored := operator.constant(2)) is not None and stored.dtype.kind == "f":
        value, given_value = stored.item(), None
    layer = tl.layers.Pad(pads, axes, operator.attribute("mode", "constant"), value)
    return operator.add(layer, operator.input(0), given_pads, given_axes, given_value)


def size(operator: Operator) -> Results:
    """Size."""
    return operator.add(tl.layers.ReduceProd(), operator.add(tl.layers.Shape(), *operator.inputs))
