"""Every plugin's classes and functions for whole jobs."""

from tapeloom._plugins.registry import registry as _registry

__getattr__, __dir__ = _registry.namespace("tasks")
