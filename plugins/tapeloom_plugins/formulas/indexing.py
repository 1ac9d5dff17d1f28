"""NumPy's indexing, for reading and for assignment, as expressions."""

from typing import Any

import attrs
import numpy as np

from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression, constant


def _is_array(part: Any) -> bool:
    return isinstance(part, Expression | np.ndarray)


@attrs.frozen
class Index:
    """An index in which the ellipsis is spelled out.

    Attributes:
        parts: An int, a slice or an array of ints for each axis, and None for each new axis.
        together: Whether the arrays were written side by side, which decides where their axes go.
    """

    parts: tuple[Any, ...]
    together: bool

    @classmethod
    def parse(cls, key: tuple[Any, ...], ndim: int) -> "Index":
        """Read a key whose traced arrays have become expressions."""
        parts: list[Any] = []
        for part in key:
            array = np.asarray(part) if isinstance(part, list | tuple | np.ndarray) else None
            if array is not None and array.dtype.kind == "b":
                parts += np.nonzero(array)
            else:
                parts.append(part if array is None else array if array.ndim else array.item())
        chosen = [at for at, part in enumerate(parts) if _is_array(part) or np.isscalar(part)]
        together = not chosen or chosen[-1] - chosen[0] == len(chosen) - 1
        rest = [slice(None)] * (ndim - sum(part is not None and part is not ... for part in parts))
        at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        return cls((*parts[:at], *rest, *parts[at + 1 :]), together)

    @property
    def is_basic(self) -> bool:
        """Whether NumPy would give a view."""
        return not any(map(_is_array, self.parts))

    def _ranges(self, x: Expression) -> list[range]:
        """Return the positions that a basic index takes along each axis."""
        parts = [part for part in self.parts if part is not None]
        found = [range(size)[part] for size, part in zip(x.shape, parts, strict=True)]
        return [each if isinstance(each, range) else range(each, each + 1) for each in found]

    def read(self, x: Expression) -> Expression:
        """Return `x[index]`."""
        if not self.is_basic:
            return self._gather(x)
        shape = np.broadcast_to(False, x.shape)[self.parts].shape
        for axis, positions in enumerate(self._ranges(x)):
            x = operations.cut(x, axis, positions)
        return operations.reshape(x, shape)

    def _gather(self, x: Expression) -> Expression:
        # With arrays about, NumPy treats a whole number as an array of no axes.
        axes = [at for at, part in enumerate(self.parts) if _is_array(part) or np.isscalar(part)]
        slices = [slice(None) if at in axes else part for at, part in enumerate(self.parts)]
        x, indices = Index(tuple(slices), True).read(x), [self.parts[axis] for axis in axes]
        for position, axis in enumerate(axes):
            if not isinstance(indices[position], Expression):
                indices[position] = np.arange(x.shape[axis])[indices[position]]
        if len(axes) == 1 and isinstance(known := indices[0], np.ndarray):
            shape = (*x.shape[: axes[0]], *known.shape, *x.shape[axes[0] + 1 :])
            return operations.reshape(operations.take(x, axes[0], known.ravel()), shape)
        indices = [index if isinstance(index, Expression) else constant(index) for index in indices]
        if any(index.kind != "i" for index in indices):
            raise IndexError("arrays used as indices must hold integers")
        others = [axis for axis in range(x.ndim) if axis not in axes]
        taken = operations.gather(operations.transpose(x, axes + others), indices)
        count, before = taken.ndim - len(others), axes[0] if self.together else 0
        order = [*range(count, count + before), *range(count), *range(count + before, taken.ndim)]
        return operations.transpose(taken, order)

    def write(self, x: Expression, value: Expression) -> Expression:
        """Return `x` after `x[index] = value`, where `value` has the shape that `read` gives."""
        if self.is_basic:
            ranges = self._ranges(x)
            return _splice(x, operations.reshape(value, tuple(map(len, ranges))), ranges, 0)
        flat, values = operations.reshape(x, (x.size,)), operations.reshape(value, (value.size,))
        if any(isinstance(part, Expression) for part in self.parts):
            if value.number is None:
                raise TypeError(
                    "only one number can be assigned at computed indices. Use xp.where, with a "
                    "comparison such as ids[..., None] == xp.arange(count)"
                )
            places = self.read(constant(np.arange(x.size).reshape(x.shape)))
            ones = operations.broadcast(constant(1.0), places.shape)
            hit = operations.reshape(operations.scatter(ones, [places], flat.shape), x.shape)
            return operations.elementwise("where", hit, operations.unbroadcast(value), x)
        sources = np.arange(x.size).reshape(x.shape)
        sources[self.parts] = x.size + np.arange(value.size).reshape(value.shape)
        joined = operations.concatenate([flat, values], 0)
        return operations.reshape(operations.take(joined, 0, sources.ravel()), x.shape)


def _splice(x: Expression, value: Expression, ranges: list[range], axis: int) -> Expression:
    """Put `value` in the box `ranges` of `x`, by joining what lies around it, axis by axis."""
    if axis == x.ndim or not value.size:
        return value if value.size else x
    if (positions := ranges[axis]).step != 1 and len(positions) > 1:
        inner = _splice(operations.cut(x, axis, positions), value, ranges, axis + 1)
        sources = np.arange(x.shape[axis])
        sources[positions] = x.shape[axis] + np.arange(len(positions))
        return operations.take(operations.concatenate([x, inner], axis), axis, sources)
    first, end = ranges[axis][0], ranges[axis][-1] + 1
    parts = [
        operations.cut(x, axis, range(first)),
        _splice(operations.cut(x, axis, range(first, end)), value, ranges, axis + 1),
        operations.cut(x, axis, range(end, x.shape[axis])),
    ]
    return operations.concatenate(parts, axis)
