"""Checking and converting a setting by its type annotation."""

import math
import numbers
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import attrs
import numpy as np

from tapeloom._base.errors import UsageError


@attrs.frozen
class _Rule:
    wording: str
    holds: Callable[[float], bool]


_Number = TypeVar("_Number")
Positive: TypeAlias = Annotated[_Number, _Rule("above 0", lambda value: 0 < value < math.inf)]
"""A setting's annotation: `Positive[int]` or `Positive[float]`, finite and above 0."""
NonNegative: TypeAlias = Annotated[
    _Number, _Rule("of 0 or more", lambda value: 0 <= value < math.inf)
]
"""A setting's annotation: `NonNegative[int]` or `NonNegative[float]`, finite and 0 or more."""
Fraction: TypeAlias = Annotated[float, _Rule("from 0 to below 1", lambda value: 0 <= value < 1)]
"""A setting's annotation: a float from 0 to below 1."""

_UNIONS = (typing.Union, types.UnionType)
_WORDING: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "a string",
}


class _MismatchError(Exception):
    pass


def checked(where: str, value: object, annotation: object) -> Any:
    """Return `value` in the form that `annotation` asks for, or say why it does not fit."""
    try:
        return _convert(value, annotation)
    except (_MismatchError, OverflowError):
        raise UsageError(f"{where} must be {_wording(annotation)}, but got {value!r}.") from None


def _convert(value: Any, annotation: object) -> object:
    if type(value) is annotation and annotation is not float:  # A float may yet be NaN.
        return value
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        fits = all(rule.holds(value) for rule in arguments[1:] if isinstance(rule, _Rule))
    elif origin in _UNIONS:
        for option in arguments:
            try:
                return _convert(value, option)
            except _MismatchError:
                continue
        fits = False
    elif origin is Literal:
        value = value.item() if isinstance(value, np.generic) else value
        fits = any(type(value) is type(option) and value == option for option in arguments)
    elif origin is tuple and arguments:
        fits = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if fits:
            items = arguments[:1] * len(value) if arguments[-1] is ... else arguments
            fits, value = len(items) == len(value), tuple(map(_convert, value, items))
    elif annotation is bool:
        fits = isinstance(value, bool | np.bool_)
        value = bool(value) if fits else value
    elif annotation in (int, float):
        family = numbers.Integral if annotation is int else numbers.Real
        fits = isinstance(value, family) and not isinstance(value, bool) and value == value
        value = annotation(value) if fits else value
    elif isinstance(annotation, type) and origin is None and annotation is not Any:
        if isinstance(value, str | type) and hasattr(annotation, "resolve"):
            value = annotation.resolve(value)
        fits = isinstance(value, annotation)
    else:
        fits = True
    if not fits:
        raise _MismatchError
    return value


def _wording(annotation: object) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        rules = [rule.wording for rule in arguments[1:] if isinstance(rule, _Rule)]
        return " ".join([_wording(arguments[0]), *rules])
    if origin in _UNIONS:
        return ", or ".join(map(_wording, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        count = "" if arguments[-1] is ... else f" of {len(arguments)}"
        items = dict.fromkeys(_wording(item) for item in arguments if item is not ...)
        return f"a sequence{count}, {'each ' * (len(items) == 1)}{' and then '.join(items)}"
    if annotation is type(None):
        return "None"
    return _WORDING.get(annotation) or f"of type {getattr(annotation, '__name__', annotation)}"
