"""The contract for activations."""

import warnings
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import MissingMethodError, TapeloomWarning
from tapeloom._graph.call import Array
from tapeloom._plugins.component import Component
from tapeloom._plugins.registry import registry

_BLOCK = 16384  # Elements at a time: temporaries stay small and in cache.


@attrs.frozen
class Activation(Component):
    """An element-wise function, written with operators and `xp` so that it can be compiled."""

    _kind = "activations"

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if callable(getattr(type(self), "parameters", None)):
            warnings.warn(
                f"{type(self).__name__} declares parameters, but an activation has none, so they "
                "are never made or trained. Make it a tl.Layer.",
                TapeloomWarning,
                stacklevel=4,
            )

    def forward(self, xp: Any, x: Any) -> Any:
        """Return f(x)."""
        raise MissingMethodError(f"{type(self).__name__} must define forward(self, xp, x).")

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        """Return f'(x), given y = f(x). Leave it out, and it is derived from `forward`."""
        return registry.find("services", "activation_slope")(self, xp, x, y)

    def apply(self, xp: Any, x: Array, y: Array) -> None:
        """Write f(x) into `y`, which may be `x`."""
        derived = type(self).slope is Activation.slope
        value = registry.find("services", "activation_value") if derived else None
        for part_x, part_y in _blocks(xp, x, y):
            part_y[...] = value(self, xp, part_x) if value else self.forward(xp, part_x)

    def chain(self, xp: Any, x: Array, y: Array, gradient: Array, result: Array) -> None:
        """Write `gradient` · f'(x) into `result`, which may be any of the others."""
        for part_x, part_y, incoming, outgoing in _blocks(xp, x, y, gradient, result):
            xp.multiply(incoming, self.slope(xp, part_x, part_y), out=outgoing)


def _blocks(xp: Any, *arrays: Array) -> list[tuple[Array, ...]]:
    size = arrays[0].size
    if size <= _BLOCK or xp is not np or not all(array.flags.c_contiguous for array in arrays):
        return [arrays]
    flat = [array.reshape(-1) for array in arrays]
    return [tuple(array[at : at + _BLOCK] for array in flat) for at in range(0, size, _BLOCK)]
