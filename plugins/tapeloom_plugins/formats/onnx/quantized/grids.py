"""The arithmetic between integers and the numbers that they stand for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnx.numpy_helper import from_array, to_array

import tapeloom as tl

_UNQUANTIZED = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Grid(NamedTuple):
    """The numbers (integer - zero) · scale. Several scales lie along `axes`, one to a `block`."""

    scale: TensorProto
    zero: TensorProto | None
    axes: tuple[int, ...] = (1,)
    block: int = 0

    def spread(self, shape: tl.Shape) -> Iterator[tl.Array]:
        """Yield the scale and the zero point, shaped to broadcast against `shape`."""
        for tensor in (self.scale, self.zero):
            array = np.zeros(()) if tensor is None else to_array(tensor).astype("float64")
            if array.size == 1:
                yield array.reshape(())
            elif self.block:
                yield array.take(np.arange(shape[self.axes[0]]) // self.block, self.axes[0])
            else:
                sizes = [1] * len(shape)
                for axis, size in zip(self.axes, array.shape, strict=False):
                    sizes[axis] = size
                yield array.reshape(sizes)

    def numbers(self, integers: tl.Array) -> tl.Array:
        """Return what the integers stand for, in float32."""
        scale, zero = self.spread(integers.shape)
        values = np.broadcast_to((integers.astype("float64") - zero) * scale, integers.shape)
        return values.astype("float32")

    def dequantized(self, tensor: TensorProto) -> tl.Array:
        """Return what a stored tensor stands for. A file may leave its rounding to run time."""
        array = to_array(tensor)
        return self.numbers(self.integers(array) if tensor.data_type in _UNQUANTIZED else array)

    def integers(self, numbers: tl.Array) -> tl.Array:
        """Return the nearest integers within the limits, as floats."""
        scale, zero = self.spread(numbers.shape)
        rounded: tl.Array = np.rint(numbers / scale.astype("float32")) + zero
        return rounded.clip(*self.limits())

    def limits(self) -> tuple[int, int]:
        """Return the least and the greatest integer."""
        limits = np.iinfo("uint8" if self.zero is None else to_array(self.zero).dtype)
        return limits.min, limits.max

    def equals(self, other: "Grid") -> bool:
        """Whether the other holds the same numbers, even if in other tensors."""
        first, second = (
            [None if t is None else (t.data_type, to_array(t).tobytes()) for t in grid[:2]]
            for grid in (self, other)
        )
        return first == second and (self.is_uniform or self[2:] == other[2:])

    @property
    def is_uniform(self) -> bool:
        """Whether one scale serves every element."""
        return to_array(self.scale).size == 1


def is_symmetric(tensor: TensorProto, grid: Grid) -> bool:
    """Whether the integers are signed, and 0 stands for 0."""
    return tensor.data_type == TensorProto.INT8 and not (grid.zero and to_array(grid.zero).any())


def quantize(values: tl.Array, tensor: TensorProto, grid: Grid) -> None:
    """Give `tensor` the 8-bit form of `values`, on its grid or on one that just spans them.

    The closer of the two is taken. A new grid rounds every element afresh, which costs more than
    a little training has gained.
    """
    before, (scale, _) = to_array(tensor), grid.spread(values.shape)
    low, high = (-127, 127) if is_symmetric(tensor, grid) else grid.limits()
    if low // 2 <= before.min() and before.max() <= -(-high // 2):
        low, high = low // 2, -(-high // 2)  # Files keep to 7 bits for CPUs whose sums overflow.
    across = tuple(at for at in range(values.ndim) if not scale.ndim or scale.shape[at] == 1)
    least, most = (f(values, across, keepdims=True, initial=0) for f in (np.min, np.max))
    if symmetric := is_symmetric(tensor, grid):
        least, most = np.minimum(least, -most), np.maximum(most, -least)
    scale = np.where(most > least, (most - least) / (high - low), 1).astype("float32")
    zero = 0 if symmetric else np.rint(low - least / scale)
    integers = (np.rint(values / scale) + zero).clip(low, high)
    changes = [(tensor, integers), (grid.scale, scale), (None if symmetric else grid.zero, zero)]
    kept = grid.integers(values).clip(low, high)
    errors = grid.numbers(kept) - values, (integers - zero) * scale - values
    if np.linalg.norm(errors[0]) <= np.linalg.norm(errors[1]):
        changes = [(tensor, kept)]
    for place, array in changes:
        if place is not None:
            old = to_array(place)
            new = np.asarray(array).astype(old.dtype).reshape(old.shape)
            place.CopyFrom(from_array(new, place.name))
