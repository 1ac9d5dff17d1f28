"""The backend for NVIDIA GPUs, from the `cuda` extra."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_backends() -> dict[str, tl.Lazy]:
    return {"cupy": tl.Lazy(f"{__name__}.backend:CupyBackend")}
