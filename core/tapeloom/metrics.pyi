# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.training.metrics.classes import AUC as AUC
from tapeloom_plugins.training.metrics.classes import F1 as F1
from tapeloom_plugins.training.metrics.classes import Precision as Precision
from tapeloom_plugins.training.metrics.classes import Recall as Recall
from tapeloom_plugins.training.metrics.figures import MAE as MAE
from tapeloom_plugins.training.metrics.figures import MSE as MSE
from tapeloom_plugins.training.metrics.figures import RMSE as RMSE
from tapeloom_plugins.training.metrics.figures import Accuracy as Accuracy
from tapeloom_plugins.training.metrics.figures import BinaryAccuracy as BinaryAccuracy
from tapeloom_plugins.training.metrics.figures import Perplexity as Perplexity
from tapeloom_plugins.training.metrics.figures import TopKAccuracy as TopKAccuracy
