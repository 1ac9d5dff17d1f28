"""Plain data and arrays as JSON values. What JSON lacks is an object with a `"$type"`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import tapeloom as tl

TYPE = "$type"


def encode(value: Any) -> Any:
    """Return `value` in JSON's own types."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUMm":
        array = np.asarray(value)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        dtype = array.dtype.str if array.dtype.kind == "U" else array.dtype.name
        return {TYPE: kind, "dtype": dtype, "shape": list(array.shape), "values": _values(array)}
    if isinstance(value, Mapping):
        if TYPE not in value and all(isinstance(key, str) for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {TYPE: "dict", "values": [[encode(k), encode(item)] for k, item in value.items()]}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {TYPE: "tuple", "values": [encode(item) for item in value]}
    if isinstance(value, bytes):
        return {TYPE: "bytes", "values": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {TYPE: "float", "values": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    raise tl.UsageError(f"A checkpoint holds plain data and arrays, but got {value!r:.60}.")


def _values(array: tl.Array) -> Any:
    if array.dtype.kind != "f":
        return (array.astype("int64") if array.dtype.kind in "Mm" else array).tolist()
    # The shortest digits, so that 0.1 is not 0.10000000149, unless they would round differently.
    texts = array.astype(str)
    short = texts.astype("float64")
    numbers = np.where(short.astype(array.dtype) == array, short, array)
    return np.where(np.isfinite(array), numbers.astype(object), texts.astype(object)).tolist()


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if TYPE not in value:
        return {key: decode(item) for key, item in value.items()}
    kind, values = value[TYPE], decode(value["values"]) if "dtype" not in value else value["values"]
    if kind not in ("array", "scalar"):
        return {"dict": dict, "tuple": tuple, "bytes": bytes.fromhex, "float": float}[kind](values)
    dtype = np.dtype(value["dtype"])
    if dtype.kind not in "biufUMm":
        raise ValueError(f"An array cannot have the dtype {dtype}")
    array = np.array(values, object).astype(dtype).reshape(value["shape"])
    return array if kind == "array" else array[()]
