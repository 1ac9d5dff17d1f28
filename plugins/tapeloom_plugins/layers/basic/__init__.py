"""Small layers that most models need."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "Activation": tl.Lazy(f"{__name__}.activation:Activation"),
        "Embedding": tl.Lazy(f"{__name__}.embedding:Embedding"),
        "Dropout": tl.Lazy(f"{__name__}.dropout:Dropout"),
        "GaussianSample": tl.Lazy(f"{__name__}.sampling:GaussianSample"),
        "Noise": tl.Lazy(f"{__name__}.sampling:Noise"),
        "Add": tl.Lazy(f"{__name__}.joining:Add"),
        "Concatenate": tl.Lazy(f"{__name__}.joining:Concatenate"),
        "LogMel": tl.Lazy(f"{__name__}.log_mel:LogMel"),
        "Flatten": tl.Lazy(f"{__name__}.flatten:Flatten"),
    }
