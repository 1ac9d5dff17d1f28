"""Making tensors of numbers and arrays, with NumPy's rules for types and axes.

Every floating-point type stands for the model's own, which is not chosen yet.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

import tapeloom as tl
from tapeloom.extend import origin_of

Wired: TypeAlias = tl.Input | tl.Parameter | tl.Tensor
# Something wired, a number, an array, a list of them, or the name of a free axis for its size.
Value: TypeAlias = Any
Axes: TypeAlias = int | tuple[int, ...] | list[int] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])

FLOAT = np.dtype("float64")
xp: Any = np  # For functions whose annotations allow only arrays, though they take tensors.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class NoValuesError(tl.UsageError, TypeError):
    """A tensor was taken for an array. Code that probes for arrays expects a TypeError."""


def implements(*names: str) -> Callable[[_Function], _Function]:
    """Register the wiring of the NumPy functions with these names."""

    def register(function: _Function) -> _Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def dtype_of(x: Wired) -> np.dtype[Any]:
    """Return the dtype, which is `FLOAT` for all floating-point types."""
    dtype = np.dtype(x.dtype)
    return FLOAT if dtype.kind == "f" else dtype


@implements("astype")
def as_tensor(x: Value, dtype: Any, *, copy: bool = True) -> Wired:
    """Return `x` as a tensor of `dtype`."""
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biuf":
        raise tl.UsageError("A tensor's dtype must be a real type, such as float or 'int64'.")
    is_float = dtype.kind == "f"
    if isinstance(x, Wired):
        name = None if is_float else dtype.name
        return x if x.dtype == name else tl.layers.Cast(name or "float")(x)
    try:
        return tl.layers.Constant(np.asarray(x, FLOAT if is_float else dtype))()
    except OverflowError:
        raise tl.UsageError(f"{x} does not fit in {dtype}. Widen the tensor with astype.") from None


def tensor(x: Value) -> Wired:
    """Return `x` as a tensor of its own type."""
    return alike(x)[0]


def floating(x: Value) -> Wired:
    """Return `x` as a tensor of the model's floating-point type."""
    return alike(x, least=FLOAT)[0]


def alike(*values: Value, least: Any = bool) -> list[Wired]:
    """Return the values as tensors of one dtype that holds them all, and `least` too."""
    wired = [x for x in values if isinstance(x, Wired)]
    values = tuple(_checked(x, wired) for x in values)
    dtype = np.result_type(least, *(dtype_of(x) if isinstance(x, Wired) else x for x in values))
    return [as_tensor(x, dtype) for x in values]


def _checked(x: Value, beside: list[Wired]) -> Value:
    if isinstance(x, Wired | int | float):
        return x
    if isinstance(x, str):
        return named_size(x, *beside)
    if isinstance(x, list | tuple) and any(isinstance(part, Wired) for part in x):
        return FUNCTIONS["stack"](x)
    if x is None:
        raise tl.UsageError(
            "Maths on tensors got None. For the size of a free axis, write np.size(x, axis)."
        )
    if (array := np.asarray(x)).dtype.kind not in "biuf":
        raise tl.UsageError(
            f"Maths on tensors takes tensors, real numbers and arrays, but got {x!r:.80}."
        )
    return array


def refuse_identity_test(*values: Value) -> None:
    """Refuse Python's True and False, which is all that `x == 0` gives for a tensor."""
    if any(isinstance(x, bool) for x in values):
        raise tl.UsageError(
            "Maths on tensors got a plain True or False. On tensors, == and != tell whether two "
            "are the same object: to compare values, use np.equal and np.not_equal. "
            "If you mean a constant, write np.bool_(flag)."
        )


def axes_of(x: Wired, axis: Axes, added: int = 0) -> tuple[int, ...]:
    """Return axes counted from the front, all for None, of `x` with `added` more axes."""
    ndim = x.ndim + added
    if axis is None:
        return tuple(range(ndim))
    asked = [whole(one) for one in (axis if isinstance(axis, tuple | list) else [axis])]
    counted = tuple(one % ndim for one in asked if -ndim <= one < ndim)
    if len(set(counted)) != len(asked):
        raise tl.UsageError(
            f"Expected distinct axes from {-ndim} to {ndim - 1} for shape {x.shape}, "
            f"but got {axis}."
        )
    return counted


def axis_of(x: Wired, axis: int, added: int = 0) -> int:
    """Return one axis, counted from the front."""
    return axes_of(x, whole(axis), added)[0]


def whole(number: Any) -> int:
    """Return an axis, a position or a count as an int."""
    try:
        return operator.index(number)
    except TypeError:
        raise tl.UsageError(f"Expected a whole number, but got {number!r:.80}.") from None


def length(x: Wired, axis: int) -> Any:
    """Return an axis's size: an int if it is surely fixed, and otherwise a tensor."""
    size = x.shape[axis]
    # A layer's output only seems fixed: `h[:, :2]` shows 2, yet has 1 when h has a single step.
    if isinstance(size, int) and not isinstance(x, tl.Tensor):
        return size
    return tl.layers.Squeeze(0)(tl.layers.Shape(axis, axis + 1)(x))


def count(x: Wired, axes: tuple[int, ...]) -> Any:
    """Return the number of elements on `axes`, as an int or a tensor."""
    total = length(x, axes[0]) if axes else 1
    for axis in axes[1:]:
        total = total * length(x, axis)
    return total


def fixed_length(x: Wired, axis: int, action: str, advice: str) -> int:
    """Return the size of an axis that `action` needs to be fixed."""
    if not isinstance(size := x.shape[axis], int):
        raise NoValuesError(f"Cannot {action} axis {axis} of {x!r}, whose size is free. {advice}")
    return size


def named_size(name: str | None, *tensors: Wired) -> Any:
    """Return the size of a free axis of the inputs that `tensors` are computed from."""
    found = [
        (source, axis)
        for source in _inputs(tensors)
        for axis, size in enumerate(source.shape)
        if size == name
    ]
    if not found or (name is None and len(found) > 1):
        raise tl.UsageError(
            f"Cannot tell which size {name!r} stands for beside shapes "
            f"{[x.shape for x in tensors]}. For the size of a free axis, write np.size(x, axis)."
        )
    return length(*found[0])


def _inputs(tensors: tuple[Wired, ...]) -> Iterator[tl.Input]:
    seen: set[Wired | None] = set()
    waiting: list[Wired | None] = list(tensors)
    while waiting:
        if (x := waiting.pop()) not in seen:
            seen.add(x)
            if isinstance(x, tl.Input):
                yield x
            elif isinstance(x, tl.Tensor):
                waiting += origin_of(x)[1]
