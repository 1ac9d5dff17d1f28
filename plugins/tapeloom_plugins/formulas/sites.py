"""Finding the forward-only layers of a pass, and putting their formulas in their place.

The tracer is imported only once a layer needs it, which spares other models the time.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import attrs

import tapeloom as tl
from tapeloom.extend import delaying_forks

if TYPE_CHECKING:
    from tapeloom_plugins.formulas.formula import Formula
    from tapeloom_plugins.formulas.routines import Routine

_Made = TypeVar("_Made")
_MOST_BATCH_SIZES = 32


class _Contract(NamedTuple):
    """A base class, and the names of its methods.

    Attributes:
        base: The class.
        forward: The method that is traced.
        backward: The method that is derived.
        others: Further methods that a class overrides only if it runs its own backward pass.
    """

    base: type[tl.Layer]
    forward: str
    backward: str
    others: tuple[str, ...] = ()


_CONTRACTS = (
    _Contract(tl.Cell, "step", "step_backward"),
    _Contract(tl.Loss, "measure", "differentiate", ("forward", "backward", "prepare")),
    _Contract(tl.Layer, "forward", "backward", ("prepare",)),
)


def _contract_of(layer: tl.Layer) -> _Contract:
    return next(contract for contract in _CONTRACTS if isinstance(layer, contract.base))


def is_forward_only(layer: object) -> bool:
    """Whether a layer, loss or cell leaves its backward pass to be derived."""
    if not isinstance(layer, tl.Layer):  # A backend's own stand-in.
        return False
    cls, contract = type(layer), _contract_of(layer)
    is_by_hand = any(
        getattr(cls, name) is not getattr(contract.base, name)
        for name in (contract.backward, *contract.others)
    )
    # A derived layer comes from `overriding`, whose classes hold None for each replaced method.
    is_derived_already = cls.scratch is None
    return layer.differentiable and not is_derived_already and not is_by_hand


def formula_for(site: tl.Site) -> "Formula | None":
    """Return the formula to run in place of a site's own code, or None to run that code.

    Raises:
        UsageError: If the site needs a gradient, and its code cannot be traced.
    """
    layer, floats = site.node.layer, [spec.dtype.kind == "f" for spec in site.outputs]
    if not is_forward_only(layer) or not any(floats) or layer.is_view(site):
        return None
    with delaying_forks():
        from tapeloom_plugins.formulas import calls, inherited, purity, recording, tracing

    is_plain = not isinstance(layer, tl.Cell | tl.Loss)
    if is_plain and not site.wanted and not purity.is_self_contained(layer):
        return None

    precision = calls.precision_of(site)
    dtypes = {spec.dtype.name for spec in (*site.inputs[:1], *site.outputs) if spec}
    if not site.wanted and not dtypes <= {precision.name, "int64", "bool"}:
        return None  # A formula would not wrap round or round off as a narrower type does.

    def trace(owner: Any = None) -> "Formula":
        if isinstance(layer, tl.Cell):
            return tracing.trace_step(layer, site.inputs[0], precision, owner)
        if isinstance(layer, tl.Loss):
            return tracing.trace_loss(layer, site, owner)
        return tracing.trace_layer(layer, site, owner)

    try:
        return trace()
    except recording.TraceError as error:
        if site.wanted:
            # Its own code can still run, if a base class's method gives it a backward pass.
            contract = _contract_of(layer)
            try:
                inherited.traced_from_bases(layer, contract.forward, contract.backward, trace)
            except recording.TraceError:
                raise tl.UsageError(f"In {site.node}, {error}") from error.__cause__
        return None


def with_routine(site: tl.Site, formula: "Formula", routine: "Routine") -> tl.Layer:
    """Return the layer that runs `routine` in place of a site's layer or loss."""
    with delaying_forks():
        from tapeloom_plugins.formulas.layers import derived_layer, derived_loss

    layer = site.node.layer
    if isinstance(layer, tl.Loss):
        return derived_loss(layer, formula, routine)
    return derived_layer(layer, routine)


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


def _derived(site: tl.Site) -> tl.Site:
    layer = for_every_length(_derived_layer, site)
    return site if layer is None else attrs.evolve(site, node=attrs.evolve(site.node, layer=layer))


def _derived_layer(site: tl.Site) -> tl.Layer | None:
    if (formula := formula_for(site)) is None:
        return None
    with delaying_forks():
        from tapeloom_plugins.formulas.calls import precision_of
        from tapeloom_plugins.formulas.cells import derived_cell
        from tapeloom_plugins.formulas.routines import ArrayRoutine

    if isinstance(cell := site.node.layer, tl.Cell):
        return derived_cell(cell, site, formula, precision_of(site))
    return with_routine(site, formula, ArrayRoutine(formula, precision_of(site)))


def derive_sites(sites: list[tl.Site]) -> list[tl.Site]:
    """Return the sites, with each forward-only layer replaced by one that runs its formula."""
    return list(map(_derived, sites))
