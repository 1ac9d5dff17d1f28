"""Making arrays, and `xp`: the array module that traced code is handed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tapeloom.extend import Symbolic, sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import make
from tapeloom_plugins.formulas.library.arithmetic import astype, floating
from tapeloom_plugins.formulas.library.arranging import positions, triangle
from tapeloom_plugins.formulas.tracer import (
    FUNCTIONS,
    Tracer,
    Value,
    as_dtype,
    call,
    expression_of,
    implements,
    is_traced,
    shape_of,
    size_of,
    tracer,
)


@implements("full")
def _full(shape: object, fill_value: Value, dtype: DTypeLike | None = None) -> Tracer:
    value = expression_of(fill_value)
    value = value if dtype is None else operations.cast(value, as_dtype(dtype))
    return Tracer(operations.broadcast(value, shape_of(shape)))


@implements("empty")
def _empty(shape: object, dtype: DTypeLike | None = None) -> Tracer:
    return Tracer(operations.broadcast(make("unset", (), (), as_dtype(dtype)), shape_of(shape)))


def _like(name: str) -> Callable[..., Tracer]:
    def like(x: Value, dtype: DTypeLike | None = None, *, shape: object = None) -> Tracer:
        x = tracer(x)
        shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
        return FUNCTIONS[name](shape, dtype)  # type: ignore[no-any-return]

    return like


@implements("full_like")
def _full_like(x: Value, fill_value: Value, dtype: DTypeLike | None = None) -> Tracer:
    return _full(tracer(x).shape, fill_value, tracer(x).dtype if dtype is None else dtype)


@implements("asarray", "asanyarray")
def _asarray(x: Value, dtype: DTypeLike | None = None) -> Tracer:
    return tracer(x) if dtype is None else astype(tracer(x), dtype, copy=False)


@implements("array")
def _array(x: Value, dtype: DTypeLike | None = None) -> Tracer:
    return _asarray(x, dtype).copy()


@implements("ascontiguousarray")
def _ascontiguousarray(x: Value, dtype: DTypeLike | None = None) -> Tracer:
    x = _asarray(x, dtype)
    return x if x.is_contiguous else x.copy()


@implements("copyto")
def _copyto(dst: Tracer, src: Value, casting: str = "same_kind", where: Value = True) -> None:
    call("positive", src, out=dst, where=where)


@implements("arange")
def _arange(*bounds: object, dtype: DTypeLike | None = None) -> Tracer:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(bound, float) for bound in (start, step)):
        if not all(float(bound).is_integer() for bound in (start, step)):  # type: ignore[arg-type]
            return tracer(np.arange(*map(float, bounds), dtype=dtype))  # type: ignore[arg-type]
        whole = _arange(*(int(n) if isinstance(n, float) else n for n in bounds))
        return astype(whole, dtype)
    start, stop, step = map(size_of, (start, stop, step))
    values = positions(sizes.maximum(-((start - stop) // step), 0))
    values = values if (start, step) == (0, 1) else values * step + start
    return values if dtype is None else astype(values, dtype)


@implements("linspace")
def _linspace(start: Value, stop: Value, num: int = 50, endpoint: bool = True) -> Tracer:
    count = size_of(num)
    share = floating(positions(count)) / sizes.maximum(count - endpoint, 1)
    start, stop = tracer(start), tracer(stop)
    return start + share[(..., *[None] * max(start.ndim, stop.ndim))] * (stop - start)  # type: ignore[no-any-return]


@implements("tri")
def _tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Tracer:  # noqa: N803
    return astype(triangle(size_of(N), size_of(N if M is None else M), k), dtype)


@implements("eye", "identity")
def _eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Tracer:  # noqa: N803
    return astype(_tri(N, M, k, bool) & ~_tri(N, M, k - 1, bool), dtype)


FUNCTIONS.update(
    zeros=lambda shape, dtype=float: _full(shape, 0, dtype or float),
    ones=lambda shape, dtype=float: _full(shape, 1, dtype or float),
)
FUNCTIONS.update({f"{name}_like": _like(name) for name in ("empty", "zeros", "ones")})

# These give a tracer, which can be assigned to. The others do so only for traced arguments.
_WRITABLE = {name + like for name in ("empty", "zeros", "ones", "full") for like in ("", "_like")}


def unless_plain(name: str, plain: Callable[..., object]) -> Callable[..., Any]:
    """Return the library's function, which leaves a call with nothing traced in it to `plain`."""

    def function(*arguments: object, **options: object) -> object:
        given = [*arguments, *options.values()]
        if is_traced(given):
            return call(name, *arguments, **options)
        for x in (x for each in given for x in (each if isinstance(each, tuple) else [each])):
            if isinstance(x, Symbolic):  # A tensor.
                return x._apply(name, *arguments, **options)
        return plain(*arguments, **options)

    return function


class _ArrayModule:
    """NumPy, except that the arrays it makes can be assigned to, and can have free sizes.

    It also has the primitives that NumPy lacks, such as `sigmoid`.
    """

    def __getattr__(self, name: str) -> Any:
        own = getattr(np, name, None)
        if name in _WRITABLE or (own is None and name in FUNCTIONS):
            return functools.partial(call, name)
        if name not in FUNCTIONS or isinstance(own, np.ufunc):
            return getattr(np, name)
        return unless_plain(name, getattr(np, name))


xp = _ArrayModule()
