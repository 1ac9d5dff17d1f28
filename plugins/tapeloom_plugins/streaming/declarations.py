"""Reading what a layer declares about its axes."""

from collections.abc import Sequence

import tapeloom as tl
from tapeloom.extend import conditions

_COMPUTING = ("forward", "prepare")


def mixed_axes(layer: tl.Layer, specs: Sequence[tl.Spec | None], position: int) -> set[int] | None:
    """Return the axes along which a layer mixes one input at any size, or None if unknown.

    A declaration does not speak for a subclass from another package that computes in its own way.
    """
    family = type(layer).__mro__
    declarer = next(cls for cls in family if "mixed_axes" in vars(cls))
    for cls in family[: family.index(declarer)]:
        if _package(cls) != _package(declarer) and any(name in vars(cls) for name in _COMPUTING):
            return None
    found = [case.result for case in conditions.cases(lambda: layer.mixed_axes(position, *specs))]
    if None in found or (spec := specs[position]) is None:
        return None
    return {axis % spec.ndim for axes in found for axis in axes or () if spec.ndim}


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
