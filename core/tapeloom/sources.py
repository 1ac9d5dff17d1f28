"""Every plugin's sources, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.recurrent.streams import Streams as Streams
else:
    __getattr__, __dir__ = _registry.namespace("sources")
