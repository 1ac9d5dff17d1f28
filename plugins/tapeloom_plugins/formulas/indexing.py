"""NumPy's indexing, for reading and for assignment, as expressions."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.array_calls import fold
from tapeloom_plugins.formulas.expressions import Expression, constant, make
from tapeloom_plugins.formulas.operations import (
    arange,
    broadcast,
    elementwise,
    of_size,
    reshape,
    resized,
    transpose,
)

_Part: TypeAlias = int | slice | Expression | None
"""A position, a slice or an array of positions for one axis, or None for a new axis."""
_INT32 = np.dtype(np.int32)  # CuPy has no `maximum.at` for int64.
_MOST_MASKS = 32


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
        x = reshape(x, tuple(1 if part is None else next(own) for part in self.parts))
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
            others = x.ndim - len(picks)
            x = operations.gather(transpose(x, _first(picks, x)), list(picks.values()))
            first, count = 0, x.ndim - others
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
        return transpose(x, order)

    def write(self, x: Expression, value: Expression) -> Expression:
        """Return `x` after `x[index] = value`, where `value` has the shape that `read` gives."""
        parts = [part for part in self.parts if part is not None]
        if self.is_basic:
            cuts = [part if isinstance(part, slice) else _one(part) for part in parts]  # type: ignore[arg-type]
        else:
            cuts = [part if isinstance(part, slice) else slice(None) for part in parts]
            inner, picks = self._sliced(x)
            count, first = value.ndim - inner.ndim + len(picks), min(picks) * self.together
            value = _put(inner, picks, transpose(value, _first(range(first, first + count), value)))
        box = (
            1 if self.is_basic and _picks(part) else sizes.sliced(size, own)[1]
            for size, part, own in zip(x.shape, parts, cuts, strict=True)
        )
        return _splice(x, reshape(value, tuple(box)), cuts, 0)


def _first(axes: Iterable[int], x: Expression) -> list[int]:
    """Return the order of the axes of `x` that puts some of them in front."""
    return list(dict.fromkeys([*axes, *range(x.ndim)]))


def _put(x: Expression, picks: dict[int, Expression], value: Expression) -> Expression:
    """Write at an array of positions for each of some axes. `value` has the arrays' axes first.

    Where a position repeats, the last value stays, as in NumPy.
    """
    order, picked = _first(picks, x), tuple(x.shape[axis] for axis in picks)
    rest, count = tuple(x.shape[axis] for axis in order[len(picks) :]), math.prod(picked)
    places = operations.gather(reshape(arange(count), picked), list(picks.values()))
    latest = make("latest", [reshape(places, (places.size,))], (count,), _INT32)
    written = elementwise("add", latest, of_size(count - 1))
    sources = elementwise("where", latest, written, arange(count))
    if not (known := fold(sources)) and (simpler := _put_by_masks(x, picks, value, places.shape)):
        return simpler
    both = reshape(transpose(x, order), (count, *rest)), reshape(value, (places.size, *rest))
    joined = operations.gather(operations.concatenate(both, 0), [known or sources])
    return transpose(reshape(joined, (*picked, *rest)), np.argsort(order).tolist())


def _put_by_masks(
    x: Expression, picks: dict[int, Expression], value: Expression, shape: tl.Shape
) -> Expression | None:
    """Do `_put` as one `where` for each write to a row, if those are few. Rows then stay apart.

    An axis whose index is `arange` is one of rows. `shape` is that of the indices together.
    """
    rows: dict[int, int] = {}  # For such an axis of `x`, the indices' axis that runs along it.
    for axis, index in picks.items():
        size, own = x.shape[axis], (1,) * (len(shape) - index.ndim) + index.shape
        is_line = size != 1 and size in own and index.size == size
        if is_line and reshape(index, (size,)) is arange(size):
            rows |= {} if own.index(size) in rows.values() else {axis: own.index(size)}
    others = [at for at in range(len(shape)) if at not in rows.values()]
    if sizes.free_axes([count := math.prod(shape[at] for at in others)]) or count > _MOST_MASKS:
        return None

    def writes(y: Expression) -> list[Expression]:
        """Cut an index or the value into one part for each write, with the axes of `x`."""
        after = iter(range(len(shape), y.ndim))
        axes = [rows.get(at) if at in picks else next(after, None) for at in range(x.ndim)]
        y = transpose(y, [*others, *(at for at in axes if at is not None)])
        kept = iter(y.shape[len(others) :])
        part = tuple(1 if at is None else next(kept) for at in axes)
        y = reshape(y, (count, *part))
        return [reshape(operations.cut(y, 0, slice(at, at + 1)), part) for at in range(count)]

    hits = [constant(True)] * count
    for axis in (axis for axis in picks if axis not in rows):
        # Looking an index up checks its range, and counts a negative one from the end.
        index = operations.gather(numbers := arange(x.shape[axis]), [picks[axis]])
        numbers = reshape(numbers, resized((1,) * x.ndim, axis, numbers.size))
        found = (elementwise("equal", numbers, y) for y in writes(broadcast(index, shape)))
        hits = [
            b if a.number else elementwise("logical_and", a, b)
            for a, b in zip(hits, found, strict=True)
        ]
    for hit, new in zip(hits, writes(value), strict=True):
        x = elementwise("where", hit, new, x)
    return x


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
    return reshape(joined, resized(joined.shape, axis, size))


def spread(x: Expression, values: Expression, axis: int, bounds: slice) -> Expression:
    """Return `x` with `values` at the positions that a slice with any step takes of one axis."""
    size, step = x.shape[axis], constant(bounds.step or 1)
    first, count = map(of_size, sizes.sliced(size, bounds))
    own = arange(size)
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
