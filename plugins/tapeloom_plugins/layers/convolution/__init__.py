"""Convolutions, plain and transposed."""

import tapeloom as tl

_NAMES = ("Conv", "Conv1d", "Conv2d", "ConvTranspose", "ConvTranspose1d", "ConvTranspose2d")


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {name: tl.Lazy(f"{__name__}.layers:{name}") for name in _NAMES}
