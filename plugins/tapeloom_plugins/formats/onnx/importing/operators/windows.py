"""Convolution and pooling."""

import math
from typing import Any

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.tensors import xp

_AUTOMATIC = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _geometry(operator: Operator, kernel: tl.Shape) -> dict[str, Any]:
    rank = len(kernel)
    pads, automatic = operator.attribute("pads"), operator.attribute("auto_pad") or "NOTSET"
    if automatic not in ("NOTSET", *_AUTOMATIC):
        operator.refuse(f"auto_pad={automatic!r}")
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True)) if pads else 0
    return {
        "kernel_size": kernel,
        "stride": operator.attribute("strides") or (1,) * rank,
        "dilation": operator.attribute("dilations") or (1,) * rank,
        "padding": _AUTOMATIC.get(automatic, pairs),
    }


def convolution(operator: Operator) -> Results:
    """Conv and ConvTranspose."""
    x, weight, bias = (operator.input(position) for position in range(3))
    shape, groups = operator.shape(1), operator.attribute("group", 1)
    if operator.attribute("kernel_shape", shape[2:]) != shape[2:]:
        raise tl.UsageError(f"has a kernel_shape that differs from its weight's, {shape[2:]}.")
    settings = _geometry(operator, shape[2:])
    settings.update(groups=groups, bias=bias is not None)
    layer: tl.Layer
    if operator.type == "Conv":
        layer = tl.layers.Conv(shape[0], **settings)
    else:
        settings["output_padding"] = operator.attribute("output_padding") or (0,) * len(shape[2:])
        if wanted := operator.attribute("output_shape"):
            settings |= _padding_for(operator, wanted[-len(shape[2:]) :], settings)
        layer = tl.layers.ConvTranspose(shape[1] * groups, **settings)
    return operator.add(layer, x, weight=weight, bias=bias)


def _padding_for(
    operator: Operator, wanted: tl.Shape, settings: dict[str, Any]
) -> dict[str, object]:
    """Return the settings with which a transposed convolution gives the `wanted` sizes."""
    sizes: Any = (operator.known_shape(0) or (None,) * 3)[2:]
    if None in sizes:
        operator.refuse("output_shape on an input with free spatial axes")
        return {}
    pairs, extras = [], []
    columns = [settings[name] for name in ("kernel_size", "stride", "dilation", "output_padding")]
    for size, target, kernel, stride, dilation, extra in zip(sizes, wanted, *columns, strict=True):
        excess = stride * (size - 1) + extra + (kernel - 1) * dilation + 1 - target
        half, odd = divmod(max(excess, 0), 2)
        pairs.append((half, half + odd) if settings["padding"] == "same" else (half + odd, half))
        extras.append(extra + max(-excess, 0))
    return {"padding": tuple(pairs), "output_padding": tuple(extras)}


def pool(operator: Operator) -> Results:
    """MaxPool and AveragePool."""
    settings = _geometry(operator, operator.attribute("kernel_shape"))
    settings["ceil_mode"] = bool(operator.attribute("ceil_mode", 0))
    if operator.type == "MaxPool":
        operator.attribute("storage_order")  # It only concerns the indices, which are refused.
        return operator.add(tl.layers.MaxPool(**settings), *operator.inputs)
    settings["count_include_pad"] = bool(operator.attribute("count_include_pad", 0))
    if settings["ceil_mode"] and settings["count_include_pad"] and max(settings["dilation"]) > 1:
        # ONNX's own case counts a window's overhang, and ONNX Runtime does not.
        operator.refuse("ceil_mode and count_include_pad together with dilations")
    return operator.add(tl.layers.AveragePool(**settings), *operator.inputs)


def norm_pool(operator: Operator) -> tl.Tensor:
    """LpPool."""
    kernel, degree = operator.attribute("kernel_shape"), operator.attribute("p", 2)
    if operator.attribute("ceil_mode", 0):
        operator.refuse("ceil_mode=1")
    layer = tl.layers.AveragePool(**_geometry(operator, kernel), count_include_pad=True)
    return _root(
        operator.apply(layer, abs(operator.tensor(0, 0)) ** degree) * math.prod(kernel), degree
    )


def global_pool(operator: Operator) -> tl.Tensor:
    """GlobalMaxPool and GlobalLpPool."""
    x = operator.tensor(0)
    axes = tuple(range(2, x.ndim))
    if operator.type == "GlobalMaxPool":
        return x.max(axes, keepdims=True)
    degree = operator.attribute("p", 2)
    return _root((abs(x) ** degree).sum(axes, keepdims=True), degree)


def _root(x: tl.Tensor, degree: float) -> tl.Tensor:
    """Return a root whose slope at 0 is 0, as that of `sqrt` is."""
    return xp.sqrt(x) if degree == 2 else xp.where(x <= 0, 0, x ** (1 / degree))
