# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.formats.runs.checkpoints import Checkpoints as Checkpoints
from tapeloom_plugins.training.callbacks.averaging import WeightAveraging as WeightAveraging
from tapeloom_plugins.training.callbacks.cancellation import Cancellation as Cancellation
from tapeloom_plugins.training.callbacks.early_stopping import EarlyStopping as EarlyStopping
from tapeloom_plugins.training.callbacks.progress_bar import ProgressBar as ProgressBar
