"""Every plugin's initializers, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.layers.initializers.distributions import FanInUniform as FanInUniform
    from tapeloom_plugins.layers.initializers.distributions import Kaiming as Kaiming
    from tapeloom_plugins.layers.initializers.distributions import Normal as Normal
    from tapeloom_plugins.layers.initializers.distributions import Orthogonal as Orthogonal
    from tapeloom_plugins.layers.initializers.distributions import Uniform as Uniform
    from tapeloom_plugins.layers.initializers.distributions import Xavier as Xavier
else:
    __getattr__, __dir__ = _registry.namespace("initializers")
