"""Every plugin's classes and functions for whole jobs. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._registry import registry as _registry

if TYPE_CHECKING:
    pass
else:
    __getattr__, __dir__ = _registry.namespace("tasks")
