# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.formats.recur.adagrad import RecurAdagrad as RecurAdagrad
from tapeloom_plugins.training.optimizers.adam import Adam as Adam
from tapeloom_plugins.training.optimizers.adam import AdamW as AdamW
from tapeloom_plugins.training.optimizers.sgd import SGD as SGD
