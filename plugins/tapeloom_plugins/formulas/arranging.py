"""NumPy's functions that make, join, cut and rearrange arrays, on stand-ins; and `xp` itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapeloom_plugins.formulas import functions, operations  # noqa: F401
from tapeloom_plugins.formulas.expressions import kind_of
from tapeloom_plugins.formulas.stand_ins import (
    FUNCTIONS,
    StandIn,
    deliver,
    expression_of,
    refuse,
    stand_in,
)


def _filled(shape: Any, fill_value: Any, dtype: Any = None) -> StandIn:
    value = expression_of(fill_value)
    value = value if dtype is None else operations.cast(value, kind_of(dtype))
    return StandIn(operations.broadcast(value, np.broadcast_shapes(shape)))


def _empty(shape: Any, dtype: Any = float) -> StandIn:
    return StandIn(_filled(shape, 0.0, dtype).expression, written=False)


def _like(make: Callable[..., StandIn]) -> Callable[..., StandIn]:
    return lambda x, dtype=None, *, shape=None: make(
        np.shape(x) if shape is None else shape, _dtype(x, dtype)
    )


def _dtype(x: Any, given: Any) -> Any:
    return given if given is not None else x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype


def _is_traced(value: Any) -> bool:
    nested = isinstance(value, list | tuple) and any(map(_is_traced, value))
    return nested or isinstance(value, StandIn)


def _as_array(value: Any, dtype: Any = None, *, copy: bool = False) -> Any:
    if not _is_traced(value):
        return np.array(value, dtype, copy=copy or None)
    x = stand_in(value)
    dtype = _dtype(x, dtype)
    return x.astype(dtype) if copy or kind_of(dtype) != kind_of(x.dtype) else x


_MAKERS: dict[str, Callable[..., Any]] = {
    "empty": _empty,
    "zeros": lambda shape, dtype=float: _filled(shape, 0.0, dtype),
    "ones": lambda shape, dtype=float: _filled(shape, 1.0, dtype),
    "full": _filled,
    "full_like": lambda x, fill_value, dtype=None: _filled(
        np.shape(x), fill_value, _dtype(x, dtype)
    ),
    "array": functools.partial(_as_array, copy=True),
    **dict.fromkeys(("asarray", "asanyarray", "ascontiguousarray"), _as_array),
}
_MAKERS |= {f"{name}_like": _like(_MAKERS[name]) for name in ("empty", "zeros", "ones")}


class _ArrayModule:
    """The `xp` of traced code: NumPy, except that the arrays it makes can be assigned to."""

    def __getattr__(self, name: str) -> Any:
        return _MAKERS.get(name) or getattr(np, name)


xp = _ArrayModule()


def _reshaping(function: Callable[..., Any]) -> Callable[..., StandIn]:
    """Let NumPy work out the shape that a function gives, on an array that takes no memory."""
    return lambda x, *arguments, **options: x.reshape(
        function(np.broadcast_to(False, x.shape), *arguments, **options).shape
    )


def _transposing(function: Callable[..., Any]) -> Callable[..., StandIn]:
    """Let NumPy work out an order of axes, on an array whose sizes are its axes' numbers."""
    return lambda x, *arguments, **options: x.transpose(
        function(np.empty(range(x.ndim)), *arguments, **options).shape
    )


def _reshape(x: Any, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Any:
    if order != "C":
        refuse("only C order can be traced. Transpose first")
    return x.reshape(newshape if shape is None else shape)


def _concatenate(arrays: Any, axis: int | None = 0, out: Any = None) -> StandIn:
    parts = [expression_of(np.ravel(array) if axis is None else array) for array in arrays]
    return deliver(
        operations.concatenate(parts, normalize_axis_index(axis or 0, parts[0].ndim)), out
    )


def _stack(arrays: Any, axis: int = 0, out: Any = None) -> StandIn:
    return _concatenate([np.expand_dims(stand_in(array), axis) for array in arrays], axis, out)


def _along(x: Any, axis: int, index: Any) -> Any:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), index)]


