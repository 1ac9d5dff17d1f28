"""Recognising sigmoid, softplus, softmax and log-sum-exp where an author has spelled them out.

Spelled out, they overflow: `log(1 + exp(x))` is infinite at 100 in float32, and the chain rule
through `1 / (1 + exp(-x))` gives NaN at -100. Each function here returns an expression of the
same value in which nothing overflows, or the plain operation where no pattern matches.
"""

import functools
import math
from collections.abc import Iterable

import attrs

from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression, constant, make
from tapeloom_plugins.formulas.operations import broadcast, elementwise, unbroadcast

_ZERO, _ONE = constant(0.0), constant(1.0)
_MOST_TERMS = 4
_LARGEST_MULTIPLIED_POWER = 8


@attrs.frozen
class _Term:
    """coefficient · exp(exponent). A plain number has the exponent 0."""

    coefficient: float
    exponent: Expression

    @property
    def logarithm(self) -> Expression:
        return elementwise("add", self.exponent, constant(math.log(self.coefficient)))


def _under(operation: str, x: Expression) -> Expression | None:
    """Return u if `x` is operation(u), perhaps sliced or rearranged afterwards."""
    if x.operation in ("slice", "reshape", "transpose"):
        inner = _under(operation, x.operands[0])
        return inner and make(x.operation, [inner], x.shape, x.kind, x.setting)
    return x.operands[0] if x.operation == operation else None


def _terms(x: Expression, budget: int = _MOST_TERMS) -> list[_Term]:
    """Return `x` as a short sum of exponentials and numbers, or no terms if it is not one."""
    x = unbroadcast(x)
    if x.number is not None:
        return [_Term(x.number, _ZERO)]
    if exponent := _under("exp", x):
        return [_Term(1.0, exponent)]
    if exponent := _under("expm1", x):
        return [_Term(1.0, exponent), _Term(-1.0, _ZERO)]
    if not budget:
        return []
    if x.operation == "multiply" and (factor := x.operands[1].number) is not None:
        return _scaled(_terms(x.operands[0], budget - 1), factor)
    if x.operation == "negative":
        return _scaled(_terms(x.operands[0], budget - 1), -1)
    if x.operation in ("add", "subtract"):
        left, right = (_terms(operand, budget - 1) for operand in x.operands)
        return left and right and left + _scaled(right, 1 if x.operation == "add" else -1)
    return []


def _scaled(terms: list[_Term], factor: float) -> list[_Term]:
    return [_Term(term.coefficient * factor, term.exponent) for term in terms]


def _positive_terms(x: Expression) -> list[_Term]:
    terms = _terms(x)
    return terms if all(0 < term.coefficient < math.inf for term in terms) else []


def _total(parts: Iterable[Expression]) -> Expression:
    return functools.reduce(functools.partial(elementwise, "add"), parts)


def _difference(left: Expression, right: Expression) -> Expression:
    if left is _ZERO:
        return elementwise("negative", right)
    return elementwise("subtract", left, right)


def divide(numerator: Expression, denominator: Expression) -> Expression:
    """Return the quotient. Over a sum of two exponentials it is written with sigmoids."""
    plain = elementwise("divide", numerator, denominator)
    stable = _over_two_terms(unbroadcast(numerator), unbroadcast(denominator))
    return broadcast(stable or _softmax(numerator, denominator) or plain, plain.shape)


def _over_two_terms(numerator: Expression, denominator: Expression) -> Expression | None:
    """Use exp(u) / (a·exp(u) + b·exp(v)) = sigmoid(u + ln a - v - ln b) / a."""
    if denominator.operation == "multiply" and len(_terms(denominator)) != 2:
        first, second = denominator.operands  # As in exp(x) / (1 + exp(x))².
        if any(len(_positive_terms(factor)) == 2 for factor in (first, second)):
            return divide(divide(numerator, first), second)
    if len(terms := _positive_terms(denominator)) != 2 or terms[0].exponent is terms[1].exponent:
        return None
    shares = {
        term.exponent: elementwise(
            "multiply",
            elementwise("sigmoid", _difference(term.logarithm, other.logarithm)),
            constant(1 / term.coefficient),
        )
        for term, other in (terms, terms[::-1])
    }

    def shared_out(x: Expression) -> Expression | None:
        if not (parts := _terms(x)) or any(part.exponent not in shares for part in parts):
            return None
        return _total(
            elementwise("multiply", shares[part.exponent], constant(part.coefficient))
            for part in parts
        )

    if whole := shared_out(numerator):
        return whole
    if numerator.operation == "multiply":
        for factor, other in (numerator.operands, numerator.operands[::-1]):
            if factor.number is None and (share := shared_out(factor)):
                return elementwise("multiply", other, share)
    return elementwise("multiply", numerator, shares[_ZERO]) if _ZERO in shares else None


