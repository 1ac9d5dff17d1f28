# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.training.schedules.factors import Constant as Constant
from tapeloom_plugins.training.schedules.factors import Cosine as Cosine
from tapeloom_plugins.training.schedules.factors import Exponential as Exponential
from tapeloom_plugins.training.schedules.factors import Linear as Linear
from tapeloom_plugins.training.schedules.factors import ReduceOnPlateau as ReduceOnPlateau
from tapeloom_plugins.training.schedules.factors import Step as Step
from tapeloom_plugins.training.schedules.factors import WarmUp as WarmUp
