"""Results that are kept for as long as the object that they belong to."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_remembered: dict[int, dict[Hashable, Any]] = {}


def remembered(component: object, key: Hashable, compute: Callable[[], _Result]) -> _Result:
    """Return what `compute` gave for this very object and key, for as long as the object lives."""
    if (own := _remembered.get(id(component))) is None:
        own = _remembered[id(component)] = {}
        weakref.finalize(component, _remembered.pop, id(component), None)
    if key not in own:
        own[key] = compute()
    return own[key]  # type: ignore[no-any-return]
