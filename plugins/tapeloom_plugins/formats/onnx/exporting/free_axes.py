"""Where a file finds, at run time, the sizes that follow its free axes."""

from collections.abc import Mapping
from typing import NamedTuple

import tapeloom as tl
from tapeloom.extend import sizes


class Source(NamedTuple):
    """An ONNX value that has a size: as one of its axes, or else as one of its elements."""

    name: str
    position: int
    is_axis: bool = True


def sources_in(specs: Mapping[str, tl.Spec]) -> dict[sizes.Size, Source]:
    """Return the free sizes that some ONNX values have, each from the first that has it."""
    found: dict[sizes.Size, Source] = {}
    for name, spec in specs.items():
        elements = spec.sizes[spec.ndim :]
        for is_axis, own in ((True, spec.shape), (False, elements * (len(elements) == spec.size))):
            for position, size in enumerate(own):
                if isinstance(size, sizes.Size):
                    found.setdefault(size, Source(name, position, is_axis))
    return found