def _shift(exponent: Expression, axes: tuple[int, ...]) -> Expression:
    """Return the largest exponent, or 0 where that is infinite. It cancels, so has no gradient."""
    largest = elementwise("stop", operations.reduce("max", exponent, axes))
    finite = elementwise("less", elementwise("absolute", largest), constant(math.inf))
    return elementwise("where", finite, largest, _ZERO)


def _softmax(numerator: Expression, denominator: Expression) -> Expression | None:
    """Take the largest u out of exp(u) / Σ exp(u), unless the author has done so."""
    if denominator.operation != "sum" or denominator.operands[0] is not numerator:
        return None
    if not (exponent := _under("exp", numerator)) or _is_shifted(exponent):
        return None
    axes = denominator.setting
    small = elementwise("exp", elementwise("subtract", exponent, _shift(exponent, axes)))
    return elementwise("divide", small, operations.reduce("sum", small, axes))


def _is_shifted(exponent: Expression) -> bool:
    if exponent.operation != "subtract":
        return False
    values, shift = exponent.operands
    return shift.operation == "max" and shift.operands[0] is values


def log(x: Expression) -> Expression:
    """Return the logarithm, with no exponential left under it where that can be helped."""
    return broadcast(_stable_log(unbroadcast(x)) or elementwise("log", x), x.shape)


def _stable_log(x: Expression) -> Expression | None:
    if terms := _positive_terms(x):
        logarithms = sorted((term.logarithm for term in terms), key=lambda u: u.number is not None)
        return functools.reduce(functools.partial(elementwise, "logaddexp"), logarithms)
    if u := _under("sigmoid", x):
        return elementwise("negative", elementwise("logaddexp", elementwise("negative", u), _ZERO))
    first, last = (x.operands[0], x.operands[-1]) if x.operands else (x, x)
    if x.operation == "subtract" and first.number == 1 and (u := _under("sigmoid", last)):
        return elementwise("negative", elementwise("logaddexp", u, _ZERO))
    if x.operation == "sum" and (u := _under("exp", first)) and not _is_shifted(u):
        shift = _shift(u, x.setting)
        small = elementwise("exp", elementwise("subtract", u, shift))
        total = operations.reduce("sum", small, x.setting)
        return elementwise("add", elementwise("log", total), shift)
    if x.operation == "reshape" and (inner := _stable_log(first)):
        return operations.reshape(broadcast(inner, first.shape), x.shape)
    if x.operation == "divide" and (u := _under("exp", first)):  # A log-softmax.
        return elementwise("subtract", u, log(last))
    if x.operation == "divide" and (last.number or 0) > 0 and (inner := _stable_log(first)):
        return elementwise("subtract", inner, log(last))  # The logarithm of a mean.
    return None


def log1p(x: Expression) -> Expression:
    """Return ln(1 + x), likewise."""
    if x.operation == "negative":
        total = elementwise("subtract", _ONE, x.operands[0])
    else:
        total = elementwise("add", x, _ONE)
    return broadcast(_stable_log(unbroadcast(total)) or elementwise("log1p", x), x.shape)


def power(base: Expression, exponent: Expression) -> Expression:
    """Return the power. A small whole or half exponent becomes products, which are faster."""
    plain, number = elementwise("power", base, exponent), exponent.number
    if base.number == math.e:
        return broadcast(elementwise("exp", exponent), plain.shape)
    if number is None or plain.kind != "f" or not abs(number) <= _LARGEST_MULTIPLIED_POWER:
        return plain
    base = operations.cast(base, "f")
    if abs(number) == 0.5:
        result = elementwise("sqrt", base)
    elif number == round(number):
        factors = [base] * abs(round(number))
        result = functools.reduce(functools.partial(elementwise, "multiply"), factors, _ONE)
    else:
        return plain
    return broadcast(divide(_ONE, result) if number < 0 else result, plain.shape)
