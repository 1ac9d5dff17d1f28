"""Choosing which sites get a kernel."""

import pkgutil
from collections.abc import Collection

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.fusion import fuse

# By exact class, since a subclass may compute something else. Each module loads on first use.
_KERNELS = {
    "layers.basic.activation.Activation": "dense:Activation",
    "layers.basic.embedding.Embedding": "embedding:Embedding",
    "layers.convolution.layers.Conv": "convolution:Conv",
    "layers.convolution.layers.Conv1d": "convolution:Conv",
    "layers.convolution.layers.Conv2d": "convolution:Conv",
    "layers.dense.layer.Dense": "dense:Dense",
    "training.losses.classification.CrossEntropy": "cross_entropy:CrossEntropy",
    "layers.normalization.batch_norm.BatchNorm": "batch_norm:BatchNorm",
    "layers.pooling.layers.MaxPool": "pooling:MaxPool",
    "layers.pooling.layers.MaxPool1d": "pooling:MaxPool",
    "layers.pooling.layers.MaxPool2d": "pooling:MaxPool",
    "layers.recurrent.gru.GRU": "recurrent:GRU",
    "layers.recurrent.lstm.LSTM": "recurrent:LSTM",
    "layers.recurrent.rnn.RNN": "recurrent:RNN",
}


def tune(sites: list[tl.Site], outputs: Collection[str], threads: int) -> list[tl.Site]:
    """Swap in a kernel wherever one fits, and fuse the pairs that run faster as one."""
    return fuse([_with_kernel(site, threads) for site in sites], outputs)


def _with_kernel(site: tl.Site, threads: int) -> tl.Site:
    layer = site.node.layer
    name = f"{type(layer).__module__}.{type(layer).__name__}".removeprefix("tapeloom_plugins.")
    specs = [spec for spec in (*site.inputs, *site.outputs, *site.parameters.values()) if spec]
    single = all(spec.dtype == np.float32 for spec in specs if spec.dtype.kind == "f")
    if name not in _KERNELS or not single or not all(spec.size for spec in specs):
        return site
    kernel = pkgutil.resolve_name(f"{__package__}.kernels.{_KERNELS[name]}")(layer, threads)
    return (
        attrs.evolve(site, node=attrs.evolve(site.node, layer=kernel))
        if kernel.accepts(site)
        else site
    )
