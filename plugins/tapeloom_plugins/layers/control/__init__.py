"""Layers that hold other layers: the branches and loops of imported models."""

import tapeloom as tl

_MODULES = {"If": "branch", "Loop": "loop", "LoopCounter": "counter"}


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {name: tl.Lazy(f"{__name__}.{module}:{name}") for name, module in _MODULES.items()}
