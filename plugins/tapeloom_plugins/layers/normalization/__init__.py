"""Layers that normalise: batch, layer, group and RMS norms, and softmax."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "BatchNorm": tl.Lazy(f"{__name__}.batch_norm:BatchNorm"),
        "LayerNorm": tl.Lazy(f"{__name__}.layer_norm:LayerNorm"),
        "GroupNorm": tl.Lazy(f"{__name__}.group_norm:GroupNorm"),
        "RMSNorm": tl.Lazy(f"{__name__}.rms_norm:RMSNorm"),
        "Softmax": tl.Lazy(f"{__name__}.softmax:Softmax"),
        "LogSoftmax": tl.Lazy(f"{__name__}.softmax:LogSoftmax"),
    }
