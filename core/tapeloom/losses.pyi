# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.formats.recur.loss import RecurCrossEntropy as RecurCrossEntropy
from tapeloom_plugins.tasks.forecast.loss import Quantile as Quantile
from tapeloom_plugins.training.losses.classification import BinaryCrossEntropy as BinaryCrossEntropy
from tapeloom_plugins.training.losses.classification import CrossEntropy as CrossEntropy
from tapeloom_plugins.training.losses.crf import CRF as CRF
from tapeloom_plugins.training.losses.ctc import CTC as CTC
from tapeloom_plugins.training.losses.regression import MAE as MAE
from tapeloom_plugins.training.losses.regression import MSE as MSE
from tapeloom_plugins.training.losses.regression import Huber as Huber
from tapeloom_plugins.training.losses.regression import Value as Value
