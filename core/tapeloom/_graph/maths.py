"""Operators and array methods for what is wired. A plugin turns each into layer calls."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tapeloom._plugins.services import service

if TYPE_CHECKING:
    from tapeloom._graph.tensors import Tensor


class TensorMaths(Protocol):
    def __call__(self, name: str, /, *arguments: Any, **options: Any) -> Any: ...


def _wire(function: str, /, *arguments: object, **options: object) -> Any:
    return service(TensorMaths)(function, *arguments, **options)


def _method(function: str) -> Callable[..., "Tensor"]:
    def method(self: "Maths", *arguments: Any, **options: Any) -> Any:
        return _wire(function, self, *arguments, **options)

    method.__doc__ = f"Add nodes that compute NumPy's `{function}`."
    return method


def _reflected(function: str) -> Callable[..., "Tensor"]:
    return lambda self, other: _wire(function, other, self)


class Symbolic:
    """The base of whatever stands for an array, and records what is done to it."""

    __slots__ = ()

    def _activated(self, activation: Any, owner: Any, xp: object) -> Any:
        """Apply the `forward` of the class `owner` so that its gradient is that class's slope."""
        return _wire("activate", self, activation, owner)


class Maths(Symbolic):
    """The base of inputs, parameters and tensors, on which NumPy's maths adds nodes.

    `==` tells whether two are the same object. To compare their values, use `np.equal`.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int | str | None, ...]: ...

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("absolute"), _method("invert")
    __getitem__, __array__ = _method("getitem"), _method("asarray")

    sum, mean, var, std = _method("sum"), _method("mean"), _method("var"), _method("std")
    max, min, any, all = _method("max"), _method("min"), _method("any"), _method("all")
    argmax, argmin = _method("argmax"), _method("argmin")
    prod, cumsum, dot = _method("prod"), _method("cumsum"), _method("dot")
    flatten, ravel = _method("ravel"), _method("ravel")
    swapaxes, squeeze = _method("swapaxes"), _method("squeeze")
    clip, astype, copy, round = map(_method, ("clip", "astype", "copy", "round"))
    repeat, take = _method("repeat"), _method("take")

    def reshape(self, *shape: Any, **options: Any) -> "Tensor":
        """Add nodes that compute NumPy's `reshape`."""
        return _method("reshape")(self, *(shape if len(shape) <= 1 else [shape]), **options)

    def transpose(self, *axes: Any) -> "Tensor":
        """Add nodes that compute NumPy's `transpose`."""
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """The same with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> "Tensor":  # noqa: N802
        """The same with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __bool__(self) -> bool:
        return bool(_wire("bool", self))

    def __iter__(self) -> Iterator["Tensor"]:
        rows: tuple[Tensor, ...] = _wire("unstack", self)
        return iter(rows)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _wire(name, *inputs, **options)

    def __array_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        return _wire(function.__name__, *arguments, **options)
