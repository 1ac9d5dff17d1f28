"""The table for NumPy and CuPy: the calls that compute each operation into a given buffer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import special
from tapeloom_plugins.formulas.expressions import Expression, constant, held_as, in_order
from tapeloom_plugins.formulas.operations import ELEMENTWISE, MOVES, resized

Work: TypeAlias = Callable[[], Any]


def _log_add_exp(xp: Any, a: Any, b: Any, *, finite: bool = False) -> Any:
    """Several times as fast as NumPy's own, and made of operations that can be compiled."""
    gap = -xp.abs(a - b)
    gap = gap if finite else xp.where(a == b, 0, gap)  # Equal infinities have no difference.
    return xp.maximum(a, b) + xp.log1p(xp.exp(gap))


def _chain(xp: Any, a: Any, b: Any, out: tl.Array | None = None) -> Any:
    """Return a · b, which is 0 where either is. On the host, one sum shows whether that matters."""
    product = a * b if out is None else xp.multiply(a, b, out=out)
    if type(product) is np.ndarray and not np.isnan(np.add.reduce(product, None)):
        return product
    if out is None:
        return xp.where((a == 0) | (b == 0), 0, product)
    return xp.copyto(out, 0, where=(a == 0) | (b == 0))


_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda xp, x: 1 / (1 + xp.exp(-x)),
    "erf": special.erf,
    "chain": _chain,
    "stop": lambda xp, x: x,
    "surrogate": lambda xp, x, other: x,
    "broadcast": lambda xp, x: x,
}


def _divided(xp: Any, name: str, a: Any, b: Any, out: tl.Array | None = None) -> Any:
    """Return a // b or a % b as NumPy has them for floats, which is from the exact `fmod`."""
    rest = xp.fmod(a, b)
    if rest.dtype.kind != "f":
        return getattr(xp, name)(a, b, out=out)
    is_opposed = (rest != 0) & ((rest < 0) != (b < 0))
    if name == "remainder":
        return xp.positive(xp.where(is_opposed, rest + b, rest), out=out)
    whole = xp.rint((a - rest) / b) - is_opposed
    return xp.positive(xp.where(xp.equal(b, 0), xp.divide(a, b), whole), out=out)


def ufunc(xp: Any, name: str) -> Callable[..., Any]:
    """Return an array module's function. CuPy's a // b is floor(a / b), so 1 // 0.1 would be 10."""
    is_inexact = xp is not np and name in ("floor_divide", "remainder")
    return functools.partial(_divided, xp, name) if is_inexact else getattr(xp, name)


def element_function(node: Expression, xp: Any, precision: Any) -> Callable[..., Any]:
    """Return an element-wise operation as a function, for arrays or whatever acts like them."""
    if node.operation in _SPELLED_OUT:
        return functools.partial(_SPELLED_OUT[node.operation], xp)
    if node.operation == "logaddexp":
        return functools.partial(_log_add_exp, xp, finite=node.operands[1].number == 0)
    if node.operation == "activate":  # It gets copies, which it may change.
        return lambda x: node.setting.owner.forward(node.setting.activation, xp, +x)
    if node.operation == "slope":
        return lambda x, y: node.setting.owner.slope(node.setting.activation, xp, +x, +y)
    if node.operation == "cast":
        return lambda x: x.astype(held_as(node.dtype, precision))
    return ufunc(xp, node.operation)


def view(node: Expression, xp: Any, array: tl.Array) -> tl.Array:
    """Return the view of its operand's `array` that a rearranging operation gives."""
    match node.operation:
        case "slice":
            return array[node.setting.index]  # type: ignore[no-any-return]
        case "transpose":
            return array.transpose(node.setting)
        case "windows":
            axis, step, strides = node.setting.axis, node.setting.step, array.strides
            strides = (*resized(strides, axis, step * strides[axis]), strides[axis])
            return xp.lib.stride_tricks.as_strided(array, node.shape, strides)  # type: ignore[no-any-return]
        case "broadcast":
            return xp.broadcast_to(array, node.shape)  # type: ignore[no-any-return]
    return array.reshape(node.shape)


