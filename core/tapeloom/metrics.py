"""Every plugin's metrics, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.training.metrics.figures import MAE as MAE
    from tapeloom_plugins.training.metrics.figures import MSE as MSE
    from tapeloom_plugins.training.metrics.figures import RMSE as RMSE
    from tapeloom_plugins.training.metrics.figures import Accuracy as Accuracy
    from tapeloom_plugins.training.metrics.figures import BinaryAccuracy as BinaryAccuracy
    from tapeloom_plugins.training.metrics.figures import Perplexity as Perplexity
    from tapeloom_plugins.training.metrics.figures import TopKAccuracy as TopKAccuracy
else:
    __getattr__, __dir__ = _registry.namespace("metrics")
