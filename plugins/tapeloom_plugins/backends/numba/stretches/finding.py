"""Where each stretch begins and ends."""

import collections
from collections.abc import Callable, Collection, Sequence

import numpy as np

import tapeloom as tl
from tapeloom.extend import conditions
from tapeloom_plugins.backends.numba.backend import NO_KERNEL
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.stretches import narrow_network
from tapeloom_plugins.backends.numba.stretches.stretch import Stretch, is_recurrent
from tapeloom_plugins.formulas.contracts import (
    Recurring,
    can_be_traced,
    is_forward_only,
    runs_on_our_driver,
)
from tapeloom_plugins.formulas.reusing import BATCH, TIME
from tapeloom_plugins.layers.control.body import Nesting
from tapeloom_plugins.layers.shapes.indexing import ScatterND

_OWN_KERNELS = (tl.layers.Embedding, tl.layers.MultiHeadAttention, tl.layers.BatchNorm, Nesting)
_NARROW = 16
_SMALL_LOSS = 2**14
_MOST_SITES = 5000  # More come from a loop that is written out, and would take long to compile.


def _can_join(site: tl.Site) -> bool:
    """Whether a site may be part of a stretch, as far as its layer and its mode show."""
    layer, specs = site.node.layer, (*site.inputs, *site.outputs)
    if not isinstance(layer, tl.Layer) or not all(spec.size for spec in specs if spec):
        return False
    if site.updating or any(use.gradient_scale != 1 for use in site.node.parameters.values()):
        return False
    if isinstance(layer, tl.Cell):  # Its noise is drawn with the batch on another axis.
        is_plain = not (layer.vanishing_threshold or (layer.noise and site.training))
        return is_plain and is_forward_only(layer) and runs_on_our_driver(layer)
    if type(layer) is tl.losses.CrossEntropy:
        # Its kernel fills the lanes with classes, and knows that a masked id may be anything.
        is_narrow = site.dtype == np.float64 or site.inputs[0].shape[-1] <= _NARROW
        return is_narrow and site.inputs[1].dtype.kind == "i" and not any(site.inputs[2:])
    if isinstance(layer, tl.Loss):
        return is_forward_only(layer) and type(layer).weigh is tl.Loss.weigh
    if type(layer) is ScatterND and site.dtype == np.float32 and site.inputs[1].value is not None:
        return False  # As a move, it copies whole runs. A nest would look up each element's place.
    is_ours = not isinstance(layer, _OWN_KERNELS) and not (layer.padding_inputs and site.state)
    return isinstance(layer, Recurring) or (
        layer.differentiable and can_be_traced(layer) and is_ours
    )


def _is_small_loss(site: tl.Site) -> bool:
    """Whether a site is a loss in training whose calls of NumPy would cost more than its work."""
    layer = site.node.layer
    has_kernel = type(layer) is tl.losses.CrossEntropy and site.dtype == np.float32
    is_loss = isinstance(layer, tl.Loss) and bool(site.wanted) and not has_kernel
    return is_loss and site.inputs[0].size <= _SMALL_LOSS


def with_stretches(
    sites: Sequence[tl.Site],
    outputs: Collection[str],
    threads: int,
    taken: Callable[[tl.Site], bool],
) -> list[tl.Site]:
    """Return the sites with each stretch as one. Those that are `taken` keep their kernels."""
    # What a stretch is compiled for, and with the rows in the lanes.
    anchors = [site for site in sites if is_recurrent(site)] or narrow_network(sites)
    anchors = [site for site in anchors if _can_join(site) and not taken(site)]
    first = next(
        (s for s in (*anchors, *sites) if s.inputs and s.node.inputs[0] not in s.shared), None
    )
    lone = [s for s in sites if _is_small_loss(s) and _can_join(s) and not taken(s)]
    if first is None or len(sites) > _MOST_SITES:
        return list(sites)
    if not (is_joining := bool(anchors) or first.dtype == np.float64) and not lone:
        return list(sites)
    shared, needed = set(first.shared), {name for site in sites for name in site.wanted}
    for site in sites:
        if shared.issuperset(
            k for k, s in zip(site.node.inputs, site.inputs, strict=True) if k and s.value is None
        ):
            shared.update(site.node.outputs)

    readers = collections.Counter([*outputs, *(k for site in sites for k in site.node.reads())])

    def new(site: tl.Site | None) -> Stretch:
        shape = () if site is None else site.inputs[0].shape[: 2 if is_recurrent(site) else -1]
        axes = {axis: size for axis, size in zip((BATCH, TIME), shape, strict=False) if size > 1}
        return Stretch(axes, first.dtype, shared, needed)

    def compiled(stretch: Stretch, *, by_rows: bool) -> list[tl.Site]:
        inside = collections.Counter(name for site in stretch.sites for name in site.node.reads())
        read = {k for site in stretch.sites for k in site.node.outputs if readers[k] > inside[k]}
        read = read or set(stretch.sites[-1].node.outputs)
        try:
            return [stretch.joined(read, threads, by_rows=by_rows)]
        except UncompilableError as reason:
            for site in stretch.sites:
                site.memo[NO_KERNEL] = str(reason)
            return []

    def alone(site: tl.Site) -> list[tl.Site]:
        for like, by_rows in (site, True), (site, False), (None, False):
            if (stretch := new(like)).add(site) and (found := compiled(stretch, by_rows=by_rows)):
                return found
        return [site]

    def closed(stretch: Stretch) -> list[tl.Site]:
        own = [site for site in stretch.sites if site in anchors]
        is_worth = own or (stretch.precision == np.float64 and stretch.inputs)
        found = compiled(stretch, by_rows=bool(own)) if is_worth else []
        return found or [
            new for s in stretch.sites for new in (alone(s) if s in (*own, *lone) else [s])
        ]

    done, stretch = list[tl.Site](), new(first)
    with conditions.comparing_formulas():
        if not is_joining:
            return [new for site in sites for new in (alone(site) if site in lone else [site])]
        for site in sites:
            is_free = _can_join(site) and not taken(site)
            if is_free and stretch.add(site):
                continue
            # A site that reads nothing of the stretch runs before it, unless that reorders noise.
            if stretch.reads_from(site) or (site.node.layer.stochastic and stretch.draws):
                done, stretch = done + closed(stretch), new(first)
                if is_free and stretch.add(site):
                    continue
            done += alone(site) if site in anchors else [site]
        return done + closed(stretch)
