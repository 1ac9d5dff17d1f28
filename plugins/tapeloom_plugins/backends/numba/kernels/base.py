"""The base class of the built-in kernels, and the formulas that they share."""

import functools
import math
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.products import Mixed
from tapeloom_plugins.backends.numba.blocks.vectors import OPERATIONS
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.formulas.activations import activation_value
from tapeloom_plugins.formulas.contracts import has_own_slope
from tapeloom_plugins.formulas.expressions import BOOL, FLOAT, INTEGER, Expression, in_order
from tapeloom_plugins.formulas.operations import ELEMENTWISE
from tapeloom_plugins.formulas.replacing import Replacement, named_after

_Original = TypeVar("_Original")
INSTRUCTIONS = frozenset(
    {function.__name__ for function in OPERATIONS}
    | {"sigmoid", "erf", "chain", "stop", "surrogate", "cast", "broadcast", "activate", "slope"}
)
"""The element-wise primitives that can be compiled."""


@attrs.frozen(eq=False)
class Kernel(Replacement[_Original]):
    """A compiled layer that runs in place of `original`, on up to `threads` threads.

    With `mixed`, its large matrix products may be of 16-bit numbers.
    """

    threads: int
    mixed: Mixed | None = attrs.field(default=None, kw_only=True)

    backward_reads: ClassVar[tuple[str, ...]] = ("inputs",)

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
    """The formula result = gradient · slope, in which a gradient of zero stays zero."""
    result[0] = np.where(first[0] == 0, 0.0, first[0] * second[0])


def compiles(function: tl.Activation | str | None) -> bool:
    """Whether an activation can be compiled. If not, say so once for its class."""
    try:
        return function is None or bool(compiled(activation_formula, function, True))
    except Exception as error:
        _warn_once(type(function).__name__, str(error).rstrip("."))
        return False


def check_instructions(roots: Iterable[Expression]) -> None:
    """Raise `UncompilableError` for a dtype, an activation or a function that has no code."""
    for node in in_order(roots):
        if node.dtype not in (FLOAT, BOOL, INTEGER):
            raise UncompilableError(f"{node.dtype} cannot be compiled")
        if node.operation in ELEMENTWISE - INSTRUCTIONS:
            raise UncompilableError(f"{node.operation} cannot be compiled")
        if node.operation == "cast" and (node.kind, node.operands[0].kind) == ("i", "f"):
            raise UncompilableError("an integer cannot be compiled")
        if node.operation == "activate" and not compiles(node.setting.activation):
            raise UncompilableError("its activation cannot be compiled")


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    message = f"The activation {name} runs on NumPy, which is slower, because {reason}."
    warnings.warn(message, tl.TapeloomWarning, stacklevel=2)


def rows_of(array: tl.Array) -> tl.Array:
    """Return a view of an array of shape (..., width) as a matrix of shape (rows, width)."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
