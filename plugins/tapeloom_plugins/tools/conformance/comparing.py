"""Comparing two results, and saying where they differ."""

from collections.abc import Mapping

import numpy as np

import tapeloom as tl

ROUNDING = 1e-9
"""The tolerance for the same float64 sums, taken in another order."""
SINGLE_PRECISION = 1e-3
"""The tolerance for float32 results from different code."""


class ConformanceError(tl.TapeloomError, AssertionError):
    """Something that a plugin registers breaks its contract."""


def require(condition: object, message: str) -> None:
    """Fail with `message` unless `condition` holds."""
    if not condition:
        raise ConformanceError(message)


def require_alike(got: object, expected: object, message: str, tolerance: float = 0.0) -> None:
    """Fail with `message`, which has `{}` where the first difference is to be described."""
    if found := difference(got, expected, tolerance):
        raise ConformanceError(message.replace("{}", found))


def difference(got: object, expected: object, tolerance: float = 0.0, path: str = "") -> str | None:
    """Describe the first difference between arrays or plain data. A NaN in an array is one."""
    where = path or "the result"
    if isinstance(got, Mapping) and isinstance(expected, Mapping):
        if odd := sorted(got.keys() ^ expected.keys(), key=str):
            return f"{where} {'gains' if odd[0] in got else 'lacks'} {odd[0]!r}"
        parts = [(got[key], expected[key], f"{path}/{key}".lstrip("/")) for key in expected]
    elif isinstance(got, list | tuple) and isinstance(expected, list | tuple):
        if len(got) != len(expected):
            return f"{where} has {len(got)} items, not {len(expected)}"
        parts = [(got[at], item, f"{path}[{at}]") for at, item in enumerate(expected)]
    elif isinstance(got, np.ndarray) or isinstance(expected, np.ndarray):
        return _array_difference(np.asarray(got), np.asarray(expected), tolerance, where)
    else:
        same = got == expected or (got != got and expected != expected)
        return None if same else f"{where} is {got!r:.80}, not {expected!r:.80}"
    found = (difference(one, other, tolerance, at) for one, other, at in parts)
    return next(filter(None, found), None)


def _array_difference(
    got: tl.Array, expected: tl.Array, tolerance: float, where: str
) -> str | None:
    if got.shape != expected.shape:
        return f"{where} has shape {got.shape}, not {expected.shape}"
    wrong = np.asarray(got != expected)
    if tolerance and expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        with np.errstate(invalid="ignore"):
            wrong = wrong & ~(np.abs(got - expected) <= tolerance * scale)
    if not wrong.any():
        return None
    index = tuple(int(at) for at in np.unravel_index(wrong.argmax(), wrong.shape))
    return f"{where} has {got[index].item():.9g} at {list(index)}, not {expected[index].item():.9g}"
