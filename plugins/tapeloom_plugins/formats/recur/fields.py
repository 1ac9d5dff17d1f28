"""The keys of a `.net` file: their types, and the checks that a net must pass."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

import tapeloom as tl

Fields: TypeAlias = dict[str, Any]

FORMAT, VERSION, VERSION_KEY = "recur", 10, "save_format_version"
HAS_TRAINING, OWNS_WEIGHTS, HAS_BOTTOM_LAYER = 1, 2, 1024
MOST_CLOCKWORK_CYCLES = 24  # The cell counts its steps in float32.
ACTIVATIONS = {
    1: "ReLU",
    2: "RectifiedSqrt",
    3: "RectifiedLog",
    4: "RectifiedTanh",
    5: "ClippedReLU",
}

_GREATEST_DEPTH = 100_000
_GROUPS = {
    "net": {
        "<i4": "i_size h_size o_size input_size hidden_size output_size ih_size ho_size bias "
        "clockwork_cycles clock_rates activation",
        "<u4": "generation flags",
        "<f4": "presynaptic_noise ih_weights ho_weights",
        "<u8": "rng",
        "u1": "metadata",
    },
    "bptt": {
        "<i4": "depth index",
        "<f4": "learn_rate momentum momentum_weight ho_scale min_error_factor "
        "ih_momentum ho_momentum",
    },
    "bottom_layer": {
        "<i4": "input_size output_size i_size o_size overlap",
        "<f4": "learn_rate_scale weights",
    },
}
_TYPES = {VERSION_KEY: "<i4"} | {
    f"{group}.{name}": dtype
    for group, types in _GROUPS.items()
    for dtype, names in types.items()
    for name in names.split()
}
PREFIXED = {key.partition(".")[2]: key for key in _TYPES if key.startswith(("net.", "bptt."))}
"""What each key of the versions before 4 is called from then on."""
_ARRAYS = ("weights", "_momentum", "rng", "metadata")


def padded(size: int) -> int:
    """Round up to a multiple of 4."""
    return -(-size // 4) * 4


def decode(records: Mapping[str, memoryview]) -> Fields:
    """Return the values of the keys that matter, as numbers and flat arrays."""
    fields: Fields = {}
    for key, value in records.items():
        if (dtype := _TYPES.get(PREFIXED.get(key, key))) is None:
            continue
        size, is_array = np.dtype(dtype).itemsize, key.endswith(_ARRAYS)
        if len(value) % size if is_array else len(value) != size:
            expected = f"a multiple of {size}" if is_array else size
            raise tl.FileError(f"{key} should have {expected} bytes, but has {len(value)}.")
        array = np.frombuffer(value, dtype)
        fields[key] = array if is_array else array.item()
    return fields


def encode(fields: Mapping[str, object]) -> dict[str, bytes]:
    """Undo `decode`."""
    return {key: np.asarray(value, _TYPES[key]).tobytes() for key, value in fields.items()}


def has_group(fields: Mapping[str, object], group: str) -> bool:
    """Whether any key is of `group`."""
    return any(key.startswith(f"{group}.") for key in fields)


def check(fields: Fields) -> None:
    """Refuse a version 10 net whose parts do not agree, before any size is relied on."""

    def value(key: str) -> Any:
        if key not in fields:
            raise tl.FileError(f"It lacks the key {key}.")
        return fields[key]

    def within(key: str, low: float, high: float = math.inf) -> Any:
        if not (low <= value(key) <= high and math.isfinite(value(key))):
            allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise tl.FileError(f"{key} should be {allowed}, but is {value(key)}.")
        return value(key)

    def equal(key: str, expected: int) -> int:
        if value(key) != expected:
            raise tl.FileError(f"By the other sizes {key} should be {expected}, not {value(key)}.")
        return expected

    def holds(key: str, count: int) -> None:
        if len(value(key)) != count:
            raise tl.FileError(f"{key} should hold {count:,} numbers, not {len(value(key)):,}.")
        if not np.isfinite(value(key)).all():
            raise tl.FileError(f"{key} holds NaN or infinity. It is damaged, or training diverged.")

    bias = within("net.bias", 0, 1)
    inputs, units, outputs = (within(f"net.{k}_size", 1) for k in ("input", "hidden", "output"))
    joined = equal("net.i_size", padded(bias + units + inputs))
    hidden = equal("net.h_size", padded(bias + units))
    sizes = {"ih": joined * hidden, "ho": hidden * equal("net.o_size", padded(outputs))}
    for matrix, size in sizes.items():
        holds(f"net.{matrix}_weights", equal(f"net.{matrix}_size", size))
        if f"bptt.{matrix}_momentum" in fields:
            holds(f"bptt.{matrix}_momentum", size)
    holds("net.rng", 4)
    within("net.generation", 0)
    within("net.flags", 0)
    within("net.activation", 1, len(ACTIVATIONS))
    within("net.presynaptic_noise", 0)
    within("net.clockwork_cycles", 0, min(hidden, MOST_CLOCKWORK_CYCLES))
    if has_group(fields, "bptt"):
        within("bptt.index", 0, within("bptt.depth", 1, _GREATEST_DEPTH))
        within("bptt.momentum", 0, 1)
        for name in ("learn_rate", "momentum_weight", "ho_scale", "min_error_factor"):
            within(f"bptt.{name}", 0)
    if has_group(fields, "bottom_layer"):
        rows = equal("bottom_layer.i_size", padded(bias + within("bottom_layer.input_size", 1)))
        columns = equal("bottom_layer.o_size", padded(equal("bottom_layer.output_size", inputs)))
        holds("bottom_layer.weights", rows * columns)
        within("bottom_layer.learn_rate_scale", 0)
