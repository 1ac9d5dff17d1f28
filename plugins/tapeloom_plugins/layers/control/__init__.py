"""Layers that hold other layers: recurrences of your own, and imported branches and loops."""

import tapeloom as tl

_MODULES = {"If": "branch", "Loop": "loop", "LoopCounter": "counter", "Scan": "scan"}


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {name: tl.Lazy(f"{__name__}.{module}:{name}") for name, module in _MODULES.items()}


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {"WireScan": tl.Lazy(f"{__name__}.wiring:scan")}