def calls(
    node: Expression, xp: Any, operands: Sequence[tl.Array], out: tl.Array, call: tl.Call | None
) -> list[Work]:
    """Return the calls that compute `node` into `out`. Random numbers come from `call`."""
    name, setting, partial = node.operation, node.setting, functools.partial

    def assigning(compute: Callable[..., Any], *arguments: Any) -> list[Work]:
        def assign() -> None:
            out[...] = compute(*arguments)

        return [assign]

    match name:
        case "sigmoid":
            one = xp.asarray(1, out.dtype)
            return [
                partial(xp.negative, operands[0], out),
                partial(xp.exp, out, out),
                partial(xp.add, out, one, out),
                partial(xp.divide, one, out, out),
            ]
        case "chain":
            return [partial(_chain, xp, operands[0], operands[1], out)]
        case "cast" | "stop" | "surrogate":
            return [copying(operands[0], out)]
        case "unset":
            return []
        case "reshape":
            return [copying(operands[0], out.reshape(operands[0].shape))]
        case "activate":
            return assigning(setting.owner.forward, setting.activation, xp, *operands)
        case "slope":
            return assigning(setting.owner.slope, setting.activation, xp, *operands)
        case "logaddexp" | "where" | "erf":
            return assigning(element_function(node, xp, out.dtype), *operands)
        case "sum" | "prod" | "max":
            return [partial(getattr(operands[0], name), axis=setting, keepdims=True, out=out)]
        case "argmax":
            return assigning(partial(operands[0].argmax, axis=setting[0], keepdims=True))
        case "cumsum" | "cumprod":
            return [partial(getattr(xp, name), operands[0], axis=setting, dtype=out.dtype, out=out)]
        case "concatenate":
            return [partial(xp.concatenate, tuple(operands), axis=setting, out=out)]
        case "gather":
            return assigning(_gather, operands[0], setting, tuple(operands[1:]))
        case "scatter":
            place = (*[slice(None)] * setting, *operands[1:])
            return [partial(out.fill, 0), partial(xp.add.at, out, place, operands[0])]
        case "latest":
            order = xp.arange(1, operands[0].size + 1, dtype=out.dtype)
            return [partial(out.fill, 0), partial(xp.maximum.at, out, operands[0], order)]
        case "matmul":
            left, right = operands
            if right.ndim == 2 and left.ndim > 2 and left.flags.c_contiguous and out.size:
                left, out = left.reshape(-1, len(right)), out.reshape(-1, right.shape[1])
            return [partial(xp.matmul, left, right, out=out)]
        case "random":
            assert call is not None
            options = dict(setting.options) | ({"size": node.shape} if setting.is_sized else {})
            return assigning(
                lambda: getattr(call.random, setting.method)(*setting.arguments, **options)
            )
    assert name in ELEMENTWISE, name
    return [partial(ufunc(xp, name), *operands, out=out)]


def copying(source: tl.Array, target: tl.Array) -> Work:
    """Return the call that does `target[...] = source`."""
    return functools.partial(target.__setitem__, ..., source)


def wrong_index(index: int, size: int) -> tl.UsageError:
    """Return the error for an index that is out of range."""
    return tl.UsageError(f"expects indices from {-size} to {size - 1}, but got {index}.")


def check_range(index: tl.Array, size: int) -> None:
    """Refuse an index that is out of range, which CuPy would wrap round."""
    low, high = (int(index.min()), int(index.max())) if index.size else (0, -1)
    if low < -size or high >= size:
        raise wrong_index(low if low < -size else high, size)


def _gather(array: tl.Array, axis: int, indices: tuple[tl.Array, ...]) -> Any:
    for size, index in zip(array.shape[axis:], indices, strict=False):
        check_range(index, size)
    return array[(slice(None),) * axis + indices]


def fold(x: Expression) -> Expression | None:
    """Return an expression as a constant, if it depends on nothing else and has no free size."""
    values: dict[Expression, tl.Array] = {}
    for node in in_order([x]):
        operands = [values[operand] for operand in node.operands]
        is_given = not operands and node.operation != "constant"
        if is_given or node.operation == "scan" or sizes.free_axes(node.shape):
            return None
        if node.operation == "constant":
            values[node] = node.value
        elif node.operation in MOVES - {"gather"}:
            values[node] = view(node, np, operands[0])
        else:
            values[node] = np.empty(node.shape, held_as(node.dtype, np.float64))
            for work in calls(node, np, operands, values[node], None):
                work()
    return constant(values[x], x.dtype)
