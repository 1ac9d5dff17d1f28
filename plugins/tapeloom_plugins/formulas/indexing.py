"""NumPy's indexing, for reading and for assignment, as expressions."""

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.array_calls import fold
from tapeloom_plugins.formulas.expressions import Expression, constant, make
from tapeloom_plugins.formulas.operations import elementwise, of_size, resized

_Part: TypeAlias = int | slice | Expression | None
"""A position, a slice or an array of positions for one axis, or None for a new axis."""
_INT32 = np.dtype(np.int32)  # CuPy has no `maximum.at` for int64.


@attrs.frozen
class Index:
    """An index in which the ellipsis is spelled out.

    Attributes:
        parts: One for each axis, old or new.
        together: Whether the arrays were written side by side, which decides where their axes go.
    """

    parts: tuple[_Part, ...]
    together: bool

    @classmethod
    def parse(cls, key: Sequence[object], shape: tl.Shape) -> "Index":
        """Read a key whose traced arrays have become expressions."""
        written = [part for item in key for part in _parts_of(item)]
        dots = [at for at, part in enumerate(written) if part is ...]
        spare = len(shape) - sum(part is not None and part is not ... for part in written)
        if spare < 0 or len(dots) > 1:
            raise IndexError(
                f"an array of shape {shape} takes at most {len(shape)} indices and one Ellipsis"
            )
        chosen = [at for at, part in enumerate(written) if _picks(part)]
        at = dots[0] if dots else len(written)
        parts = [*written[:at], *[slice(None)] * spare, *written[at + 1 :]]
        along = iter(shape)
        return cls(
            tuple(None if part is None else _checked(part, next(along)) for part in parts),
            not chosen or chosen[-1] - chosen[0] == len(chosen) - 1,
        )

    @property
    def is_basic(self) -> bool:
        """Whether NumPy would give a view."""
        return not any(isinstance(part, Expression) for part in self.parts)

    def strides(self, given: Sequence[int]) -> tuple[int, ...]:
        """Return the strides of the view that a basic index gives."""
        own = iter(given)
        pairs = [(part, 0 if part is None else next(own)) for part in self.parts]
        kept = [(part, stride) for part, stride in pairs if not _picks(part)]
        return tuple(s * (part.step or 1) if isinstance(part, slice) else 0 for part, s in kept)

    def _sliced(self, x: Expression) -> tuple[Expression, dict[int, Expression]]:
        """Return `x` with the new axes and the slices, and the positions left to pick by axis."""
        own = iter(x.shape)
        x = operations.reshape(x, tuple(1 if part is None else next(own) for part in self.parts))
        picks = {}
        for axis, part in enumerate(self.parts):
            if isinstance(part, slice):
                x = operations.cut(x, axis, part)
            elif part is not None:
                picks[axis] = part if isinstance(part, Expression) else of_size(part)
        return x, picks

    def read(self, x: Expression) -> Expression:
        """Return `x[index]`."""
        x, picks = self._sliced(x)
        arrays = [axis for axis, index in picks.items() if index.ndim]
        if len(arrays) > 1:
            others = [axis for axis in range(x.ndim) if axis not in picks]
            x = operations.gather(operations.transpose(x, [*picks, *others]), list(picks.values()))
            first, count = 0, x.ndim - len(others)
        else:
            for axis, index in reversed(picks.items()):
                x = operations.gather(x, [index], axis)
            if not arrays:
                return x
            first, count = arrays[0] - sum(a < arrays[0] for a in picks), picks[arrays[0]].ndim
        # The indices' axes stand where the indices did, or in front if a slice parts them.
        order = [axis for axis in range(x.ndim) if not first <= axis < first + count]
        place = min(picks) if self.together else 0
        order[place:place] = range(first, first + count)
        return operations.transpose(x, order)

    def write(self, x: Expression, value: Expression) -> Expression:
        """Return `x` after `x[index] = value`, where `value` has the shape that `read` gives."""
        parts = [part for part in self.parts if part is not None]
        if not self.is_basic:
            return self._write_at_arrays(x, parts, value)
        cuts = [part if isinstance(part, slice) else _one(part) for part in parts]  # type: ignore[arg-type]
        box = (
            sizes.sliced(n, p)[1] if isinstance(p, slice) else 1
            for n, p in zip(x.shape, parts, strict=True)
        )
        return _splice(x, operations.reshape(value, tuple(box)), cuts, 0)

    def _write_at_arrays(
        self, x: Expression, parts: Sequence[_Part], value: Expression
    ) -> Expression:
        """Number the elements along the axes that the index picks from, and see which it picks."""
        axes = [axis for axis, part in enumerate(parts) if part != slice(None)]
        own = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        count = math.prod(own)
        places = self.read(operations.reshape(operations.arange(count), own))
        if not (number := operations.unbroadcast(value)).ndim:
            ones = operations.broadcast(constant(1.0), places.shape)
            hit = operations.reshape(operations.scatter(ones, [places], (count,)), own)
            return elementwise("where", fold(hit) or hit, number, x)
        # The value's axes that are no whole slice become one, in front, as do those of `x`.
        others = [axis for axis in range(x.ndim) if axis not in axes]
        marks = tuple(1 if axis in axes else sizes.Size.unknown(2) for axis in range(x.ndim))
        whole = self._whole_axes(x, marks)  # type: ignore[arg-type]
        order = [*(axis for axis in range(value.ndim) if axis not in whole), *whole]
        rest = tuple(x.shape[axis] for axis in others)
        new = operations.reshape(operations.transpose(value, order), (places.size, *rest))
        old = operations.reshape(operations.transpose(x, axes + others), (count, *rest))
        # Where an index repeats, the last value stays, as in NumPy.
        latest = make("latest", [operations.reshape(places, (places.size,))], (count,), _INT32)
        written = elementwise("add", latest, of_size(count - 1))
        sources = elementwise("where", latest, written, operations.arange(count))
        joined = operations.gather(
            operations.concatenate([old, new], 0), [fold(sources) or sources]
        )
        moved = operations.reshape(joined, tuple(x.shape[axis] for axis in axes + others))
        return operations.transpose(moved, np.argsort(axes + others).tolist())

    def _whole_axes(self, x: Expression, marks: tl.Shape) -> list[int]:
        """Return where `read` puts the axes of `x` that are marked by a size of their own."""
        shape = tuple(
            size if mark == 1 else mark for size, mark in zip(x.shape, marks, strict=True)
        )
        found = self.read(make("leaf", (), shape, x.dtype)).shape
        return [found.index(mark) for mark in marks if mark != 1]


