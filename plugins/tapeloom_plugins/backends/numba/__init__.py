"""Compiled vector kernels for the CPU, from the `fast` extra."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_backends() -> dict[str, tl.Lazy]:
    return {"numba": tl.Lazy(f"{__name__}.backend:NumbaBackend")}
