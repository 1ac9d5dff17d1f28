"""Positions in arrays, as sums of loop counters, and how views move them."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs
from llvmlite import ir

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.nests.fusing import groups
from tapeloom_plugins.formulas.expressions import Expression


@attrs.frozen(eq=False)
class Counter:
    """A number that is known only at run time: an integer, or a vector with one in each lane."""

    value: ir.Value


@attrs.frozen
class Lanes:
    """The numbers 0, 1, 2 and so on, one in each of `count` lanes."""

    count: int


@attrs.frozen(cache_hash=True)
class Index:
    """`constant` + Σ factor · variable. Equal sums are equal, so a load is written only once."""

    constant: int = 0
    terms: frozenset[tuple[Counter | Lanes, int]] = frozenset()

    @classmethod
    def of(cls, variable: Counter | Lanes) -> "Index":
        """Return a variable by itself."""
        return cls(0, frozenset({(variable, 1)}))

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        terms = frozenset(term for term in factors.items() if term[1] != 0)
        return Index(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> "Index":
        return Index(self.constant * factor, frozenset((k, v * factor) for k, v in self.terms))


ZERO = Index()
Position: TypeAlias = tuple[Index, ...]


def flat(position: Sequence[Index], shape: tl.Shape) -> Index:
    """Return how many elements into a contiguous array a position lies."""
    pairs = ((at, index) for at, index in enumerate(position) if index != ZERO)
    return sum((index * math.prod(shape[at + 1 :]) for at, index in pairs), ZERO)


def broadcast(position: Position, shape: tl.Shape) -> Position:
    """Return the position in an operand of this shape that NumPy's broadcasting pairs with one."""
    pairs = zip(position[len(position) - len(shape) :], shape, strict=True)
    return tuple(ZERO if size == 1 else index for index, size in pairs)


def alike(position: Position, old: tl.Shape, new: tl.Shape) -> Position:
    """Return the same position in a shape that differs only by axes of size 1."""
    moving = (index for index, size in zip(position, old, strict=True) if size != 1)
    return tuple(ZERO if size == 1 else next(moving) for size in new)


def viewed(node: Expression, position: Position) -> Position | None:
    """Return where in its operand a view's element lies, or None if a reshape merges axes."""
    old, setting, moved = node.operands[0].shape, node.setting, list(position)
    match node.operation:
        case "transpose":
            return tuple(position[setting.index(axis)] for axis in range(len(old)))
        case "slice":
            first, _ = sizes.sliced(old[setting.axis], setting.bounds)
            moved[setting.axis] = position[setting.axis] * (setting.step or 1) + first
        case "windows":
            moved[setting.axis] = position[setting.axis] * setting.step + moved.pop()
        case "reshape":
            if (found := groups(old, node.shape)) is None:
                return None
            moved = [flat(position[g.start : g.stop], node.shape[g.start : g.stop]) for g in found]
        case _:
            return broadcast(position, old)
    return tuple(moved)
