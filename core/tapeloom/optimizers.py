"""Every plugin's optimizers, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.formats.recur.adagrad import RecurAdagrad as RecurAdagrad
    from tapeloom_plugins.training.optimizers.adam import Adam as Adam
    from tapeloom_plugins.training.optimizers.adam import AdamW as AdamW
    from tapeloom_plugins.training.optimizers.sgd import SGD as SGD
else:
    __getattr__, __dir__ = _registry.namespace("optimizers")