def _picks(part: object) -> bool:
    return not (part is None or part is ... or isinstance(part, slice))


def _parts_of(item: object) -> list[object]:
    """Return an item of a key. A mask becomes, for each of its axes, positions and their count."""
    if isinstance(item, Expression) and item.kind == "b":
        if operations.unbroadcast(item).operation != "constant":
            raise IndexError(
                "a mask of values picks a number of elements that varies. Use xp.where"
            )
        item = np.broadcast_to(operations.unbroadcast(item).value, item.shape)
    if isinstance(item, Expression | sizes.Size) or not _picks(item):
        return [item]
    if (array := np.asarray(item)).dtype == bool and array.ndim:
        return list(zip(map(constant, np.nonzero(array)), array.shape, strict=True))
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(
            f"an index must be integers, a slice, None, Ellipsis or a mask, but got {item!r:.80}"
        )
    return [constant(array.astype(np.int64)) if array.ndim else int(array)]


def _checked(part: object, size: int) -> _Part:
    if isinstance(part, slice):
        start, stop = (
            bound if isinstance(bound, sizes.Size | None) else operator.index(bound)
            for bound in (part.start, part.stop)
        )
        return slice(start, stop, None if part.step is None else operator.index(part.step))
    if isinstance(part, tuple):
        part, count = part
        if sizes.differ([count], [size]):
            raise IndexError(f"a mask of {count} values cannot index an axis of size {size}")
    if isinstance(part, Expression) and part.kind != "i":
        raise IndexError("an index must be integers, but got floats")
    if isinstance(part, int) and isinstance(size, int) and not -size <= part < size:
        raise IndexError(f"index {part} is out of range for an axis of size {size}")
    return part  # type: ignore[return-value]


def _one(position: int) -> slice:
    """Return the slice that takes just one position."""
    if isinstance(position, sizes.Size) and sizes.lowest(position) < 0:
        int(position)  # Whether it counts from the end depends on the sizes.
    return slice(position, position + 1 or None)


def _splice(x: Expression, value: Expression, cuts: list[slice], axis: int) -> Expression:
    """Put `value` in the box `cuts` of `x`, by joining what lies around it, axis by axis."""
    if axis == x.ndim or not value.size:
        return value if value.size else x
    size, step = x.shape[axis], cuts[axis].step or 1
    first, count = sizes.sliced(size, cuts[axis])
    inner = _splice(operations.cut(x, axis, cuts[axis]), value, cuts, axis + 1)
    if step != 1 and count != 1:
        return spread(x, inner, axis, cuts[axis])
    before, after = slice(None, first), slice(first + count, None)
    if (first, count) == (0, size):
        return inner
    parts = [operations.cut(x, axis, before), inner, operations.cut(x, axis, after)]
    joined = operations.concatenate(parts, axis)
    return operations.reshape(joined, resized(joined.shape, axis, size))


def spread(x: Expression, values: Expression, axis: int, bounds: slice) -> Expression:
    """Return `x` with `values` at the positions that a slice with any step takes of one axis."""
    size, step = x.shape[axis], constant(bounds.step or 1)
    first, count = map(of_size, sizes.sliced(size, bounds))
    own = operations.arange(size)
    distance = elementwise("subtract", own, first)
    number = elementwise("floor_divide", distance, step)
    tests = (
        elementwise("equal", elementwise("remainder", distance, step), constant(0)),
        elementwise("greater_equal", number, constant(0)),
        elementwise("less", number, count),
    )
    is_hit = elementwise("logical_and", tests[0], elementwise("logical_and", *tests[1:]))
    sources = elementwise("where", is_hit, elementwise("add", number, of_size(size)), own)
    return operations.gather(operations.concatenate([x, values], axis), [sources], axis)
