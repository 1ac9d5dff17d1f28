"""Giving each site, which is a node at concrete shapes, its kernel.

A kernel comes from `tapeloom_kernels` or, for a layer that gives only its forward pass, from
compiling that.
"""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import registry
from tapeloom_plugins.backends.numba.backend import NO_KERNEL
from tapeloom_plugins.backends.numba.fusion import fuse
from tapeloom_plugins.backends.numba.kernels.base import Kernel, is_single
from tapeloom_plugins.backends.numba.moves import compose_moves
from tapeloom_plugins.backends.numba.stretches import narrow_network
from tapeloom_plugins.backends.numpy.notice import note_python_loops
from tapeloom_plugins.formulas.contracts import Recurring, is_built_in, is_forward_only
from tapeloom_plugins.formulas.replacing import Replacement
from tapeloom_plugins.formulas.sites import for_every_length, regions_of, with_regions
from tapeloom_plugins.per_class import find_for_class

if TYPE_CHECKING:
    from tapeloom_plugins.formulas.joining import Region
    from tapeloom_plugins.formulas.routines import Routine

_Maker: TypeAlias = Callable[[tl.Site, int], tl.Layer | None]
_NARROW = 16
_USUAL_BATCH = 61  # A prime, which the other sizes in a step are unlikely to share.
_NOT_SINGLE = "kernels take only float32 arrays that are not empty"


def tune(
    sites: list[tl.Site], outputs: Collection[str], threads: int, *, mixed: bool
) -> list[tl.Site]:
    """Swap in a kernel wherever one fits, and fuse the sites that run faster as one."""
    if any(map(_may_be_in_a_stretch, sites)) or narrow_network(sites):
        from tapeloom_plugins.backends.numba.stretches.finding import with_stretches

        sites = with_stretches(sites, outputs, threads, functools.partial(_has_kernel, threads))
    sites = compose_moves(sites, outputs)
    classes = {type(site.node.layer): site.memo for site in sites}
    for cls, memo in classes.items():
        if (_find_maker, cls) not in memo:
            memo[_find_maker, cls] = _find_maker(cls)
    makers = {cls: memo[_find_maker, cls] for cls, memo in classes.items()}
    plain = {site.node.outputs[0]: site for site in sites}
    sites = fuse([_with_kernel(s, makers[type(s.node.layer)], threads) for s in sites], outputs)
    # Fusion has had first choice. What it left as it was may share a formula with its neighbours.
    unfused = [_unless_fused(site, plain.get(site.node.outputs[0], site)) for site in sites]
    sites = with_regions(sites, regions_of(unfused, outputs), functools.partial(_joined, threads))
    sites = [_compiled(site, threads) for site in sites]
    note_python_loops([site for site in sites if NO_KERNEL in site.memo], _why_on_numpy)
    return list(map(_in_mixed_precision, sites)) if mixed else sites


def _why_on_numpy(site: tl.Site) -> str:
    if not is_forward_only(site.node.layer):
        return "it has a backward pass of its own. Leave that out, and it is derived and compiled"
    reason = site.memo[NO_KERNEL].rstrip(".")
    return f"{reason}. Change that, or pass backend='numpy' to accept it"


def _may_be_in_a_stretch(site: tl.Site) -> bool:
    layer = site.node.layer
    return isinstance(layer, tl.Cell | Recurring | tl.Loss) or site.dtype == "float64"


def _has_kernel(threads: int, site: tl.Site) -> bool:
    """Whether a site is a plugin's with a kernel, or a cell that fills the lanes with its units."""
    layer = site.node.layer
    if not is_built_in(type(layer)) and _find_maker(type(layer)):
        return True
    if not (isinstance(layer, tl.Cell) and layer.units > _NARROW and is_forward_only(layer)):
        return False
    from tapeloom_plugins.backends.numba.kernels.cells import suits_units_in_lanes

    if suits_units_in_lanes not in site.memo:  # Either answer is right, so one serves all sizes.
        site.memo[suits_units_in_lanes] = suits_units_in_lanes(site)
    return site.memo[suits_units_in_lanes] and _compiled(site, threads) is not site


