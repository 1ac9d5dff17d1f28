"""Every plugin's callbacks, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.callbacks.averaging import WeightAveraging as WeightAveraging
    from tapeloom_plugins.callbacks.cancellation import Cancellation as Cancellation
    from tapeloom_plugins.callbacks.early_stopping import EarlyStopping as EarlyStopping
    from tapeloom_plugins.callbacks.progress_bar import ProgressBar as ProgressBar
    from tapeloom_plugins.runs.checkpoints import Checkpoints as Checkpoints
else:
    __getattr__, __dir__ = _registry.namespace("callbacks")
