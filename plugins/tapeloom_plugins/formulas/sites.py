"""The pass over a binding's sites that puts formulas in the place of code.

The tracer is imported only once a layer needs it, which spares other models the time.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, TypeVar

import attrs

import tapeloom as tl
from tapeloom.extend import delaying_forks
from tapeloom_plugins.formulas.contracts import (
    Recurring,
    is_forward_only,
    is_primitive,
    writes_its_gradient,
)

if TYPE_CHECKING:
    from tapeloom_plugins.formulas.formula import Formula
    from tapeloom_plugins.formulas.joining import Region
    from tapeloom_plugins.formulas.routines import Routine

_Made = TypeVar("_Made")
_MOST_BATCH_SIZES = 32


def formula_for(site: tl.Site) -> "Formula | None":
    """Return the formula to run in place of a site's own code, or None to run that code.

    Raises:
        UsageError: If the site needs a gradient, and its code cannot be traced.
    """
    layer, floats = site.node.layer, [spec.dtype.kind == "f" for spec in site.outputs]
    must = isinstance(layer, Recurring)
    is_needed = site.wanted and is_primitive(layer) and not writes_its_gradient(layer)
    is_traced = (is_needed or is_forward_only(layer)) and any(floats)
    if not must and (not is_traced or layer.is_view(site)):
        return None
    with delaying_forks():
        from tapeloom_plugins.formulas.recording import TraceError
        from tapeloom_plugins.formulas.reusing import formula_of

    try:
        return formula_of(site)
    except TraceError as error:
        if must:
            raise tl.UsageError(f"{site.node} cannot trace its step. {error.cause}") from error
        if site.wanted:
            raise tl.UsageError(f"In {site.node}, {error}") from error.__cause__
        return None


def for_every_length(make: Callable[..., _Made], site: tl.Site, *settings: Hashable) -> _Made:
    """Return `make(site, *settings)`. For a cell, reuse it: a step is the same at any length."""
    layer, memo = site.node.layer, site.memo
    if not isinstance(layer, tl.Cell) or not all(spec.size for spec in site.inputs if spec):
        return make(site, *settings)
    batch, _, features = site.inputs[0].shape
    dtypes = tuple(spec and spec.dtype for spec in site.inputs)
    key = (make, settings, id(layer), batch, features, dtypes, site.wanted)
    if key not in memo:
        if len(memo) >= _MOST_BATCH_SIZES:
            del memo[next(iter(memo))]
        memo[key] = make(site, *settings), layer  # While the layer lives, its id is its own.
    made: _Made = memo[key][0]
    return made


def _can_join(site: tl.Site, needed: set[str]) -> bool:
    layer, node = site.node.layer, site.node
    if not isinstance(layer, tl.Layer) or isinstance(layer, tl.Cell | tl.Loss | Recurring):
        return False
    if node.parameters or site.state or layer.stochastic or len(site.outputs) > 1:
        return False
    output = site.outputs[0].dtype.kind
    return (
        (
            is_primitive(layer)
            or is_forward_only(layer)
            or (layer.is_view(site) and not layer.constant_inputs)
        )
        and output in "fb"
        and all(spec.size for spec in (*site.inputs, *site.outputs) if spec)
        and (output == "b" or site.wanted == needed.intersection(node.reads()))  # None stops here.
    )


def regions_of(sites: Sequence[tl.Site], outputs: Collection[str]) -> list[list[tl.Site]]:
    """Return the sets of neighbouring sites that can be one formula, each in running order."""
    needed = {name for site in sites for name in site.wanted}
    # Where each value is read: by the last site of a region, or by None for anything else.
    readers = collections.defaultdict[str, set[tl.Site | None]](set, {k: {None} for k in outputs})
    regions: dict[tl.Site, list[tl.Site]] = {}
    for site in reversed(sites):
        last, (name, *_) = None, site.node.outputs
        if _can_join(site, needed):
            last = next(iter(readers[name])) if len(readers[name]) == 1 else None
            if (
                last is None
                and site.outputs[0].dtype.kind == "f"
                and not site.node.layer.is_view(site)
            ):
                last = site
        if last is not None:
            regions.setdefault(last, []).append(site)
        for read in site.node.reads():
            readers[read].add(last)
    working = {
        last: sum(not s.node.layer.is_view(s) for s in each) for last, each in regions.items()
    }
    return [each[::-1] for last, each in regions.items() if working[last] > 1]


def with_regions(
    sites: Sequence[tl.Site],
    regions: Collection[Sequence[tl.Site]],
    runner: "Callable[[Region], Routine | None]",
) -> list[tl.Site]:
    """Return the sites, with each region that `runner` gives a routine for as one."""
    if not regions:
        return list(sites)
    with delaying_forks():
        from tapeloom_plugins.formulas.joining import joined

    changes = joined(regions, runner)
    return [new for site in sites if (new := changes.get(site.node.outputs[0], site))]


def on_arrays(region: "Region") -> "Routine":
    """Return a region's routine on the array module."""
    from tapeloom_plugins.formulas.calls import precision_of
    from tapeloom_plugins.formulas.routines import ArrayRoutine

    return ArrayRoutine(region.formula, precision_of(region.sites[-1]))


def _derived_layer(site: tl.Site) -> tl.Layer | None:
    if (formula := formula_for(site)) is None:
        return None
    with delaying_forks():
        from tapeloom_plugins.formulas.calls import precision_of
        from tapeloom_plugins.formulas.cells import derived_cell
        from tapeloom_plugins.formulas.derived import derived
        from tapeloom_plugins.formulas.routines import ArrayRoutine

    if isinstance(layer := site.node.layer, tl.Cell):
        return derived_cell(layer, site, formula, precision_of(site))
    return derived(layer, formula, ArrayRoutine(formula, precision_of(site)))


def derive_sites(sites: list[tl.Site], outputs: Collection[str], *, join: bool) -> list[tl.Site]:
    """Return the sites, with formulas for forward-only layers and, if `join`, for neighbours."""
    sites = with_regions(sites, regions_of(sites, outputs) if join else (), on_arrays)
    layers = (for_every_length(_derived_layer, site) for site in sites)
    return [
        site if layer is None else attrs.evolve(site, node=attrs.evolve(site.node, layer=layer))
        for site, layer in zip(sites, layers, strict=True)
    ]
