"""Many named arrays in one flat buffer, so that one call can update or send them all."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from tapeloom._base.errors import TapeloomError, UsageError, suggest
from tapeloom._base.memory import allocating
from tapeloom._contracts.backend import Backend
from tapeloom._graph.call import Array, Shape
from tapeloom._graph.graph import as_array


class _UnknownNameError(TapeloomError, KeyError):
    __str__ = Exception.__str__


class NamedArrays(Mapping[str, Array]):
    """Writable views, by name, of the one buffer `flat`. Assigning to a name copies into it."""

    def __init__(self, shapes: Mapping[str, Shape], dtype: DTypeLike, backend: Backend) -> None:
        self._backend = backend
        self.ranges: dict[str, slice] = {}
        size = 0
        for name, shape in shapes.items():
            self.ranges[name] = slice(size, size := size + math.prod(shape))

        def describe() -> str:
            name = max(shapes, key=lambda name: math.prod(shapes[name]))
            return f"A set of arrays whose largest is {name!r}, of shape {shapes[name]},"

        with allocating(size * np.dtype(dtype).itemsize, describe, on_host=backend.xp is np):
            self.flat = backend.zeros(size, dtype)
        self._views = {name: self.flat[self.ranges[name]].reshape(shapes[name]) for name in shapes}

    def __getitem__(self, name: str) -> Array:
        if name not in self._views:
            raise _UnknownNameError(f"There is no {name!r}. {suggest(str(name), self._views)}")
        return self._views[name]

    def __setitem__(self, name: str, value: object) -> None:
        view = self[name]
        if type(value) is type(view) and value.shape == view.shape and value.dtype.kind == "f":
            with self._backend.on_device():
                view[...] = value
            return
        value = as_array(repr(name), value)
        if value.ndim and value.shape != view.shape:
            raise UsageError(f"{name!r} has shape {view.shape}, but was given {value.shape}.")
        self._backend.upload(view, value)

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return f"NamedArrays({ {name: view.shape for name, view in self.items()} })"

    def zeros_for(self, names: Iterable[str]) -> "NamedArrays":
        """Return a new buffer with an array of the same shape for each of `names`."""
        return NamedArrays(
            {name: self[name].shape for name in names}, self.flat.dtype, self._backend
        )

    def on_host(self) -> dict[str, Array]:
        """Return NumPy arrays by name. On a CPU backend they are the live views."""
        return {name: self._backend.download(view) for name, view in self.items()}

    def copied(self) -> dict[str, Array]:
        """Return independent NumPy arrays by name."""
        download = self._backend.download
        return {name: download(self._views[name]).copy() for name in self._views}
