"""Named parameters as one vector, in the order of the model's own."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

import tapeloom as tl


def pack(arrays: Iterable[tl.Array]) -> tl.Array:
    """Return arrays as one float64 vector."""
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


def unpack(vectors: tl.Array, shapes: Mapping[str, tl.Shape]) -> dict[str, tl.Array]:
    """Cut the last axis into the parameters. One that is a single number comes as a scalar."""
    found, start = {}, 0
    for name, shape in shapes.items():
        run = vectors[..., start : (start := start + math.prod(shape))]
        found[name] = run.reshape((*vectors.shape[:-1], *shape))[()]
    return found


def labels(shapes: Mapping[str, tl.Shape]) -> list[str]:
    """Return a name for each element, such as `w[3]`."""
    return [
        f"{name}{list(index)}" if index else name
        for name, shape in shapes.items()
        for index in np.ndindex(*shape)
    ]
