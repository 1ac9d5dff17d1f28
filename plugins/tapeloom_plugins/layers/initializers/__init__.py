"""Initializers, which draw a parameter's initial values."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_initializers() -> dict[str, tl.Lazy]:
    return {
        "Uniform": tl.Lazy(f"{__name__}.distributions:Uniform"),
        "Normal": tl.Lazy(f"{__name__}.distributions:Normal"),
        "FanInUniform": tl.Lazy(f"{__name__}.distributions:FanInUniform"),
        "Xavier": tl.Lazy(f"{__name__}.distributions:Xavier"),
        "Kaiming": tl.Lazy(f"{__name__}.distributions:Kaiming"),
        "Orthogonal": tl.Lazy(f"{__name__}.distributions:Orthogonal"),
    }
