"""Numbers and constant arrays that vary with the free axes, computed from shapes at run time.

A trace has concrete sizes, so code is traced in several trials, at different sizes. Each method
here takes what one quantity was in every trial, and writes a rule that gives all of those.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.exporting.writing import Export, tensor_type

Series: TypeAlias = tuple[int, ...]
"""A size in each trial."""
_Factors: TypeAlias = tuple[Series, ...]

_MOST_FACTORS = 3
_DIVISORS = (*range(1, 17), 32)


def varying(reason: str) -> tl.UsageError:
    """Return the refusal of code whose dependence on a free axis cannot be written."""
    return tl.UsageError(
        f"cannot keep its axes free, because {reason}. Fix the inputs' sizes with "
        "tapeloom.tasks.set_input_shapes, or give it an exporter through tapeloom_onnx_exporters."
    )


def is_fixed(values: Sequence[Any]) -> bool:
    """Whether something is the same in every trial."""
    return all(np.array_equal(value, values[0], equal_nan=True) for value in values[1:])


class FreeAxes:
    """The writer of what depends on a node's free axes. Each result has no axes unless stated.

    `shapes` has each input's shape in every trial, by the input's ONNX name.
    """

    def __init__(self, node: Export, shapes: Mapping[str, Sequence[tl.Shape]]) -> None:
        self._node, self._whole = node, node.with_dtype("int64")
        self._written: dict[Series, str] = {}
        self._sources: dict[Series, tuple[str, int]] = {}
        for name, trials in shapes.items():
            for axis, sizes in enumerate(zip(*trials, strict=True)):
                if not is_fixed(sizes):
                    self._sources.setdefault(sizes, (name, axis))

    def shape(self, shapes: Sequence[Sequence[int]]) -> str:
        """Return a vector of integers."""
        add, integers = self._whole.add, self._whole.integers
        if is_fixed(shapes):
            return integers(*shapes[0])
        parts = [
            integers(sizes[0])
            if is_fixed(sizes)
            else add("Unsqueeze", self.integer(sizes), integers(0))
            for sizes in zip(*shapes, strict=True)
        ]
        return add("Concat", *parts, axis=0)

    def integer(self, values: Sequence[int]) -> str:
        """Return an integer."""
        if found := self._integer(tuple(values)):
            return found
        raise varying(f"it uses a size that follows them by no simple rule: {_listed(values)}")

    def _products(self) -> Iterator[tuple[_Factors, tl.Array]]:
        for count in range(1, _MOST_FACTORS + 1):
            for factors in itertools.combinations_with_replacement(self._sources, count):
                yield factors, np.prod(factors, axis=0)

    def _product(self, factors: _Factors) -> str:
        multiply = functools.partial(self._whole.add, "Mul")
        return functools.reduce(multiply, map(self.integer, factors))

    def _integer(self, values: Series) -> str | None:
        add = self._whole.add
        if is_fixed(values):
            return self._whole.constant(values[0])
        if values in self._sources and values not in self._written:
            name, axis = self._sources[values]
            self._written[values] = add("Gather", add("Shape", name), axis)
        if values not in self._written and (found := self._linear(np.array(values))):
            self._written[values] = found
        return self._written.get(values)

    def _linear(self, values: tl.Array) -> str | None:
        """Try (a·p + b·q + offset) // divisor, where p and q are products of sizes."""
        add = self._whole.add
        for count, divisor in [*((1, divisor) for divisor in _DIVISORS), (2, 1), (3, 1)]:
            for terms in itertools.combinations(self._products(), count):
                columns = np.stack([product for _, product in terms], axis=1)
                if len(np.unique(columns, axis=0)) < count + 2:  # So few would fit any rule.
                    continue
                slopes = np.linalg.lstsq(columns - columns.mean(0), divisor * values)[0]
                weights = np.rint(slopes).astype(int)
                offset = (divisor * values - columns @ weights).max()
                if ((columns @ weights + offset) // divisor == values).all():
                    total = self._whole.constant(offset)
                    for (factors, _), weight in zip(terms, weights, strict=True):
                        total = add("Add", total, add("Mul", self._product(factors), weight))
                    return total if divisor == 1 else add("Div", total, divisor)
        return None

    def _real(self, values: tl.Array) -> str:
        """Try a whole number, and then a multiple of a power or the logarithm of a size."""
        add, to = self._node.add, tensor_type(self._node.dtype)
        if is_fixed(list(values)):
            return self._node.constant(values[0])
        is_whole = (values == np.rint(values)).all() and abs(values).max() < 2**53
        if is_whole and (found := self._integer(tuple(map(int, values)))):
            return add("Cast", found, to=to)
        rules = itertools.product((0, -1, 1), self._products(), (1, -1, 0.5, -0.5, None))
        for offset, (factors, product), power in rules:
            with np.errstate(all="ignore"):
                base = product + float(offset)
                scales = values / (np.log(base) if power is None else base**power)
            if np.isfinite(scales).all() and np.allclose(scales, scales[0], 1e-9, 0):
                size = add("Add", add("Cast", self._product(factors), to=to), offset)
                curve = add("Log", size) if power is None else add("Pow", size, power)
                return add("Mul", curve, scales[0])
        raise varying(f"it uses a number that follows them by no simple rule: {_listed(values)}")

    def constant(self, arrays: Sequence[tl.Array]) -> str:
        """Return an array: a fixed one, a ramp such as `arange` gives, or a band of diagonals."""
        node = self._node if arrays[0].dtype.kind == "f" else self._node.with_dtype(arrays[0].dtype)
        if is_fixed(arrays):
            with np.errstate(over="ignore"):
                return node.constant(arrays[0])
        is_filled = all(array.size for array in arrays)
        if is_filled and (found := self._band(node, arrays) or self._ramp(node, arrays)):
            return found
        raise varying(
            f"it makes a constant array, of shape {arrays[0].shape} at one size, that follows them "
            "by no simple rule. Compute it from call.xp.arange, which is traced"
        )

    def _positions(self, arrays: Sequence[tl.Array], axis: int) -> str:
        """Return the index along an axis, shaped to broadcast against the array."""
        whole, ndim = self._whole, arrays[0].ndim
        steps = whole.add("Range", 0, self.integer([array.shape[axis] for array in arrays]), 1)
        others = [other for other in range(ndim) if other != axis]
        return whole.add("Unsqueeze", steps, whole.integers(*others)) if others else steps

    def _ramp(self, node: Export, arrays: Sequence[tl.Array]) -> str | None:
        if node.dtype.kind == "b":
            return None
        axes, origins, strides = _long_axes(arrays), [array.flat[0] for array in arrays], []
        for array, origin in zip(arrays, origins, strict=True):
            with np.errstate(all="ignore"):
                steps = [array.take(1, axis, mode="clip").flat[0] - origin for axis in axes]
                grid = np.indices(array.shape, sparse=True)
                ramp = origin + sum(s * grid[a] for s, a in zip(steps, axes, strict=True))
            if not np.allclose(ramp, array, 1e-12, 1e-12):
                return None
            strides.append(steps)
        number: Callable[[Any], str] = self._real if node.dtype.kind == "f" else self.integer
        total = number(np.array(origins))
        for axis, stride in zip(axes, np.transpose(strides), strict=True):
            index = node.add("Cast", self._positions(arrays, axis), to=tensor_type(node.dtype))
            total = node.add("Add", total, node.add("Mul", index, number(stride)))
        if arrays[0].ndim and not axes:
            return node.add("Reshape", total, node.integers(*arrays[0].shape))
        return total

    def _band(self, node: Export, arrays: Sequence[tl.Array]) -> str | None:
        """Try one value on the diagonals from `low` to `high`, and another elsewhere."""
        axes, largest = _long_axes(arrays), max(arrays, key=np.size)
        if len(axes) != 2 or len(values := np.unique(largest)) != 2:
            return None

        def diagonals(array: tl.Array) -> Any:
            grid = np.indices(array.shape, np.int32, sparse=True)
            return grid[axes[1]] - grid[axes[0]]

        every, add = diagonals(largest), self._whole.add
        for inside, outside in (values, values[::-1]):
            held = every[largest == inside]
            low = -math.inf if held.min() == every.min() else held.min()
            high = math.inf if held.max() == every.max() else held.max()
            masks = ((low <= diagonals(array)) & (diagonals(array) <= high) for array in arrays)
            if all(map(np.array_equal, (np.where(m, inside, outside) for m in masks), arrays)):
                index = add("Sub", *(self._positions(arrays, axis) for axis in axes[::-1]))
                limits = (("GreaterOrEqual", low), ("LessOrEqual", high))
                tests = [add(test, index, limit) for test, limit in limits if math.isfinite(limit)]
                mask = functools.reduce(functools.partial(add, "And"), tests)
                if node.dtype.kind == "b":
                    return mask if inside else add("Not", mask)
                return node.add("Where", mask, inside, outside)
        return None


def _long_axes(arrays: Sequence[tl.Array]) -> list[int]:
    return [axis for axis in range(arrays[0].ndim) if any(a.shape[axis] > 1 for a in arrays)]


def _listed(values: Any) -> str:
    return ", ".join(f"{value:g}" for value in list(dict.fromkeys(values))[:4]) + " and so on"
