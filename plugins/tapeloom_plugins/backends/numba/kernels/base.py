"""The base class of the built-in kernels, and the formulas that they share."""

import functools
import math
import warnings
from typing import Any, ClassVar, Generic, Self, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.products import Mixed
from tapeloom_plugins.formulas.activations import activation_value
from tapeloom_plugins.formulas.recording import has_own_slope

_Original = TypeVar("_Original")
_Kernel = TypeVar("_Kernel")


@attrs.frozen(eq=False)
class Kernel(Generic[_Original], tl.Layer):
    """A compiled layer that runs in place of `original`, on up to `threads` threads.

    With `mixed`, its large matrix products may be of 16-bit numbers.
    """

    original: _Original
    threads: int
    mixed: Mixed | None = attrs.field(default=None, kw_only=True)

    backward_reads: ClassVar[tuple[str, ...]] = ("inputs",)

    def __attrs_post_init__(self) -> None:
        """Skip the checks on settings: the original has passed them."""

    @classmethod
    def for_site(cls, site: tl.Site, threads: int) -> Self | None:
        """Return a kernel for the site, or None if it is not float32, is empty or is refused."""
        if not is_single(site) or site.node.layer.is_view(site):
            return None
        original: Any = site.node.layer
        kernel = named_after(cls, original)(original, threads)
        return kernel if kernel.accepts(site) else None

    def accepts(self, site: tl.Site) -> bool:
        """Whether it can do this float32 site's work."""
        return True

    def followed_by(self, function: tl.Activation, site: tl.Site) -> Self | None:
        """Return a kernel that also applies an activation to its output, or None if it cannot."""
        return None

    def absorbing(self, following: tl.Layer, site: tl.Site) -> Self | None:
        """Return a kernel that also runs the next layer on its output, or None if it cannot."""
        return None


def is_single(site: tl.Site) -> bool:
    """Whether all of a site's floats are float32, and none of its arrays is empty."""
    specs = [spec for spec in (*site.inputs, *site.outputs, *site.parameters.values()) if spec]
    return all(spec.size and (spec.dtype.kind != "f" or spec.dtype == np.float32) for spec in specs)


def named_after(kernel: type[_Kernel], layer: object) -> type[_Kernel]:
    """Return a kernel's class under the name of the layer that it replaces, which errors show."""
    cls: type = kernel
    return _renamed(cls, type(layer).__name__)


@functools.cache
def _renamed(kernel: type, name: str) -> type:
    return kernel if kernel.__name__ == name else type(name, (kernel,), {"__slots__": ()})


def activate(function: tl.Activation, x: Any) -> tuple[Any, Any]:
    """Return an activation's value and slope at `x`. The compiler drops one that is unused."""
    # The function gets a copy, which it may change.
    y = function.forward(np, +x) if has_own_slope(function) else activation_value(function, np, +x)
    y = x.like(y)
    return y, function.slope(np, +x, +y)


def activation_formula(
    function: tl.Activation, keep_slopes: bool, x: Row, y: Row, slopes: Row
) -> None:
    """The formula y = f(x). It can also keep f'(x), so the backward pass only multiplies."""
    y[0], slope = activate(function, x[0])
    if keep_slopes:
        slopes[0] = slope


def product_formula(first: Row, second: Row, result: Row) -> None:
    """The formula result = first · second."""
    result[0] = first[0] * second[0]


def compiles(function: tl.Activation | str | None) -> bool:
    """Whether an activation can be compiled. If not, say so once for its class."""
    try:
        return function is None or bool(compiled(activation_formula, function, True))
    except Exception as error:
        _warn_once(type(function).__name__, str(error).rstrip("."))
        return False


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    message = f"The activation {name} runs on NumPy, which is slower, because {reason}."
    warnings.warn(message, tl.TapeloomWarning, stacklevel=2)


def rows_of(array: tl.Array) -> tl.Array:
    """Return a view of an array of shape (..., width) as a matrix of shape (rows, width)."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
