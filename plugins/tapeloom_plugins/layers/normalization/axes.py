"""The axes that a normalising layer works along."""

from typing import Any

import tapeloom as tl


def checked_axes(x: tl.Spec, axes: int | tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes of a floating-point input, counted from the front and in order."""
    listed = axes if isinstance(axes, tuple) else (axes,)
    if x.dtype.kind != "f":
        raise tl.UsageError(f"expects floats, but got {x.dtype}.")
    found = {axis % x.ndim for axis in listed if -x.ndim <= axis < x.ndim}
    if not found or len(found) != len(listed):
        raise tl.UsageError(
            f"needs distinct axes that an input of shape {x.shape} has, but was given {axes}."
        )
    return tuple(sorted(found))


def spread(call: tl.Call, role: str, axes: tuple[int, ...]) -> Any:
    """Return a parameter in a shape that broadcasts against the input, or 1 if it is absent."""
    if role not in call.parameters:
        return 1.0
    shape = [size if axis in axes else 1 for axis, size in enumerate(call.site.outputs[0].shape)]
    return call.parameters[role].reshape(shape)
