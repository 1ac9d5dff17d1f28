"""Quotients, logarithms and powers, rewritten where an exponential in them would overflow.

`log(1 + exp(x))` is infinite at 100 in float32, and `exp(x) / (1 + exp(x))` is NaN. So a logarithm
or a quotient looks at how its operands were made. If they are sums and products of exponentials,
it works with their exponents. A rewrite changes the last bits at most: where nothing could
overflow, the operation stays as it is written.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression, constant, make
from tapeloom_plugins.formulas.operations import broadcast, elementwise, fused, unbroadcast

DEPTH = 6
"""How many operations back a pattern may reach, which bounds the time to look for one."""
_ZERO = constant(0.0)
_LARGEST_MULTIPLIED_POWER = 8


class _Logarithm(NamedTuple):
    """The logarithm of a value that is positive by the way that it was made.

    Attributes:
        build: Returns it.
        grows: Whether the value holds an exponential, which has no upper limit.
        vanishes: Whether it holds a sigmoid or a softmax, which can round to 0.
    """

    build: Callable[[], Expression]
    grows: bool = False
    vanishes: bool = False


def _negative(x: Expression) -> Expression:
    return x.operands[0] if x.operation == "negative" else elementwise("negative", x)


def _difference(left: Expression, right: Expression) -> Expression:
    if right.number == 0:
        return left
    return _negative(right) if left.number == 0 else elementwise("subtract", left, right)


def _log_add_exp(a: Expression, b: Expression) -> Expression:
    return elementwise("logaddexp", *((b, a) if a.number is not None else (a, b)))


def _logarithm(x: Expression, depth: int = DEPTH) -> _Logarithm | None:
    """Return how to take the logarithm of `x` from its exponents, if it is made that way."""
    name, operands = x.operation, x.operands
    if name == "constant" and x.kind == "f" and ((x.value > 0) & (x.value < math.inf)).all():
        return _Logarithm(lambda: elementwise("log", x))
    if name == "cast" and operands[0].operation == "size" and sizes.lowest(operands[0].setting) > 0:
        return _Logarithm(lambda: elementwise("log", x))
    if name == "exp" and not _is_shifted(operands[0]):
        return _Logarithm(lambda: operands[0], grows=True)
    if name == "sigmoid":
        return _Logarithm(lambda: _log_sigmoid(operands[0]), vanishes=True)
    if name == "subtract" and operands[0].number == 1 and operands[1].operation == "sigmoid":
        return _Logarithm(lambda: _log_sigmoid(_negative(operands[1].operands[0])), vanishes=True)
    if exponent := _softmax_of(x):
        axes = x.setting or operands[1].setting
        return _Logarithm(lambda: _log_softmax(exponent, axes), vanishes=True)

    combine: Callable[..., Expression]
    if name in operations.MOVES:
        operands, combine = operands[:1], lambda u: _moved_like(x, u)
    elif name == "sum":
        combine = lambda u: log_sum_exp(u, x.setting)  # noqa: E731
    elif name == "mean":
        count = operations.of_size(math.prod(operands[0].shape[axis] for axis in x.setting))
        combine = lambda u: _difference(log_sum_exp(u, x.setting), elementwise("log", count))  # noqa: E731
    elif name in ("add", "divide"):
        combine = _log_add_exp if name == "add" else _difference
    elif name == "multiply":
        combine = functools.partial(elementwise, "add")
    else:
        return None
    parts = [part for operand in operands if depth and (part := _logarithm(operand, depth - 1))]
    if len(parts) < len(operands):
        return None
    return _Logarithm(
        lambda: combine(
            *(broadcast(p.build(), o.shape) for p, o in zip(parts, operands, strict=True))
        ),
        any(part.grows for part in parts),
        any(part.vanishes for part in parts),
    )


def _moved_like(move: Expression, x: Expression) -> Expression:
    if move.operation == "broadcast":
        return broadcast(x, move.shape)
    return make(move.operation, [x, *move.operands[1:]], move.shape, x.dtype, move.setting)


def _log_sigmoid(x: Expression) -> Expression:
    return _negative(elementwise("logaddexp", _negative(x), _ZERO))


def _is_shifted(exponent: Expression) -> bool:
    """Whether the largest value has been taken out already, so that nothing can overflow."""
    if exponent.operation != "subtract":
        return False
    values, shift = exponent.operands
    while shift.operation in ("where", "stop"):
        shift = shift.operands[shift.operation == "where"]
    return shift.operation == "max" and shift.operands[0] is values


def _shifted(x: Expression, axes: tuple[int, ...]) -> tuple[Expression, Expression]:
    """Return exp(x - shift) and the shift: the largest x if that is finite. It has no gradient."""
    largest = elementwise("stop", operations.reduce("max", x, axes))
    finite = elementwise("less", elementwise("absolute", largest), constant(math.inf))
    shift = elementwise("where", finite, largest, _ZERO)
    return elementwise("exp", elementwise("subtract", x, shift)), shift


def log_sum_exp(x: Expression, axes: tuple[int, ...]) -> Expression:
    """Return ln Σ exp(x) along axes, which stay with size 1."""
    small, shift = _shifted(x, axes)
    return elementwise("add", elementwise("log", operations.reduce("sum", small, axes)), shift)


def _softmax(x: Expression, axes: tuple[int, ...]) -> Expression:
    small, _ = _shifted(x, axes)
    result = elementwise("divide", small, operations.reduce("sum", small, axes))
    return fused("softmax", result, x, setting=axes) if len(axes) == 1 else result


def _log_softmax(x: Expression, axes: tuple[int, ...]) -> Expression:
    small, shift = _shifted(x, axes)
    total = elementwise("log", operations.reduce("sum", small, axes))
    result = elementwise("subtract", elementwise("subtract", x, shift), total)
    return fused("log_softmax", result, x, setting=axes) if len(axes) == 1 else result


def _softmax_of(x: Expression) -> Expression | None:
    """Return u if `x` is exp(u) / Σ exp(u), with or without the largest u taken out."""
    if x.operation == "softmax":
        return x.operands[0]
    if x.operation != "divide" or x.operands[0].operation != "exp":
        return None
    top, bottom = x.operands
    if bottom.operation != "sum" or bottom.operands[0] is not top:
        return None
    (exponent,) = top.operands
    return exponent.operands[0] if _is_shifted(exponent) else exponent


def divide(top: Expression, bottom: Expression) -> Expression:
    """Return the quotient."""
    plain = elementwise("divide", top, bottom)
    if (quotient := unbroadcast(plain)).operation != "divide":
        return plain
    top, bottom = quotient.operands
    if (below := _logarithm(bottom)) is None or not below.grows:
        return plain
    if exponent := _softmax_of(quotient):
        return broadcast(_softmax(exponent, bottom.setting), plain.shape)
    return broadcast(_over_exponentials(top, bottom, below, DEPTH // 2) or plain, plain.shape)


def _over_exponentials(
    top: Expression, bottom: Expression, below: _Logarithm, depth: int
) -> Expression | None:
    """Return top / bottom, if both can overflow or it is a sigmoid. `below` is ln(bottom)."""
    above = _logarithm(top)
    for term, rest in _both_orders(bottom, "add"):
        if above and term is top and (above.grows or top.number == 1):
            other = _logarithm(rest)
            return other and elementwise("sigmoid", _difference(above.build(), other.build()))
    if above:
        return (
            elementwise("exp", _difference(above.build(), below.build())) if above.grows else None
        )
    if not depth:
        return None
    for factor, rest in _both_orders(top, "multiply"):  # As in x·exp(x) / (1 + exp(x)).
        if factor.number is None and (
            share := _over_exponentials(factor, bottom, below, depth - 1)
        ):
            return elementwise("multiply", rest, share)
    if top.operation in ("add", "subtract"):  # As in tanh, spelled out.
        shares = [_over_exponentials(term, bottom, below, depth - 1) for term in top.operands]
        if any(shares):
            pairs = zip(shares, top.operands, strict=True)
            return elementwise(
                top.operation, *(s or elementwise("divide", t, bottom) for s, t in pairs)
            )
    return None


def _both_orders(x: Expression, operation: str) -> Iterator[tuple[Expression, ...]]:
    yield from (x.operands, x.operands[::-1]) if x.operation == operation else ()


def log(x: Expression) -> Expression:
    """Return the logarithm."""
    known = _logarithm(x)
    if known and (known.grows or known.vanishes):
        return broadcast(known.build(), x.shape)
    return elementwise("log", x)


def log1p(x: Expression) -> Expression:
    """Return ln(1 + x)."""
    if x.operation == "negative" and x.operands[0].operation == "sigmoid":
        return _log_sigmoid(_negative(x.operands[0].operands[0]))
    if (known := _logarithm(x)) and known.grows:
        return broadcast(_log_add_exp(known.build(), _ZERO), x.shape)
    return elementwise("log1p", x)


def power(base: Expression, exponent: Expression) -> Expression:
    """Return the power. A small whole or half exponent becomes products, which are faster."""
    plain, number = elementwise("power", base, exponent), exponent.number
    if base.number == math.e:
        return broadcast(elementwise("exp", exponent), plain.shape)
    if number is None or plain.kind != "f" or not abs(number) <= _LARGEST_MULTIPLIED_POWER:
        return plain
    base, one = operations.cast(base, plain.dtype), constant(1, plain.dtype)
    if abs(number) == 0.5:
        result = elementwise("sqrt", base)
    elif number in (2, -1, -2) or (number == round(number) and not operations.verbatim.get()):
        factors = [base] * abs(round(number)) or [one]
        result = functools.reduce(functools.partial(elementwise, "multiply"), factors)
    else:
        return plain
    return broadcast(divide(one, result) if number < 0 else result, plain.shape)


REWRITES: dict[str, Callable[..., Expression]] = {
    "divide": divide,
    "log": log,
    "log1p": log1p,
    "power": power,
}
"""The functions that take the place of `elementwise` for these operations."""


def apply(name: str, *operands: Expression) -> Expression:
    """Apply an element-wise primitive, rewritten if it could overflow."""
    return REWRITES[name](*operands) if name in REWRITES else elementwise(name, *operands)
