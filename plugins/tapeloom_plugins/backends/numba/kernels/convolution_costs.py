"""Choosing among the convolution kernels, by an estimate of each one's time.

Times count multiply-adds of whole vectors, so lanes that a kernel leaves empty count too. The
estimate depends on shapes alone, so a run repeats bit for bit.
"""

import math

import attrs

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.blocks.tiles import SQUARE
from tapeloom_plugins.backends.numba.kernels import convolution
from tapeloom_plugins.backends.numba.kernels.convolution import Convolution, is_pointwise
from tapeloom_plugins.backends.numba.kernels.depthwise import Depthwise
from tapeloom_plugins.backends.numba.kernels.grids import lay_out
from tapeloom_plugins.backends.numba.kernels.patches import SPAN, Patches
from tapeloom_plugins.layers.convolution import layers
from tapeloom_plugins.layers.convolution.window import Window

_STORING = 8  # A tile's start and end, in steps of its depth.
_COPYING, _TRANSPOSING, _ONE_BY_ONE = 4, 12, 3 * LANES  # For each vector that is moved.
_WINOGRAD = 14  # For each vector at a point.
_RUN = 14  # To copy one row of one channel to or from a grid.
_LEAST_CHANNELS = 16


def _vectors(count: int) -> int:
    return -(-count // LANES)


def _product(rows: float, columns: int, depth: float) -> float:
    vectors = _vectors(columns)
    return rows * (vectors + 0.4 / vectors) * (depth + _STORING)  # A narrow tile waits for loads.


def time_of(kernel: Convolution, site: tl.Site) -> float:
    """Estimate the time of a kernel's passes."""
    window, weight = kernel.original.window(site.inputs[0]), site.parameters["weight"]
    (filters, channels), taps = weight.shape[:2], math.prod(weight.shape[2:])
    samples, passes = site.inputs[0].shape[0], 3 if site.wanted else 1
    pixels, positions = (
        math.prod(each) for each in zip(*((a.size, a.positions) for a in window), strict=True)
    )
    if not isinstance(kernel, Patches):
        grid = lay_out(window)
        time = _product(filters, grid.span, channels * taps)
        if site.wanted:
            time += _product(channels, grid.span, filters * taps)
            time += _product(channels * taps, filters, grid.span)
            time += filters * _vectors(grid.span) * _TRANSPOSING
        runs = channels * len(grid.image_runs) + filters * len(grid.output_runs)
        moved = (channels * pixels + filters * positions) / LANES
        time += passes * (not is_pointwise(window)) * (runs * _RUN + moved * _COPYING)
        return float(samples * time + bool(site.wanted) * weight.size * _ONE_BY_ONE / LANES)
    rows = samples * math.prod(-(-axis.positions // kernel.tile) for axis in window)
    points, depth = (1, taps * channels) if kernel.tile == 1 else (SPAN ** len(window), channels)
    time = _product(rows, filters, depth)
    if site.wanted or isinstance(kernel.original, layers.ConvTranspose):
        time = time * bool(site.wanted) + _product(rows, depth, filters)
    time += bool(site.wanted) * _product(depth, filters, rows)
    mapped = depth // channels * _vectors(channels) + _vectors(filters)
    mapped *= 3 if channels < LANES else 1  # A load waits for the masked stores that it overlaps.
    time += passes * rows * mapped * (_COPYING if kernel.tile == 1 else _WINOGRAD)
    time += passes * depth * _vectors(filters) * (2 if kernel.tile == 1 else 3) * _TRANSPOSING
    turning = sum(
        count * plane / LANES * (_TRANSPOSING if min(count, plane) >= SQUARE else _ONE_BY_ONE)
        for count, plane in ((channels, pixels), (filters, positions))
    )
    return float(points * time + passes * samples * turning)


def _winograd_tile(window: Window, weight: tl.Spec) -> int:
    """Return the length of a patch's responses in Winograd's way, or 0 if it cannot be taken."""
    # Rounding errors and NaNs reach all of a patch. A layer that may be causal must not allow that.
    is_centred = all(a.before == a.after > 0 and a.stride == a.dilation == 1 for a in window)
    fits = (
        weight.shape[2:] in ((3,), (5,), (3, 3), (5, 5))
        and min(weight.shape[:2]) >= _LEAST_CHANNELS
    )
    return SPAN + 1 - weight.shape[2] if is_centred and fits else 0


def candidates(site: tl.Site, threads: int) -> list[Convolution]:
    """Return the kernels that can do a site's work."""
    layer = site.node.layer
    assert isinstance(layer, layers.Convolution)
    is_plain = isinstance(layer, layers.Conv)
    if is_plain and (depthwise := Depthwise.for_site(site, threads)):
        return [depthwise]
    on_grids = convolution.Conv if is_plain else convolution.ConvTranspose
    found = [on_grids.for_site(site, threads), patches := Patches.for_site(site, threads)]
    if patches and (
        tile := _winograd_tile(layer.window(site.inputs[0]), site.parameters["weight"])
    ):
        found.append(attrs.evolve(patches, tile=tile))
    return [kernel for kernel in found if kernel]


class Convolutions:
    """The maker of kernels for plain and transposed convolutions."""

    @staticmethod
    def for_site(site: tl.Site, threads: int) -> Convolution | None:
        """Return the fastest kernel for a site, if it has any."""
        return min(candidates(site, threads), key=lambda k: time_of(k, site), default=None)
