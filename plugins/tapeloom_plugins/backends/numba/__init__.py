"""The Numba backend, from the `fast` extra: compiled vector kernels for the CPU."""

from collections.abc import Mapping
from typing import Any

import tapeloom as tl
from tapeloom.extend import hookspec

# Each kernel class, and the layers that it stands in for. A module loads on first use.
_KERNELS = {
    "kernels.attention:Attention": "MultiHeadAttention",
    "kernels.batch_norm:BatchNorm": "BatchNorm",
    "kernels.convolution_costs:Convolutions": "Conv Conv1d Conv2d ConvTranspose ConvTranspose1d "
    "ConvTranspose2d",
    "kernels.cross_entropy:CrossEntropy": "CrossEntropy",
    "kernels.dense:Activation": "Activation Clip",
    "kernels.dense:Dense": "Dense",
    "kernels.dense:MatMul": "MatMul",
    "kernels.dropout:Dropout": "Dropout",
    "kernels.elementwise:Elementwise": "Add Subtract Multiply Divide Power Maximum Minimum PReLU "
    "Abs Negate Reciprocal Sqrt Exp Expm1 Log Log1p Sin Cos Erf Floor Ceil Elementwise",
    "kernels.elementwise:Sum": "ReduceSum ReduceMean GlobalAveragePool",
    "kernels.embedding:Embedding": "Embedding",
    "kernels.group_norm:GroupNorm": "GroupNorm",
    "pooling:Pool": "MaxPool MaxPool1d MaxPool2d AveragePool AveragePool1d AveragePool2d",
    "kernels.softmax:Softmax": "Softmax",
}


class Hooks:
    """The hook through which plugins give this backend kernels."""

    @hookspec
    def tapeloom_kernels(self) -> Mapping[str, Any] | None:
        """Functions of `(site, threads)`, by the registered name of a layer or a loss.

        Each returns a kernel, which is a `tl.Layer` that does the work of `site.node.layer`
        faster, or None to leave that site to the layer's own code.
        """


TAPELOOM_HOOKSPECS = Hooks


@tl.hookimpl
def tapeloom_backends() -> dict[str, tl.Lazy]:
    return {"numba": tl.Lazy(f"{__name__}.backend:NumbaBackend")}


@tl.hookimpl
def tapeloom_kernels() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.{kernel}.for_site")
        for kernel, names in _KERNELS.items()
        for name in names.split()
    }
