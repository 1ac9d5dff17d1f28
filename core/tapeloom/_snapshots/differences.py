"""Naming the places where two pieces of plain data differ."""

from collections.abc import Mapping

import numpy as np

from tapeloom._graph.call import Array

_ELEMENTS_AT_ONCE = 2**16


def differences(saved: object, given: object, path: str = "") -> list[str]:
    """Name each place where two pieces of plain data or arrays differ. A NaN equals itself."""
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        if "provider" in saved and saved.get("name") != given.get("name"):
            return differences(saved.get("name"), given.get("name"), path)  # Another component.
        found = []
        for key in {**saved, **given}:
            if key == "whole_hash" and not (key in saved and key in given):
                continue  # Vast memory maps, and runs of release 0.1.0, have only a sample's hash.
            inner = path if key in ("layer", "settings") else f"{path}.{key}".lstrip(".")
            found += differences(saved.get(key), given.get(key), inner)
        return found
    if isinstance(saved, list | tuple) and isinstance(given, list | tuple):
        if all(isinstance(item, Mapping) and "name" in item for item in (*saved, *given)):
            by_name = [{str(item["name"]): item for item in items} for items in (saved, given)]
            if (len(by_name[0]), len(by_name[1])) == (len(saved), len(given)):
                return differences(by_name[0], by_name[1], path)
        same = len(saved) == len(given) and not any(map(differences, saved, given))
    elif isinstance(saved, np.ndarray) or isinstance(given, np.ndarray):
        same = _same_bits(np.asarray(saved), np.asarray(given))
    else:
        same = saved == given or (saved != saved and given != given)
    return [] if same else [f"{path} was {_brief(saved)} and is now {_brief(given)}"]


def _same_bits(left: Array, right: Array) -> bool:
    """Compare two arrays a slice at a time, so that it takes little memory."""
    parts = (slice(at, at + _ELEMENTS_AT_ONCE) for at in range(0, left.size, _ELEMENTS_AT_ONCE))
    alike = (left.shape, left.dtype) == (right.shape, right.dtype)
    left, right = left.reshape(-1), right.reshape(-1)
    return alike and all(left[part].tobytes() == right[part].tobytes() for part in parts)


def _brief(value: object) -> str:
    return (
        "absent" if value is None else "present" if isinstance(value, Mapping) else f"{value!r:.80}"
    )
