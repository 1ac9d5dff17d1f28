"""The operators of `ai.onnx.ml` that surround a network in a scikit-learn pipeline."""

import math
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator
from tapeloom_plugins.formats.onnx.importing.operators.wiring import Wiring, wired
from tapeloom_plugins.layers.tensor_maths.operands import as_tensor, floating, xp


def _as_float32(operator: Operator, wiring: Wiring, y: Any) -> Any:
    """These operators give float32, whatever they are given."""
    return operator.add(tl.layers.Cast(operator.type_name(np.dtype("float32"))), wiring.name(y))


def scaler(operator: Operator) -> Any:
    """Scaler. Its statistics are attributes, and so are not among the parameters."""
    wiring = Wiring(operator)
    offset, scale = operator.attribute("offset", 0.0), operator.attribute("scale", 1.0)
    y = (wiring.input(0, ()) - np.array(offset)) * np.array(scale)
    return _as_float32(operator, wiring, y)


def normalizer(operator: Operator) -> Any:
    """Normalizer. A row whose norm is 0 stays as it is."""
    wiring = Wiring(operator)
    x, norm = floating(wiring.input(0, (1,))), operator.attribute("norm", "MAX")
    if norm not in ("MAX", "L1", "L2"):
        operator.refuse(f"norm={norm!r}")
    if norm == "MAX":
        size = wiring.apply(tl.layers.ReduceMax(-1, keepdims=True), x)
    else:
        size = wiring.apply(tl.layers.ReduceSum(-1, True), abs(x) if norm == "L1" else x * x)
    size = xp.where(np.equal(size, 0), 1, size)
    return _as_float32(operator, wiring, x / (np.sqrt(size) if norm == "L2" else size))


@wired
def binarizer(operator: Operator, wiring: Wiring) -> Any:
    """Binarizer."""
    x = wiring.input(0, ())
    return as_tensor(x > operator.attribute("threshold", 0.0), x.dtype)


@wired
def imputer(operator: Operator, wiring: Wiring) -> Any:
    """Imputer."""
    x = wiring.input(0, ())
    forms = [
        (
            operator.attribute(f"replaced_value_{kind}", 0),
            operator.attribute(f"imputed_value_{kind}s"),
        )
        for kind in ("float", "int64")
    ]
    missing, values = forms[x.dtype is not None]
    is_missing = np.isnan(x) if math.isnan(missing) else np.equal(x, missing)
    return xp.where(is_missing, as_tensor(values, x.dtype), x)


@wired
def feature_extractor(operator: Operator, wiring: Wiring) -> Any:
    """ArrayFeatureExtractor. It takes from the last axis, and gives a vector one row."""
    x = wiring.setting(0)
    return xp.take(x[None] if x.ndim == 1 else x, wiring.input(1, (1,)).ravel(), -1)


def zip_map(operator: Operator) -> Any:
    """ZipMap. The scores stay one array, with a column for each label."""
    operator.attribute("classlabels_int64s")
    operator.attribute("classlabels_strings")
    return operator.add(tl.layers.Identity(), operator.input(0))
