"""Element-wise activation functions."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_activations() -> dict[str, tl.Lazy]:
    return {
        "Identity": tl.Lazy(f"{__name__}.functions:Identity"),
        "ReLU": tl.Lazy(f"{__name__}.functions:ReLU"),
        "LeakyReLU": tl.Lazy(f"{__name__}.functions:LeakyReLU"),
        "Tanh": tl.Lazy(f"{__name__}.functions:Tanh"),
        "Sigmoid": tl.Lazy(f"{__name__}.functions:Sigmoid"),
        "GELU": tl.Lazy(f"{__name__}.functions:GELU"),
        "SiLU": tl.Lazy(f"{__name__}.functions:SiLU"),
        "Softplus": tl.Lazy(f"{__name__}.functions:Softplus"),
        "RectifiedSqrt": tl.Lazy(f"{__name__}.functions:RectifiedSqrt"),
        "RectifiedLog": tl.Lazy(f"{__name__}.functions:RectifiedLog"),
        "RectifiedTanh": tl.Lazy(f"{__name__}.functions:RectifiedTanh"),
        "ClippedReLU": tl.Lazy(f"{__name__}.functions:ClippedReLU"),
    }
