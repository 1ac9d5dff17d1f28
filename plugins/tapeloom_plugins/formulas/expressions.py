"""Expressions: the record of what traced code computes, as a graph of array operations.

Expressions are interned: two that compute the same thing from the same leaves are one object.
Repeated work is therefore done once, and an expression is a sound key for compiled code.
"""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tapeloom as tl
from tapeloom.extend import delaying_forks

DType: TypeAlias = np.dtype[Any]
FLOAT: DType = tl.Spec.FLOAT
"""The model's floating-point type, which is chosen when an expression runs."""
INTEGER: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(bool)
_Key = TypeVar("_Key")


@attrs.define(eq=False, repr=False)
class Expression:
    """A primitive operation on other expressions. Its shape may hold a `Size` for a free axis.

    | Operation | Operands | Setting |
    |---|---|---|
    | `leaf` | | the name of an array that is given at run time |
    | `constant` | | its bytes |
    | `unset`: memory that has not been assigned | | |
    | `size`; `arange`, which counts along its one axis | | a `Size`; none |
    | `random` | | a `Draw` |
    | an element-wise function, by NumPy's name; `sigmoid`, `erf`, `cast` | they broadcast | |
    | `chain`: a product that is 0 where either factor is, whatever the other | two | |
    | `stop`: its operand, with no gradient | one | |
    | `surrogate`: the first operand, with the gradient of the second | two | |
    | `activate`, `slope` | x; x and y | the `CustomSlope` of an activation |
    | `sum`, `prod`, `max`, `argmax` | one | the axes, which stay with size 1 |
    | `broadcast`, `reshape` | one | |
    | `transpose` | one | the order of the axes |
    | `slice` | one | a `Cut` |
    | `windows` | one | a `Window` |
    | `concatenate`; `cumsum`, `cumprod` | several; one | the axis |
    | `gather`, `scatter` | values, then an index for each of some axes | the first of those |
    | `latest`: for each place, 1 + where a vector last names it, or 0 | the vector | |
    | `convolve`, `spread`, `window_argmax` | see `convolutions` | a `Slide` |
    | `nested`; `result` | see `nested` | |
    | `matmul` | two, each of two or more axes | |
    | `scan`; `final`, `steps` | see `scans` | |
    """

    operation: str
    operands: tuple["Expression", ...]
    shape: tl.Shape
    dtype: DType
    setting: Any
    kind: Literal["f", "i", "b"] = attrs.field(init=False)
    """Whether it holds floats, integers or truth values."""

    def __attrs_post_init__(self) -> None:
        self.kind = "b" if self.dtype.kind == "b" else "i" if self.dtype.kind in "iu" else "f"

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def value(self) -> tl.Array:
        """A constant's array. The model's floats keep every digit until they run."""
        return np.frombuffer(self.setting, held_as(self.dtype, np.float64)).reshape(self.shape)

    @functools.cached_property
    def number(self) -> float | None:
        """The one value of a constant that is the same everywhere, or else None."""
        source = self.operands[0] if self.operation == "broadcast" else self
        return source.value.item() if source.operation == "constant" and not source.shape else None

    @functools.cached_property
    def edges(self) -> list[int]:
        """Where each part of a concatenation starts, and where the last one ends."""
        return [0, *itertools.accumulate(part.shape[self.setting] for part in self.operands)]

    def on(self, operands: Iterable["Expression"]) -> "Expression":
        """Return the same operation on other operands of the same shapes."""
        return make(self.operation, operands, self.shape, self.dtype, self.setting)

    def __repr__(self) -> str:
        return f"<{self.operation} {self.shape}>"


@attrs.frozen
class Cut:
    """The setting of a slice: `start:stop:step` along one axis, as Python means it."""

    axis: int
    start: int | None
    stop: int | None
    step: int | None

    @property
    def bounds(self) -> slice:
        """The cut along its own axis."""
        return slice(self.start, self.stop, self.step)

    @property
    def index(self) -> tuple[slice, ...]:
        """The cut as NumPy spells it."""
        return (*[slice(None)] * self.axis, self.bounds)


@attrs.frozen
class Window:
    """The setting of windows: runs of `width` places along an axis, which start `step` apart."""

    axis: int
    width: int
    step: int


