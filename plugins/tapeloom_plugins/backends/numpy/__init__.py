"""The backend that needs only NumPy."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_backends() -> dict[str, tl.Lazy]:
    return {
        "numpy": tl.Lazy(f"{__name__}.backend:NumpyBackend"),
    }
