"""Element-wise activation functions."""

import tapeloom as tl

_NAMES = (
    "Identity ReLU LeakyReLU Tanh Sigmoid GELU SiLU Softplus RectifiedSqrt RectifiedLog "
    "RectifiedTanh ClippedReLU ELU HardSigmoid HardSwish"
)


@tl.hookimpl
def tapeloom_activations() -> dict[str, tl.Lazy]:
    return {name: tl.Lazy(f"{__name__}.functions:{name}") for name in _NAMES.split()}
