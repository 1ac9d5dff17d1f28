"""Every plugin's optimizers, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.optimizers.adam import Adam as Adam
    from tapeloom_plugins.optimizers.adam import AdamW as AdamW
    from tapeloom_plugins.optimizers.sgd import SGD as SGD
    from tapeloom_plugins.recur.adagrad import RecurAdagrad as RecurAdagrad
else:
    __getattr__, __dir__ = _registry.namespace("optimizers")
