"""Every plugin's callbacks, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.formats.runs.checkpoints import Checkpoints as Checkpoints
    from tapeloom_plugins.training.callbacks.averaging import WeightAveraging as WeightAveraging
    from tapeloom_plugins.training.callbacks.cancellation import Cancellation as Cancellation
    from tapeloom_plugins.training.callbacks.early_stopping import EarlyStopping as EarlyStopping
    from tapeloom_plugins.training.callbacks.progress_bar import ProgressBar as ProgressBar
else:
    __getattr__, __dir__ = _registry.namespace("callbacks")
