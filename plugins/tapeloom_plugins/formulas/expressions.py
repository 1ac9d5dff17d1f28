"""Expressions: the record of what traced code computes, as a graph of array operations.

Expressions are interned: two that compute the same thing from the same leaves are one object.
Repeated work is therefore done once, and an expression is a sound key for compiled code.
"""

import math
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import delaying_forks

Kind: TypeAlias = Literal["f", "i", "b"]
"""Floats, integers or truth values. The floats' precision is chosen when an expression runs."""

_WIDEST: dict[Kind, type] = {"f": np.float64, "i": np.int64, "b": np.bool_}


@attrs.define(eq=False, repr=False)
class Expression:
    """An operation on other expressions.

    | Operation | Operands | Setting |
    |---|---|---|
    | `leaf` | | the name of an array that is given at run time |
    | `constant` | | its bytes |
    | `random` | | a `Draw` |
    | an element-wise function, by NumPy's name; `sigmoid`, `cast` | they broadcast | |
    | `stop`, which passes its operand on but no gradient back | one | |
    | `activate`, `slope` | x; x and y | an `Opaque` activation with a hand-written slope |
    | `sum`, `max`, `argmax` | one | the axes, which stay with size 1 |
    | `broadcast`, `reshape` | one | |
    | `transpose` | one | the order of the axes |
    | `slice` | one | a `Cut` |
    | `concatenate`; `cumsum` | several; one | the axis |
    | `gather`, `scatter` | values, then an index for each leading axis | |
    | `matmul` | two, each of two or more axes | |
    """

    operation: str
    operands: tuple["Expression", ...]
    shape: tl.Shape
    kind: Kind
    setting: Any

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
        """A constant's array."""
        return np.frombuffer(self.setting, _WIDEST[self.kind]).reshape(self.shape)

    @property
    def number(self) -> float | None:
        """The one value of a constant that is the same everywhere, or else None."""
        source = self.operands[0] if self.operation == "broadcast" else self
        return source.value.item() if source.operation == "constant" and not source.shape else None

    def __repr__(self) -> str:
        return f"<{self.operation} {self.shape}>"


@attrs.frozen
class Cut:
    """The setting of a slice: these positions along one axis."""

    axis: int
    positions: range

    @property
    def index(self) -> tuple[slice, ...]:
        """The cut as NumPy spells it."""
        start, stop, step = self.positions.start, self.positions.stop, self.positions.step
        return (*[slice(None)] * self.axis, slice(start, None if stop < 0 else stop, step))


@attrs.frozen
class Draw:
    """The setting of random numbers: the `order`th call of a method of `call.random`."""

    order: int
    method: str
    arguments: tuple[Hashable, ...]
    options: tuple[tuple[str, Hashable], ...]


@attrs.frozen
class Opaque:
    """An activation that is called and not traced. It goes by identity, not by its own `==`."""

    activation: tl.Activation = attrs.field(eq=id)


_interned: weakref.WeakValueDictionary[Hashable, Expression] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def make(
    operation: str, operands: Iterable[Expression], shape: tl.Shape, kind: Kind, setting: Any = None
) -> Expression:
    """Return the expression exactly as given. `operations` has the functions that simplify."""
    operands, shape = tuple(operands), tuple(map(int, shape))
    # An expression keeps its operands alive, so their ids cannot be reused while this key exists.
    key = operation, tuple(map(id, operands)), shape, kind, setting
    with delaying_forks(), _interning:
        if (found := _interned.get(key)) is None:
            found = _interned[key] = Expression(operation, operands, shape, kind, setting)
        return found


def kind_of(dtype: Any) -> Kind:
    """Return the kind of a dtype. Raise `TypeError` for complex numbers, text and objects."""
    kinds: dict[str, Kind] = {"f": "f", "i": "i", "u": "i", "b": "b"}
    if np.dtype(dtype).kind not in kinds:
        raise TypeError(f"only real numbers can be traced, but this has {np.dtype(dtype)}")
    return kinds[np.dtype(dtype).kind]


def dtype_of(kind: Kind, precision: Any) -> np.dtype[Any]:
    """Return the dtype in which values of a kind are held, given the dtype for floats."""
    return np.dtype(precision if kind == "f" else _WIDEST[kind])


def leaf(name: Hashable, shape: tl.Shape, kind: Kind = "f") -> Expression:
    """Return the expression for an array that is given at run time."""
    return make("leaf", (), shape, kind, name)


def constant(value: Any) -> Expression:
    """Return the expression for a number or an array."""
    kind = kind_of(np.asarray(value).dtype)
    array: tl.Array = np.asarray(value, _WIDEST[kind])
    if array.ndim and array.size and (array == array.flat[0]).all():
        return make("broadcast", [constant(array.flat[0])], array.shape, kind)
    return make("constant", (), array.shape, kind, array.tobytes())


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


def substitute(
    roots: Mapping[str, Expression], replacements: Mapping[Expression, Expression]
) -> dict[str, Expression]:
    """Return `roots` with some expressions replaced by others of the same shapes."""
    new = dict(replacements)
    for node in in_order(roots.values(), replacements):
        operands = [new[operand] for operand in node.operands]
        new[node] = make(node.operation, operands, node.shape, node.kind, node.setting)
    return {name: new[root] for name, root in roots.items()}
