"""Services: work that the core hands to a built-in plugin, each behind a typed contract."""

from collections.abc import Callable
from typing import TypeVar, cast

from tapeloom._plugins.registry import registry

_Contract = TypeVar("_Contract")


def service(contract: Callable[..., _Contract]) -> _Contract:
    """Return the function or module that a built-in plugin offers under a protocol's name."""
    return cast(_Contract, registry.find("services", f"tapeloom:{contract.__name__}"))


def subclass(base: type[_Contract]) -> type[_Contract]:
    """Return the class that a built-in plugin offers under the name of its base."""
    return cast(type[_Contract], service(base))
