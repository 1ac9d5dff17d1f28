"""One formula for neighbouring nodes, so that they are rewritten and compiled together.

A *region* is a node together with the earlier ones whose results nothing else reads. It has one
output, and runs where its last node stood.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import attrs

import tapeloom as tl
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.calls import applied, precision_of
from tapeloom_plugins.formulas.contracts import is_forward_only
from tapeloom_plugins.formulas.derived import running
from tapeloom_plugins.formulas.expressions import Expression, constant, leaf
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import TraceError, explaining
from tapeloom_plugins.formulas.reusing import formula_of
from tapeloom_plugins.formulas.routines import Routine
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.formulas.tracer import as_dtype

_LARGEST_COUNT = 8  # A larger whole number may be a length, and each one would be compiled anew.


class Region(NamedTuple):
    """Neighbouring sites, and their formula from `inputs`, which they read from outside."""

    sites: Sequence[tl.Site]
    inputs: dict[str, tl.Spec]
    formula: Formula

    @property
    def may_overflow(self) -> bool:
        """Whether the sites hold an exponential under a quotient or logarithm, when run alone."""
        kinds = {type(site.node.layer) for site in self.sites}
        below = {tl.layers.Divide, tl.layers.Reciprocal, tl.layers.Log, tl.layers.Log1p}
        return tl.layers.Exp in kinds and not kinds.isdisjoint(below)


Runner: TypeAlias = Callable[[Region], Routine | None]
"""Gives a region's routine, or None to leave its sites to run one by one."""


def joined(regions: Collection[Sequence[tl.Site]], runner: Runner) -> dict[str, tl.Site | None]:
    """Return, by the name of each output, the site that now gives it, or None if none does."""
    changes: dict[str, tl.Site | None] = {}
    for sites in regions:
        try:
            region = _region(sites)
        except TraceError:  # By itself, the layer at fault either runs as written or says why not.
            continue
        if (routine := runner(region)) is None:
            continue
        last, names = sites[-1], tuple(region.inputs)
        node = attrs.evolve(last.node, layer=running(last.node.layer, routine), inputs=names)
        wanted = frozenset(names).intersection(name for site in sites for name in site.wanted)
        last.memo.clear()  # What was noted of the last node alone no longer holds.
        changes |= {site.node.outputs[0]: None for site in sites}
        changes[node.outputs[0]] = attrs.evolve(
            last, node=node, inputs=tuple(region.inputs.values()), wanted=wanted
        )
    return changes


def _region(sites: Sequence[tl.Site]) -> Region:
    values: dict[str, Expression] = {}
    inputs: dict[str, tl.Spec] = {}

    def value(name: str, spec: tl.Spec) -> Expression:
        if name not in values and spec.value is not None and spec.size == 1:
            number = spec.value.item()
            if abs(number) <= _LARGEST_COUNT or not float(number).is_integer():
                values[name] = operations.broadcast(
                    constant(number, as_dtype(spec.dtype)), spec.shape
                )
        if name not in values:
            values[name] = leaf(f"input {len(inputs)}", spec.shape, as_dtype(spec.dtype))
            inputs[name] = spec
        return values[name]

    with explaining(type(sites[-1].node.layer).forward, precision_of(sites[-1])):
        for site in sites:
            layer, pairs = (
                site.node.layer,
                enumerate(zip(site.node.inputs, site.inputs, strict=True)),
            )
            given = [
                value(name, spec) if name and at not in layer.value_inputs else None
                for at, (name, spec) in pairs
            ]
            if is_forward_only(layer) and not layer.is_view(site):
                own = formula_of(site)
                leaves = {own.leaves.get(f"input {at}"): each for at, each in enumerate(given)}
                result = specialise(own.outputs, {}, {k: v for k, v in leaves.items() if k and v})
                values[site.node.outputs[0]] = result["output 0"]
            else:
                values[site.node.outputs[0]] = applied(site, given)
    wanted = {name for site in sites for name in site.wanted}
    names = tuple(f"input {at}" for at, name in enumerate(inputs) if name in wanted)
    return Region(
        sites,
        inputs,
        Formula({"output 0": values[sites[-1].node.outputs[0]]}, ("output 0",), names),
    )
