"""NumPy's functions, written once over the primitives, for traced code and for tensors alike.

Each takes NumPy's own arguments, and refuses an option that it does not honour. Importing the
package registers them all in `tracer.FUNCTIONS`.
"""

from tapeloom_plugins.formulas.library import (
    curves,
    fourier,
    matrices,
    products,
    reducing,
    shorthands,
)
from tapeloom_plugins.formulas.library.creating import xp

__all__ = ["curves", "fourier", "matrices", "products", "reducing", "shorthands", "xp"]
