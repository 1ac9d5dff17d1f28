# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.layers.initializers.distributions import FanInUniform as FanInUniform
from tapeloom_plugins.layers.initializers.distributions import Kaiming as Kaiming
from tapeloom_plugins.layers.initializers.distributions import Normal as Normal
from tapeloom_plugins.layers.initializers.distributions import Orthogonal as Orthogonal
from tapeloom_plugins.layers.initializers.distributions import Uniform as Uniform
from tapeloom_plugins.layers.initializers.distributions import Xavier as Xavier
