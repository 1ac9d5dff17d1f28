"""Functions that are a line of others. Those for vectors and matrices take complex numbers too."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapeloom_plugins.formulas.library.complex_numbers import as_complex
from tapeloom_plugins.formulas.pairs import is_complex
from tapeloom_plugins.formulas.tracer import FUNCTIONS, ON_COMPLEX, Tracer, Value, call, tracer


def _cross(a: Tracer, b: Tracer, *, axis: int = -1) -> Any:
    a, b = (call("moveaxis", x, axis, -1) for x in (a, b))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"cross expects vectors of 3, but got {a.shape[-1]} and {b.shape[-1]}")
    pairs = (1, 2), (2, 0), (0, 1)
    return call("stack", [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], axis)


def _kron(a: Tracer, b: Tracer) -> Any:
    ndim = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([n for size in outer for n in (size, 1)])
    b = b.reshape([n for size in inner for n in (1, size)])
    return (a * b).reshape(list(map(operator.mul, outer, inner)))


def _matrix_power(a: Tracer, n: int) -> Any:
    if n < 0:
        return _matrix_power(call("linalg.inv", a), -n)
    if n < 2:
        return a.copy() if n else call("zeros_like", a) + np.eye(a.shape[-1], dtype=bool)
    power = _matrix_power(a @ a, n // 2)
    return power @ a if n % 2 else power


def _select(condlist: Sequence[Value], choicelist: Sequence[Value], default: Value = 0) -> Any:
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return functools.reduce(lambda rest, pair: call("where", *pair, rest), pairs, default)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that also takes plain arrays and lists."""
    return lambda *arrays, **options: function(
        *(as_complex(x) if is_complex(x) else tracer(x) for x in arrays), **options
    )


_ON_ANY: dict[str, Callable[..., Any]] = {
    "matvec": _on_arrays(lambda a, v: (a @ v[..., None])[..., 0]),
    "vecmat": _on_arrays(lambda v, a: (v.conj()[..., None, :] @ a)[..., 0, :]),
    "vdot": _on_arrays(lambda a, b: a.conj().ravel() @ b.ravel()),
    "cross": _on_arrays(_cross),
    "linalg.cross": _on_arrays(_cross),
    "kron": _on_arrays(_kron),
    "polyval": _on_arrays(lambda p, x: functools.reduce(lambda y, c: y * x + c, p, 0 * x)),
    "linalg.matrix_power": _matrix_power,
    "select": _select,
}
_ON_REALS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "logit": lambda x: call("log", x) - call("log1p", -x),  # SciPy's, as the next is.
    "xlogy": lambda x, y: (
        x * call("log", call("where", (x == 0) & ((y <= 0) | (y == np.inf)), 1, y))
    ),
}
FUNCTIONS.update(_ON_ANY | {name: _on_arrays(function) for name, function in _ON_REALS.items()})
ON_COMPLEX.update(_ON_ANY)
