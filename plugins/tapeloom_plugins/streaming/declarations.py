"""Reading what a layer declares about its axes."""

from collections.abc import Sequence

import tapeloom as tl

_COMPUTING = ("forward", "prepare")


def mixed_axes(layer: tl.Layer, specs: Sequence[tl.Spec | None], position: int) -> set[int] | None:
    """Return the axes along which a layer mixes one input, or None if that is not known.

    A declaration does not speak for a subclass from another package that computes in its own way.
    """
    family = type(layer).__mro__
    declarer = next(cls for cls in family if "mixed_axes" in vars(cls))
    for cls in family[: family.index(declarer)]:
        if _package(cls) != _package(declarer) and any(name in vars(cls) for name in _COMPUTING):
            return None
    axes, spec = layer.mixed_axes(position, *specs), specs[position]
    return None if axes is None or spec is None else {axis % spec.ndim for axis in axes}


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
