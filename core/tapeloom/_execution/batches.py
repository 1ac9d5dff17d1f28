"""Batches, and the sources that `fit` draws them from."""

import hashlib
import itertools
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tapeloom._base.errors import MissingMethodError, UsageError
from tapeloom._base.memory import fits
from tapeloom._base.pickling import Picklable
from tapeloom._contracts.strategy import Strategy
from tapeloom._graph.call import Array
from tapeloom._plugins.discovery import Extension

Data: TypeAlias = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike | Sequence[ArrayLike]]
"""An array, a list of rows of different lengths, or a dict of those by name."""

_HASHED_WHOLE = 2**20
_SAMPLED_ELEMENTS = 16384


@attrs.define(eq=False)
class Batch(Picklable):
    """The data of one step. Each of the first four is an array, or a dict of them by name.

    A list of rows of different lengths can stand for an array.

    Attributes:
        inputs: The model's inputs.
        targets: What the loss compares the outputs with.
        weights: How much each item's loss counts, 0 or more. Its shape is that of the losses or
            of their leading axes, such as (batch,) or (batch, time).
        mask: False where an item is padding. It is shaped as `weights` is.
        rows: Which rows of those arrays to use, if not all. Only these are ever read.
        reset: If not None, state is carried from the previous batch, except in rows marked true.
        advance: After how many time steps the carried state is taken, if not at the end.
    """

    inputs: Any
    targets: Any = None
    weights: Any = None
    mask: Any = None
    rows: Any = attrs.field(default=None, kw_only=True)
    reset: Any = attrs.field(default=None, kw_only=True)
    advance: int | None = attrs.field(default=None, kw_only=True)


class Source(Extension):
    """Your own supply of batches. For an exact resume, they may depend only on the arguments."""

    _kind = "sources"

    def batches(
        self, epoch: int, random: "np.random.Generator"
    ) -> Iterable[Batch | tuple[Any, ...]]:
        """Yield one epoch of `Batch` objects or (inputs, targets) tuples."""
        raise MissingMethodError(f"{type(self).__name__} must define batches(self, epoch, random).")

    def resume(self, epoch: int, random: "np.random.Generator", start: int) -> Iterable[Any]:
        """Yield an epoch from batch number `start`. Override it if skipping can be cheaper."""
        return itertools.islice(self.batches(epoch, random), start, None)

    def identity(self) -> Any:
        """Return plain data that changes when the data does. Checkpoints need it."""
        return None

    def for_rank(self, strategy: Strategy) -> "Source":
        """Return this source as one MPI rank uses it. It may leave other ranks' rows unfilled."""
        return self


def most_mapped_bytes(strategy: Strategy | None) -> int:
    """Return how much of a memory map is worth reading only to identify it."""
    return 2**28 if strategy is None or strategy.size == 1 else 2**24  # A rank has its own rows.


def fingerprint(data: Any, strategy: Strategy | None = None) -> Any:
    """Return plain data that identifies an array, or a dict of them: shape, dtype and hashes.

    All of an array is hashed, unless it is a memory map of over 256 MiB, or 16 MiB where
    several ranks share the run. Of such a map only 16,384 elements are read, so that a short `fit`
    on data larger than memory stays short.
    """
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {str(name): fingerprint(array, strategy) for name, array in data.items()}
    array = np.asarray(data)
    found = {"shape": list(array.shape), "dtype": array.dtype.name}
    if isinstance(data, np.ndarray) and np.any(getattr(data, "mask", False)):
        found["mask"] = digest([np.ma.getmaskarray(data)])
    if array.size <= _HASHED_WHOLE:
        return found | {"sample": digest([array])}
    # A few runs, not many single elements, so that a memory map reads few pages.
    starts = np.linspace(0, array.size - 256, _SAMPLED_ELEMENTS // 256).astype(np.int64)
    found["sample"] = digest([array.flat[(starts[:, None] + np.arange(256)).ravel()]])
    is_in_memory = fits(array.nbytes) and not _is_mapped(array)  # A broadcast view may be vast.
    is_read = is_in_memory or array.nbytes <= most_mapped_bytes(strategy)
    return found | {"whole_hash": digest([array])} if is_read else found


def digest(arrays: Iterable[Array], dtype: DTypeLike | None = None) -> str:
    """Return a short hash of the elements of some arrays, as `dtype` if that is given."""
    hashed = hashlib.sha256()
    for array in arrays:
        rows = max(1, _HASHED_WHOLE * len(array) // array.size) if array.ndim and array.size else 1
        for start in range(0, len(array := np.atleast_1d(array)), rows):  # Copies stay small.
            hashed.update(
                array[start : start + rows].astype(dtype or array.dtype, copy=False).tobytes()
            )
    return hashed.hexdigest()[:16]


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def as_batch(data: Any) -> Batch:
    """Accept a `Batch` or a tuple of its first fields."""
    if isinstance(data, Batch):
        return data
    if isinstance(data, tuple | list) and 1 <= len(data) <= 4:
        return Batch(*data)
    raise UsageError(
        f"Expected (inputs, targets), a Batch or a Source, but got {type(data).__name__}. "
        "To supply your own batches, subclass tapeloom.Source."
    )


def is_ragged(data: Any) -> bool:
    """Whether a batch, or one of its fields, lists rows that no one array of numbers can hold."""
    if type(data) is np.ndarray and not data.dtype.hasobject:
        return False
    if isinstance(data, Batch):
        fields = data.inputs, data.targets, data.weights, data.mask
        return any(field is not None and is_ragged(field) for field in fields)
    if isinstance(data, Mapping):
        return any(map(is_ragged, data.values()))
    if isinstance(data, list | tuple):
        return len(set(map(_shape_of, data))) > 1
    holds_objects = getattr(data, "dtype", None) == np.dtype(object) and np.ndim(data) == 1
    return holds_objects and any(map(_shape_of, data))


def _shape_of(row: object) -> tuple[int, ...]:
    if isinstance(row, list | tuple):
        return (len(row), *_shape_of(row[0])) if row else (0,)
    return tuple(getattr(row, "shape", ()))


def count_rows(arrays: Sequence[Array | None], axes: Sequence[int | None]) -> int:
    """Return the number of samples, which the arrays must agree on."""
    shapes = [
        (a.shape, axis)
        for a, axis in zip(arrays, axes, strict=True)
        if a is not None and axis is not None
    ]
    counts = {shape[axis] if axis < len(shape) else 0 for shape, axis in shapes}
    if len(counts) != 1 or 0 in counts:
        raise UsageError(
            "The arrays must have the same number of rows, at least one, "
            f"but have shapes {[shape for shape, _ in shapes]}."
        )
    return int(counts.pop())


def take_rows(arrays: Sequence[Any], axes: Sequence[int | None], rows: Any) -> list[Any]:
    """Return those rows, a slice or indices, of each array that has a batch axis."""
    return [
        array if array is None or axis is None else array[(slice(None),) * axis + (rows,)]
        for array, axis in zip(arrays, axes, strict=True)
    ]
