"""Python values in the types that every msgpack library reads, and back.

What msgpack lacks becomes a map whose one key is a tag, such as `{"$tuple": [1, 2]}`.
Both directions raise `ValueError`, with the place of the value at fault.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.tape_format import limits

Place: TypeAlias = tuple[object, ...]
"""The keys that lead from the top of a snapshot to a value."""

_DTYPES = re.compile(
    r"\|[biu]1|<[iuf][248]|<c(8|16)|(<U|\|S)[1-9]\d{0,7}|<[Mm]8(\[\d{0,9}[a-zA-Z]{1,2}\])?"
)
_ARRAYS = np.ndarray | np.generic
_SIMPLE = frozenset([type(None), bool, float, bytes])


def spell(place: Place) -> str:
    """Return the path to a value as Python would index it: `metadata['labels'][3]`."""
    head, *keys = place or ("the snapshot",)
    text = str(head) + "".join(f"[{key!r}]" for key in keys)
    return text if len(text) <= 200 else f"{text[:200]}..."


def stored_dtype(name: object, place: Place) -> np.dtype:
    """Return the dtype with this little-endian type string, if files may hold it."""
    if not (isinstance(name, str) and _DTYPES.fullmatch(name)):
        raise ValueError(f"{spell(place)} has the dtype {name!r:.40}, which a file cannot hold")
    return np.dtype(name)


def from_bytes(data: Any, dtype: np.dtype, place: Place) -> tl.Array:
    """Return a flat view of a buffer."""
    array = np.frombuffer(data, dtype)
    if dtype.kind == "U" and array.view("<u4").max(initial=0) > 0x10FFFF:
        raise ValueError(f"{spell(place)} holds characters that are not Unicode")
    return array


def _check_depth(place: Place) -> None:
    if len(place) > limits.NESTING:
        raise ValueError(f"{spell(place[:4])} is nested over {limits.NESTING} deep, or in itself")


def encode(value: object, store: Callable[[tl.Array, np.dtype], object], place: Place = ()) -> Any:
    """Return `value` in plain form. `store` is given each array, and returns its description."""
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise ValueError(f"{spell(place)} has a lone surrogate, which UTF-8 cannot hold")
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else {"$integer": f"{value:x}"}
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, _ARRAYS) and not hasattr(value, "mask"):
        usual = value.dtype.kind in "biufcSUMm"
        name = value.dtype.newbyteorder("<").str if usual else str(value.dtype)
        dtype = stored_dtype(name, place)
        if isinstance(value, np.ndarray):
            return {"$tensor": store(value, dtype)}
        return {"$scalar": [name, np.asarray(value, dtype).tobytes()]}
    if isinstance(value, float):
        return float(value)
    _check_depth(place)
    if isinstance(value, (list, tuple)):
        items = [encode(item, store, (*place, at)) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(type(key) is str and key.isascii() for key in value) and not _tag(value):
            # The usual case, and all of a long history: its keys need no call.
            return {key: encode(item, store, (*place, key)) for key, item in value.items()}
        pairs = [
            [encode(key, store, (*place, key)), encode(item, store, (*place, key))]
            for key, item in value.items()
        ]
        plain = all(isinstance(key, str) for key in value) and not _tag(value)
        return dict(pairs) if plain else {"$map": pairs}
    raise ValueError(
        f"{spell(place)} is of type {type(value).__name__}, but a file holds only None, numbers, "
        "strings, bytes, lists, tuples, dicts and NumPy arrays"
    )


def _tag(value: Mapping[str, object]) -> str | None:
    """Return the key of a map that has just one, if it begins with a dollar sign."""
    return next((key for key in value if key.startswith("$")), None) if len(value) == 1 else None


def decode(value: Any, fetch: Callable[[Any, Place], tl.Array], place: Place = ()) -> Any:
    """Undo `encode`. `fetch` is given each array's description, and returns the array."""
    if type(value) in _SIMPLE or type(value) in (int, str):
        return value
    if type(value) is list:
        _check_depth(place)
        return [decode(item, fetch, (*place, at)) for at, item in enumerate(value)]
    if type(value) is not dict or not all(type(key) is str for key in value):
        raise ValueError(f"{spell(place)} has a msgpack type that the format does not use")
    if (tag := _tag(value)) is None:
        _check_depth(place)
        return {key: decode(item, fetch, (*place, key)) for key, item in value.items()}
    match tag, value[tag]:
        case "$tensor", dict(description):
            return fetch(description, place)
        case "$tuple", list(items):
            return tuple(decode(items, fetch, place))
        case "$integer", str(digits):
            return int(digits, 16)
        case "$scalar", [name, bytes(data)] if len(data) == stored_dtype(name, place).itemsize:
            return from_bytes(data, np.dtype(name), place)[0]
        case "$map", list(pairs):
            _check_depth(place)
            keyed = ((decode(key, fetch, (*place, "key")), item) for key, item in pairs)
            return {key: decode(item, fetch, (*place, key)) for key, item in keyed}
    raise ValueError(f"{spell(place)} has a {tag!r:.40} that is unknown or malformed")