@attrs.frozen
class Draw:
    """The setting of random numbers: the `order`th call of a method of `call.random`.

    With `is_sized`, the expression's shape is one more option, `size`.
    """

    order: int
    method: str
    arguments: tuple[Hashable, ...]
    options: tuple[tuple[str, Hashable], ...]
    is_sized: bool


@attrs.frozen
class CustomSlope:
    """An activation that is called and not traced, as it has a slope of its own.

    It goes by identity, not by its own `==`. `owner` is the class whose two methods are meant.
    """

    activation: tl.Activation = attrs.field(eq=id)
    owner: type[tl.Activation]


_interned: weakref.WeakValueDictionary[Hashable, Expression] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def make(
    operation: str,
    operands: Iterable[Expression],
    shape: Iterable[int],
    dtype: DType,
    setting: Hashable = None,
) -> Expression:
    """Return the expression exactly as given. `operations` has the functions that simplify."""
    operands = tuple(operands)
    shape = tuple([int(size) if isinstance(size, np.integer) else size for size in shape])
    # An expression keeps its operands alive, so their ids cannot be reused while this key exists.
    key = operation, tuple(map(id, operands)), shape, dtype.char, setting
    if (found := _interned.get(key)) is None:
        with delaying_forks(), _interning:
            found = _interned.setdefault(
                key, Expression(operation, operands, shape, dtype, setting)
            )
    return found


def held_as(dtype: DType, precision: DTypeLike) -> DType:
    """Return the dtype in which values are held, given that of the model's floats."""
    return np.dtype(precision) if dtype is FLOAT else dtype


def traced_as(dtype: DTypeLike, precision: DTypeLike) -> DType:
    """Undo `held_as`. Raise `TypeError` for complex numbers, text and objects."""
    if (dtype := np.dtype(dtype)).kind not in "biuf":
        raise TypeError(f"maths takes real numbers, but this has the dtype {dtype}")
    return FLOAT if dtype == precision else np.dtype(dtype.name)


def leaf(name: Hashable, shape: tl.Shape, dtype: DType = FLOAT) -> Expression:
    """Return the expression for an array that is given at run time."""
    return make("leaf", (), shape, dtype, name)


def constant(value: ArrayLike, dtype: DType | None = None) -> Expression:
    """Return the expression for a number or an array. By default floats are the model's."""
    array = np.asarray(value)
    if dtype is None:
        dtype = FLOAT if array.dtype.kind == "f" else traced_as(array.dtype, np.float64)
    with np.errstate(all="ignore"):
        array = array.astype(held_as(dtype, np.float64))
    if array.ndim and array.size and array.tobytes() == array.flat[0].tobytes() * array.size:
        return make("broadcast", [constant(array.flat[0], dtype)], array.shape, dtype)
    return make("constant", (), array.shape, dtype, array.tobytes())


def in_order(roots: Iterable[Expression], known: Container[Expression] = ()) -> list[Expression]:
    """Return all that `roots` need, operands first, without entering what is `known` already."""
    ordered: list[Expression] = []
    seen: set[Expression] = set()
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        node, expanded = waiting.pop()
        if expanded:
            ordered.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            waiting += [(node, True), *((operand, False) for operand in node.operands[::-1])]
    return ordered


def dependents(
    roots: Iterable[Expression], is_source: Callable[[Expression], bool]
) -> set[Expression]:
    """Return the sources among all that `roots` need, and whatever is computed from those."""
    found: set[Expression] = set()
    for node in in_order(roots):
        if is_source(node) or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def replaced(
    roots: Collection[Expression], replacements: Mapping[Expression, Expression]
) -> list[Expression]:
    """Return `roots` with some expressions replaced by others of the same shapes."""
    new = dict(replacements)
    for node in in_order(roots, replacements):
        new[node] = node.on(new[operand] for operand in node.operands)
    return [new[root] for root in roots]


def substitute(
    roots: Mapping[_Key, Expression], replacements: Mapping[Expression, Expression]
) -> dict[_Key, Expression]:
    """Do likewise for named roots."""
    return dict(zip(roots, replaced(roots.values(), replacements), strict=True))
