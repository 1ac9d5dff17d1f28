"""Targets that are masked arrays. An item with a masked target counts for nothing."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, infer
from tapeloom.internal import Objective
from tapeloom_plugins.streaming.scoring import product

_item_axes: weakref.WeakKeyDictionary[Objective, dict[Hashable, int]] = weakref.WeakKeyDictionary()


def unmask(objective: Objective, arrays: list[Any]) -> list[Any]:
    """Turn the mask of each masked target into the mask of its loss."""
    for name in objective.losses:
        at = objective.target_position(name)
        if hasattr(target := arrays[at], "mask"):
            arrays[at] = target.filled(0)
            axes = count_item_axes(objective, name, arrays)
            arrays[at + 2] = _mask_of_items(np.ma.getmaskarray(target), axes, arrays[at + 2])
    return arrays


def count_item_axes(objective: Objective, name: str, arrays: Sequence[tl.Array | None]) -> int:
    """Return how many axes the items of a loss have, for targets such as these."""
    known = _item_axes.setdefault(objective, {})
    key = name, *(None if a is None else (a.ndim, a.dtype) for a in arrays)
    if key not in known:
        known[key] = len(_item_shape(objective.loss_graph, f"loss of {name}", arrays))
    return known[key]


def _item_shape(graph: Graph, label: str, arrays: Sequence[tl.Array | None]) -> tl.Shape:
    """Return the shape of the items of the loss node `label`, when `graph` is fed `arrays`."""
    specs, deciding = {}, graph.deciding_values()
    for source, array in zip(graph.inputs, arrays, strict=True):
        if array is not None:
            kind = array.dtype.kind if source.shape is None else np.dtype(source.dtype or "f").kind
            dtype = {"f": "float32", "b": "bool"}.get(kind, "int64")
            value = np.asarray(array, dtype) if source.name in deciding else None
            specs[source.name] = tl.Spec(array.shape, dtype, value)
    graph = attrs.evolve(graph, outputs={label: label}).pruned()
    (_, found), node = infer(graph, specs, "float32"), graph.nodes[-1]
    loss: Any = node.layer
    return tuple(loss.items(*(found.get(str(name)) for name in node.inputs[:2])))


def _mask_of_items(masked: tl.Array, item_axes: int, given: tl.Array | None) -> tl.Array:
    """Return a loss's mask: the `given` one, and false wherever part of a target is `masked`."""
    present: tl.Array = np.asarray(~masked.any(axis=tuple(range(item_axes, masked.ndim))))
    if given is not None and present.shape[: given.ndim] != given.shape[: present.ndim]:
        raise tl.UsageError(
            f"A mask of shape {given.shape} does not fit masked targets of shape {masked.shape}."
        )
    return np.asarray(product(present, given))
