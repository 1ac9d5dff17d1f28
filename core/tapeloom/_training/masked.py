"""Targets that are masked arrays. An item with a masked target counts for nothing."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._graph.call import Array, Shape, Spec
from tapeloom._graph.graph import Graph
from tapeloom._graph.shapes import infer


def item_shape(graph: Graph, label: str, arrays: Sequence[Array | None]) -> Shape:
    """Return the shape of the items of the loss node `label`, when `graph` is fed `arrays`."""
    specs, deciding = {}, graph.deciding_values()
    for source, array in zip(graph.inputs, arrays, strict=True):
        if array is not None:
            kind = array.dtype.kind if source.shape is None else np.dtype(source.dtype or "f").kind
            dtype = {"f": "float32", "b": "bool"}.get(kind, "int64")
            value = np.asarray(array, dtype) if source.name in deciding else None
            specs[source.name] = Spec(array.shape, dtype, value)
    sites, _ = infer(attrs.evolve(graph, outputs={label: label}).pruned(), specs, "float32")
    loss: Any = sites[-1].node.layer
    return tuple(loss.items(*sites[-1].inputs[:2]))


def mask_of_items(masked: Array, item_axes: int, given: Array | None) -> Array:
    """Return a loss's mask: the `given` one, and false wherever part of a target is `masked`."""
    present: Array = np.asarray(~masked.any(axis=tuple(range(item_axes, masked.ndim))))
    if given is None:
        return present
    axes = max(present.ndim, given.ndim)
    if present.shape[: given.ndim] != given.shape[: present.ndim]:
        raise UsageError(
            f"A mask of shape {given.shape} does not fit masked targets of shape {masked.shape}."
        )
    present, given = (a.reshape(a.shape + (1,) * (axes - a.ndim)) for a in (present, given))
    return present * given