def _unless_fused(site: tl.Site, plain: tl.Site) -> tl.Site:
    layer = site.node.layer
    return plain if isinstance(layer, Kernel) and layer.original is plain.node.layer else site


def _joined(threads: int, region: "Region") -> "Routine | None":
    from tapeloom_plugins.backends.numba.kernels.traced import routine_for

    return routine_for(region, threads)


def _in_mixed_precision(site: tl.Site) -> tl.Site:
    from tapeloom_plugins.backends.numba.blocks.mixed_products import MIXED

    if not isinstance(site.node.layer, Kernel):
        return site
    kernel = attrs.evolve(site.node.layer, mixed=MIXED)
    return attrs.evolve(site, node=attrs.evolve(site.node, layer=kernel))


def _find_maker(cls: type[tl.Layer]) -> _Maker | None:
    if issubclass(cls, Replacement):  # Looking for it would import every plugin.
        return None
    try:
        entry = registry.identify("losses" if issubclass(cls, tl.Loss) else "layers", cls)
    except tl.PluginError:  # A layer need not be registered to run.
        return None
    maker: _Maker | None = find_for_class("kernels", entry.provider, entry.name)
    return maker


def _with_kernel(site: tl.Site, maker: _Maker | None, threads: int) -> tl.Site:
    layer = site.node.layer
    if isinstance(layer, Replacement | Recurring):
        return site
    if isinstance(layer, tl.Cell) and (layer.adaptive_depth or layer.by_role(site.inputs).resets):
        maker = None  # A plugin's kernel has its own loop over time, which may not know of these.
    kernel = None if maker is None else maker(site, threads)
    if kernel is None:
        reason = "its kernel does not take these settings" if maker else "its layer has no kernel"
        site.memo[NO_KERNEL] = reason if is_single(site) else _NOT_SINGLE
        return _compiled(site, threads) if isinstance(layer, tl.Cell) else site
    if not isinstance(kernel, tl.Layer):
        raise tl.PluginError(
            f"{site.node} needs its function in tapeloom_kernels to return a tl.Layer or None, "
            f"but got {kernel!r}. Repair that plugin, or use backend='numpy'."
        )
    return _running(kernel, site)


def _compiled(site: tl.Site, threads: int) -> tl.Site:
    """Return a forward-only site with its compiled formula, if it can have one."""
    if not is_forward_only(site.node.layer):
        return site
    from tapeloom_plugins.backends.numba.kernels.traced import kernel_for

    kernel = for_every_length(kernel_for, _at_the_usual_batch(site), threads)
    return site if kernel is None else _running(kernel, site)


def _at_the_usual_batch(site: tl.Site) -> tl.Site:
    """Return a cell's site at one batch size, if the code for a row is the same at them all."""
    if not isinstance(site.node.layer, tl.Cell) or site.inputs[0].shape[0] < 2:
        return site
    from tapeloom_plugins.backends.numba.nests.independence import keeps_rows_apart
    from tapeloom_plugins.formulas.reusing import step_at_any_batch

    x, *others = site.inputs
    if (key := (keeps_rows_apart, x.shape[2:])) not in site.memo:
        traced = step_at_any_batch(site)
        site.memo[key] = traced and keeps_rows_apart([*traced[0].values()], traced[1])
    usual = x.with_shape(_USUAL_BATCH, *x.shape[1:])
    return attrs.evolve(site, inputs=(usual, *others)) if site.memo[key] else site


def _running(kernel: tl.Layer, site: tl.Site) -> tl.Site:
    site.memo.pop(NO_KERNEL, None)
    return attrs.evolve(site, node=attrs.evolve(site.node, layer=kernel))
