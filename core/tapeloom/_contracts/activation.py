"""The contract for activations."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np

from tapeloom._base.errors import MissingMethodError, TapeloomWarning
from tapeloom._graph.call import Array
from tapeloom._graph.inheriting import disinherit
from tapeloom._graph.tensors import Symbolic
from tapeloom._plugins.component import Component
from tapeloom._plugins.services import service

_BLOCK = 16384  # Elements at a time: temporaries stay small and in cache.


class Activations(Protocol):
    def activation_value(self, activation: "Activation", xp: ModuleType, x: Array) -> Array: ...

    def activation_slope(
        self, activation: "Activation", xp: ModuleType, x: Array, y: Array
    ) -> Array: ...


@attrs.frozen
class Activation(Component):
    """An element-wise function, written with operators and `xp` so that it can be compiled."""

    surrogate_gradient: ClassVar[bool] = False
    """Whether its gradient is on purpose not the derivative, which the checks then accept."""

    _kind = "activations"

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        disinherit(cls, Activation, "forward", ("slope",))
        if cls.forward is not Activation.forward:
            # It stays in the class too, where attrs looks for functions that call `super()`.
            cls._plain_forward = getattr(cls.forward, "__wrapped__", cls.forward)  # type: ignore[attr-defined]
            cls.slope = cls.slope  # type: ignore[method-assign]  # So that the two stay a pair.
            cls.forward = _keeping_slope(cls, cls._plain_forward)  # type: ignore[attr-defined, method-assign]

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
        return service(Activations).activation_slope(self, xp, x, y)

    def apply(self, xp: Any, x: Array, y: Array) -> None:
        """Write f(x) into `y`, which may be `x`."""
        derived = type(self).slope is Activation.slope
        value = service(Activations).activation_value if derived else None
        for part_x, part_y in _blocks(xp, x, y):
            part_y[...] = value(self, xp, part_x) if value else self.forward(xp, part_x)

    def chain(self, xp: Any, x: Array, y: Array, gradient: Array, result: Array) -> None:
        """Write `gradient` · f'(x) into `result`, which may be any of the others."""
        for part_x, part_y, incoming, outgoing in _blocks(xp, x, y, gradient, result):
            slope = xp.asarray(self.slope(xp, part_x, part_y))
            if slope.dtype.kind == "f" and (xp is not np or not np.isfinite(slope.sum())):
                slope = xp.where(incoming == 0, 0, slope)  # A gradient of zero stays zero.
            xp.multiply(incoming, slope, out=outgoing, dtype=outgoing.dtype)


def _keeping_slope(owner: type[Activation], forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return `forward`, which tells a tensor or a tracer that it is an activation, with a slope."""

    @functools.wraps(forward)
    def method(self: Activation, xp: Any, x: Any) -> Any:
        return x._activated(self, owner, xp) if isinstance(x, Symbolic) else forward(self, xp, x)

    return method


def _blocks(xp: Any, *arrays: Array) -> list[tuple[Array, ...]]:
    size = arrays[0].size
    if xp is not np or size <= _BLOCK or not all(array.flags.c_contiguous for array in arrays):
        return [arrays]
    flat = [array.reshape(-1) for array in arrays]
    return [tuple(array[at : at + _BLOCK] for array in flat) for at in range(0, size, _BLOCK)]