def _splitting(function: Callable[..., Any]) -> Callable[..., list[StandIn]]:
    def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[StandIn]:
        runs = function(np.arange(x.shape[axis]), indices_or_sections)
        return [_along(x, axis, slice(r[0], r[-1] + 1) if len(r) else slice(0)) for r in runs]

    return split


def _take(x: Any, indices: Any, axis: int | None = None, out: Any = None) -> StandIn:
    x = stand_in(x)
    return deliver(+_along(x.ravel() if axis is None else x, axis or 0, indices), out)


def _take_along_axis(x: Any, indices: Any, axis: int = -1) -> Any:
    grid: list[Any] = list(np.indices(x.shape, sparse=True))
    grid[axis] = indices
    return stand_in(x)[tuple(grid)]


def _repeat(x: Any, repeats: Any, axis: int | None = None) -> Any:
    x = x.ravel() if axis is None else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.ndim(repeats):
        return _along(x, axis, np.arange(x.shape[axis]).repeat(repeats))
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = _filled((*before, repeats, *after), x.reshape(*before, 1, *after))
    return spread.reshape(*before[:-1], -1, *after)


def _tile(x: Any, reps: Any) -> Any:
    counts = np.ravel(reps).tolist()
    x = +x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, -len(counts)):
        x = _concatenate([x] * count, axis)
    return x


def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(x.ravel(), shift, 0).reshape(x.shape)
    for by, along in np.broadcast(shift, axis):
        x = _along(x, along, np.roll(np.arange(x.shape[along]), by))
    return x


def _flip(x: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if at in axes else 1) for at in range(x.ndim))]


def _pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        refuse(f"padding in the mode {mode!r} cannot be traced. Use xp.concatenate")
    fills = np.broadcast_to(constant_values, (x.ndim, 2))
    for axis, widths in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        if mode == "constant":
            before, after = (
                _filled((*x.shape[:axis], width, *x.shape[axis + 1 :]), fill, x.dtype)
                for width, fill in zip(widths, fills[axis], strict=True)
            )
            x = _concatenate([before, x, after], axis)
        else:
            x = _along(x, axis, np.pad(np.arange(x.shape[axis]), widths, mode))  # type: ignore[call-overload]
    return x


def _diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        x = _along(x, axis, slice(1, None)) - _along(x, axis, slice(-1))
    return x


def _copy_to(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    deliver(src, dst, where)


def _horizontally(arrays: Sequence[Any]) -> StandIn:
    return _concatenate(arrays, int(np.ndim(arrays[0]) > 1))


FUNCTIONS.update({name: make for name, make in _MAKERS.items() if name.endswith("_like")})
for _name in ("ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d"):
    FUNCTIONS[_name] = _reshaping(getattr(np, _name))
for _name in ("transpose", "swapaxes", "moveaxis", "matrix_transpose"):
    FUNCTIONS[_name] = _transposing(getattr(np, _name))
FUNCTIONS.update(
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    size=lambda x, axis=None: x.size if axis is None else x.shape[axis],
    result_type=lambda *given: np.result_type(*(getattr(x, "dtype", x) for x in given)),
    astype=StandIn.astype,
    copy=lambda x, order=None: +x,
    copyto=_copy_to,
    reshape=_reshape,
    broadcast_to=lambda x, shape: _filled(shape, x),
    concatenate=_concatenate,
    stack=_stack,
    hstack=_horizontally,
    vstack=lambda arrays: _concatenate([np.atleast_2d(array) for array in arrays]),
    split=_splitting(np.split),
    array_split=_splitting(np.array_split),
    unstack=lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
    take=_take,
    take_along_axis=_take_along_axis,
    repeat=_repeat,
    tile=_tile,
    roll=_roll,
    flip=_flip,
    pad=_pad,
    diff=_diff,
    tril=lambda x, k=0: np.where(np.tri(*x.shape[-2:], k, dtype=bool), x, 0),  # type: ignore[call-overload]
    triu=lambda x, k=0: np.where(np.tri(*x.shape[-2:], k - 1, dtype=bool), 0, x),  # type: ignore[call-overload]
)
