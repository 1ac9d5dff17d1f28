"""Named parameters as one vector, in the order of the model's own."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

import tapeloom as tl

Shapes: TypeAlias = Mapping[str, tl.Shape]


def pack(arrays: Iterable[tl.Array]) -> tl.Array:
    """Return arrays as one float64 vector."""
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


def runs(shapes: Shapes) -> dict[str, slice]:
    """Return where each parameter lies in the vector."""
    end = 0
    return {name: slice(end, end := end + math.prod(shape)) for name, shape in shapes.items()}


def unpack(vectors: tl.Array, shapes: Shapes) -> dict[str, tl.Array]:
    """Cut the last axis into the parameters. One that is a single number comes as a scalar."""
    rows = vectors.shape[:-1]
    return {
        k: vectors[..., run].reshape((*rows, *shapes[k]))[()] for k, run in runs(shapes).items()
    }


def labels(shapes: Shapes) -> list[str]:
    """Return a name for each element, such as `w[3]`."""
    return [
        f"{name}{list(index)}" if index else name
        for name, shape in shapes.items()
        for index in np.ndindex(*shape)
    ]
