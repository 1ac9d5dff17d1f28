"""Every plugin's callbacks, by name."""

from tapeloom._plugins.registry import registry as _registry

__getattr__, __dir__ = _registry.namespace("callbacks")
