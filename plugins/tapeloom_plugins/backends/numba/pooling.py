"""Pooling as a formula of one channel of one sample, which is compiled once for all sizes."""

import functools
import math
from typing import cast

import attrs

import tapeloom as tl
from tapeloom.extend import conditions, sizes
from tapeloom_plugins.backends.numba.kernels import pooling
from tapeloom_plugins.backends.numba.kernels.base import is_single
from tapeloom_plugins.backends.numba.nests.routine import NestRoutine
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.convolutions import Slide
from tapeloom_plugins.formulas.derived import running
from tapeloom_plugins.formulas.expressions import Expression, constant, leaf
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.operations import elementwise
from tapeloom_plugins.formulas.reusing import BATCH
from tapeloom_plugins.formulas.unfolding import taps_of
from tapeloom_plugins.layers.convolution.formulas import covered
from tapeloom_plugins.layers.convolution.window import Window
from tapeloom_plugins.layers.pooling.layers import AveragePool, MaxPool

_MOST_OVERLAPS = 8  # Windows along an axis that share an element. Each is a term of its gradient.


def _reduced(name: str, x: Expression, window: Window) -> Expression:
    x = covered(x, window, -math.inf if name == "max" else 0.0)
    if all(a.kernel == a.stride == a.span for a in window):  # Then its gradient is a broadcast.
        x = operations.reshape(
            x, (*x.shape[:2], *(n for a in window for n in (a.positions, a.kernel)))
        )
        return operations.reduce(name, x, range(3, x.ndim, 2))
    slide = Slide(tuple(a.stride for a in window), tuple(a.dilation for a in window))
    return operations.reduce(name, taps_of(x, [a.kernel for a in window], slide), range(2, x.ndim))


@functools.lru_cache(64)
def _formula(name: str, window: Window, *, counts: bool, wanted: bool) -> Formula:
    """Return the formula of a max or a mean. With `counts`, the mean leaves padding out."""
    x = leaf("input 0", (cast(int, BATCH), 1, *(axis.size for axis in window)))
    with conditions.comparing_formulas():
        y = _reduced(name, x, window)
        if counts:
            count = _reduced(name, operations.broadcast(constant(1.0), (1, *x.shape[1:])), window)
            y = elementwise("divide", y, elementwise("maximum", count, constant(1.0)))
        elif name == "sum":
            y = elementwise("multiply", y, constant(1 / math.prod(a.kernel for a in window)))
    return Formula({"output 0": y}, ("output 0",), ("input 0",) * wanted)


class Pool:
    """The maker of kernels for pooling."""

    @staticmethod
    def for_site(site: tl.Site, threads: int) -> tl.Layer | None:
        """Return a site's kernel. Only a maximum that needs a gradient records where it was."""
        layer, x = site.node.layer, site.inputs[0]
        assert isinstance(layer, MaxPool | AveragePool)
        window, is_max = layer.window(x), isinstance(layer, MaxPool)
        if is_max and site.wanted:
            return pooling.MaxPool.for_site(site, threads)
        includes = isinstance(layer, AveragePool) and layer.count_include_pad
        overhangs = any(a.padded > a.before + a.size + a.after for a in window)
        overlaps = any(a.span > _MOST_OVERLAPS * a.stride or a.dilation > 1 for a in window)
        if not is_single(site) or (includes and overhangs) or (site.wanted and overlaps):
            return None
        axes, free = {BATCH: x.shape[0] * x.shape[1]}, []
        for at, axis in enumerate(window):
            axes[count := sizes.Size.axis(f"positions {at}")] = axis.positions
            size = axis.size + (count - axis.positions) * axis.stride
            free.append(attrs.evolve(axis, size=size, positions=cast(int, count)))
        counts = not (is_max or includes)
        formula = _formula(
            "max" if is_max else "sum", tuple(free), counts=counts, wanted=bool(site.wanted)
        )
        return running(layer, NestRoutine.of(formula, site.dtype, axes, threads, by_rows=True))
