"""The operators of `ai.onnx.ml` that surround a network in a scikit-learn pipeline."""

import math

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.tensors import as_tensor, floating, xp


def _as_float32(operator: Operator, y: tl.Tensor) -> str:
    """These operators give float32, whatever they are given."""
    return operator.add(tl.layers.Cast(operator.type_name(np.dtype("float32"))), y)


def scaler(operator: Operator) -> Results:
    """Scaler. Its statistics are attributes, and so are not among the parameters."""
    offset, scale = operator.attribute("offset", 0.0), operator.attribute("scale", 1.0)
    y = (operator.tensor(0, 0) - np.array(offset)) * np.array(scale)
    return _as_float32(operator, y)


def normalizer(operator: Operator) -> Results:
    """Normalizer. A row whose norm is 0 stays as it is."""
    x, norm = floating(operator.tensor(0, 1)), operator.attribute("norm", "MAX")
    if norm not in ("MAX", "L1", "L2"):
        operator.refuse(f"norm={norm!r}")
    if norm == "MAX":
        size = operator.apply(tl.layers.ReduceMax(-1, keepdims=True), x)
    else:
        size = operator.apply(tl.layers.ReduceSum(-1, True), abs(x) if norm == "L1" else x * x)
    size = xp.where(xp.equal(size, 0), 1, size)
    return _as_float32(operator, x / (xp.sqrt(size) if norm == "L2" else size))


def binarizer(operator: Operator) -> tl.Tensor:
    """Binarizer."""
    x = operator.tensor(0, 0)
    return as_tensor(x > operator.attribute("threshold", 0.0), x.dtype)


def imputer(operator: Operator) -> tl.Tensor:
    """Imputer."""
    x = operator.tensor(0, 0)
    forms = [
        (
            operator.attribute(f"replaced_value_{kind}", 0),
            operator.attribute(f"imputed_value_{kind}s"),
        )
        for kind in ("float", "int64")
    ]
    missing, values = forms[x.dtype is not None]
    is_missing = xp.isnan(x) if math.isnan(missing) else xp.equal(x, missing)
    return xp.where(is_missing, as_tensor(values, x.dtype), x)


def feature_extractor(operator: Operator) -> tl.Tensor:
    """ArrayFeatureExtractor. It takes from the last axis, and gives a vector one row."""
    x = operator.setting(0)
    return xp.take(
        x[None] if x.ndim == 1 else x,
        operator.apply(tl.layers.Reshape((-1,)), operator.tensor(1, 1)),
        -1,
    )


def _numbers(operator: Operator, prefix: str) -> tl.Array:
    """Return an encoder's list of numbers, whichever of its attributes holds it."""
    for kind, dtype in (("int64s", "int64"), ("floats", "float32"), ("tensor", None)):
        if (found := operator.attribute(f"{prefix}_{kind}")) is not None:
            return np.asarray(found, dtype)
    raise tl.UsageError(f"has text as its {prefix}, which is unsupported. Encode it beforehand.")


def _position(x: tl.Tensor, keys: tl.Array) -> tl.Tensor:
    """Return the last place of each element among the keys, or their count if it has none."""
    x, listed = x[..., None], as_tensor(keys, x.dtype)
    matches = xp.equal(x, listed)
    if np.isnan(keys).any():
        matches = matches | (xp.isnan(x) & np.isnan(keys))
    places = xp.where(matches, np.arange(len(keys)), -1).max(-1)
    return xp.where(places < 0, len(keys), places)


def one_hot_encoder(operator: Operator) -> Results:
    """OneHotEncoder. Unless `zeros`, an unknown category is an index out of range."""
    categories = _numbers(operator, "cats")
    places = _position(as_tensor(operator.tensor(0), "int64"), categories)
    columns = np.arange(len(categories))
    if not operator.attribute("zeros", 1):
        places = xp.take(as_tensor(columns, "int64"), places)
    return _as_float32(operator, xp.equal(places[..., None], columns))


def label_encoder(operator: Operator) -> tl.Tensor:
    """LabelEncoder, from numbers to numbers."""
    keys, values = _numbers(operator, "keys"), _numbers(operator, "values")
    defaults = {"i": operator.attribute("default_int64", -1)}
    defaults["f"] = operator.attribute("default_float", 0.0)
    operator.attribute("default_string")
    table = np.append(values, operator.attribute("default_tensor", defaults[values.dtype.kind]))
    return xp.take(as_tensor(table, values.dtype), _position(operator.tensor(0), keys))


def zip_map(operator: Operator) -> Results:
    """ZipMap. The scores stay one array, with a column for each label."""
    operator.attribute("classlabels_int64s")
    operator.attribute("classlabels_strings")
    return operator.add(tl.layers.Identity(), operator.input(0))
