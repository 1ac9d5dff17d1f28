# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.layers.activations.functions import ELU as ELU
from tapeloom_plugins.layers.activations.functions import GELU as GELU
from tapeloom_plugins.layers.activations.functions import ClippedReLU as ClippedReLU
from tapeloom_plugins.layers.activations.functions import HardSigmoid as HardSigmoid
from tapeloom_plugins.layers.activations.functions import HardSwish as HardSwish
from tapeloom_plugins.layers.activations.functions import Identity as Identity
from tapeloom_plugins.layers.activations.functions import LeakyReLU as LeakyReLU
from tapeloom_plugins.layers.activations.functions import RectifiedLog as RectifiedLog
from tapeloom_plugins.layers.activations.functions import RectifiedSqrt as RectifiedSqrt
from tapeloom_plugins.layers.activations.functions import RectifiedTanh as RectifiedTanh
from tapeloom_plugins.layers.activations.functions import ReLU as ReLU
from tapeloom_plugins.layers.activations.functions import Sigmoid as Sigmoid
from tapeloom_plugins.layers.activations.functions import SiLU as SiLU
from tapeloom_plugins.layers.activations.functions import Softplus as Softplus
from tapeloom_plugins.layers.activations.functions import Tanh as Tanh
