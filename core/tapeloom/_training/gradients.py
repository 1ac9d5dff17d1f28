"""Gradients on their way to and from a loop that the user writes."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from tapeloom._base.errors import NonFiniteError, UsageError, suggest
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._graph.graph import as_array


class BatchGradients(dict[str, Array]):
    """Gradients by parameter, with what else a step would take from their batch.

    Attributes:
        statistics: The values that the batch would leave in batch norm's running statistics.
        weight: The total weight of its items, by which accumulated batches count.
    """

    statistics: dict[str, Array]
    weight: float


def clipping_factor(clip_norm: float | None, square_norm: float) -> float:
    """Return what scales a gradient down to `clip_norm`, if it is longer."""
    return min(1.0, clip_norm / (math.sqrt(square_norm) + 1e-6)) if clip_norm else 1.0


def take_in(what: str, given: object, buffers: NamedArrays, known: Collection[str]) -> None:
    """Check arrays and copy them into `buffers`. The rest of `known` are frozen, and left out."""
    if not isinstance(given, Mapping):
        raise UsageError(f"Expected a dict with each parameter's {what}, but got {given!r:.80}.")
    for name in given:
        if name not in known:
            raise UsageError(f"There is no parameter {name!r}. {suggest(str(name), known)}")
    for name, buffer in buffers.items():
        if name not in given:
            raise UsageError(f"No {what} was given for {name!r}. Give one, or freeze it in a plan.")
        array = as_array(f"The {what} of {name!r}", given[name])
        if array.shape != buffer.shape:
            raise UsageError(
                f"The {what} of {name!r} must have shape {buffer.shape}, but has {array.shape}."
            )
        if not (np.abs(array) <= np.finfo(buffer.dtype).max).all():
            raise NonFiniteError(f"The {what} of {name!r} is not finite. Nothing was changed.")
        buffers[name] = array
