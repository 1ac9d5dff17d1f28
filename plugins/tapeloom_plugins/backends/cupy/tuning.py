"""Spending fewer launches on the layers that make the most of them."""

import attrs

import tapeloom as tl
from tapeloom_plugins.backends.cupy.replay import replaying
from tapeloom_plugins.formulas.replacing import overriding
from tapeloom_plugins.formulas.sites import derive_sites
from tapeloom_plugins.layers.convolution.layers import Convolution

_CHUNK_ELEMENTS = 1 << 24  # Enough of a convolution's windows to keep a GPU busy.


def tuned(site: tl.Site) -> tl.Site:
    """Return the site as it runs on a GPU."""
    layer = site.node.layer
    if isinstance(layer, Convolution):
        layer = overriding(layer, _chunk_elements=_CHUNK_ELEMENTS)
    elif isinstance(layer, tl.Cell) and _launches_are_fixed(layer, site):
        (derived,) = derive_sites([site], (), join=False)
        if derived is not site:  # A step that is not traced runs as written in every pass.
            layer = replaying(derived.node.layer)
    return attrs.evolve(site, node=attrs.evolve(site.node, layer=layer))


def _launches_are_fixed(cell: tl.Cell, site: tl.Site) -> bool:
    is_noisy, stops_early = site.training and cell.noise, site.wanted and cell.vanishing_threshold
    return cell.driver == "bptt" and not is_noisy and not stops_early
