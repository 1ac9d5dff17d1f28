"""The contract for initializers."""

import attrs
import numpy as np

from tapeloom._base.errors import MissingMethodError
from tapeloom._graph.call import Array, Shape
from tapeloom._plugins.component import Component


@attrs.frozen
class Initializer(Component):
    """A way to draw a parameter's first values."""

    _kind = "initializers"

    def sample(self, random: "np.random.Generator", shape: Shape) -> Array:
        """Return an array of `shape`. A weight is (out, in, ...)."""
        raise MissingMethodError(f"{type(self).__name__} must define sample(self, random, shape).")
