"""Layers that normalise: batch norm, layer norm and softmax."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "BatchNorm": tl.Lazy(f"{__name__}.batch_norm:BatchNorm"),
        "LayerNorm": tl.Lazy(f"{__name__}.layer_norm:LayerNorm"),
        "Softmax": tl.Lazy(f"{__name__}.softmax:Softmax"),
        "LogSoftmax": tl.Lazy(f"{__name__}.softmax:LogSoftmax"),
    }
