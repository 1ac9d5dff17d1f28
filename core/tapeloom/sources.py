"""Every plugin's sources, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.training.sources.streams import Streams as Streams
else:
    __getattr__, __dir__ = _registry.namespace("sources")
