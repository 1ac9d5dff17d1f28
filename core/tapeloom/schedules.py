"""Every plugin's schedules, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.training.schedules.factors import Constant as Constant
    from tapeloom_plugins.training.schedules.factors import Cosine as Cosine
    from tapeloom_plugins.training.schedules.factors import Exponential as Exponential
    from tapeloom_plugins.training.schedules.factors import Linear as Linear
    from tapeloom_plugins.training.schedules.factors import ReduceOnPlateau as ReduceOnPlateau
    from tapeloom_plugins.training.schedules.factors import Step as Step
    from tapeloom_plugins.training.schedules.factors import WarmUp as WarmUp
else:
    __getattr__, __dir__ = _registry.namespace("schedules")
