"""Fusion: running two neighbouring sites as one kernel, so that less passes through memory.

A pair qualifies only if the second site is the only reader of the first one's output. Each rule
returns the sites that take the first one's place and those that take the second's, or None.
"""

import collections
from collections.abc import Collection
from typing import Any, TypeAlias, cast

import attrs

import tapeloom as tl
from tapeloom.extend import Use
from tapeloom_plugins.backends.numba.kernels.base import Kernel
from tapeloom_plugins.backends.numba.kernels.dense import Activation, Dense
from tapeloom_plugins.backends.numba.kernels.embedding import CheckedIds
from tapeloom_plugins.layers.basic import embedding
from tapeloom_plugins.layers.basic.joining import Add

_Fused: TypeAlias = tuple[list[tl.Site], list[tl.Site]]


def fuse(sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
    """Return the sites, with each pair that a rule takes fused. The result may fuse again."""
    readers = collections.Counter(
        [*outputs, *(name for site in sites for name in site.node.reads())]
    )
    places = [[site] for site in sites]
    makers: dict[str | None, list[tl.Site]] = {}
    for second, place in zip(sites, places, strict=True):
        makers[second.node.outputs[0]] = place
        for position, link in enumerate(second.node.inputs):
            if link not in makers or readers[str(link)] > 1:
                continue
            (first,) = earlier = makers[link]
            # A gradient that is stopped between the two must not start to flow.
            if bool(first.wanted) != (link in second.wanted):
                continue
            fused = _dense_then_bias(first, second, position)
            if not position:
                fused = fused or _lookup_then_cell(first, second) or _absorbed(first, second)
            if fused:
                earlier[:], place[:] = fused
                makers[second.node.outputs[0]] = place or earlier
                break
    return [site for place in places for site in place]


def _original(site: tl.Site) -> Any:
    return site.node.layer.original if isinstance(site.node.layer, Kernel) else None


def _lookup_then_cell(first: tl.Site, second: tl.Site) -> _Fused | None:
    lookup, cell = _original(first), _original(second)
    if type(lookup) is not embedding.Embedding or not isinstance(cell, tl.Cell):
        return None
    ids, kernel = first.inputs[0], cast(Any, second.node.layer)
    if (
        kernel.compiled.reads_input
        or lookup.vocabulary >= ids.size
        or (second.training and cell.noise)
    ):
        return None
    if not first.wanted and first.node.parameters["weight"].name in second.wanted:
        return None  # The cell shares the table, whose gradient is stopped only at the lookup.
    checker = attrs.evolve(first.node, layer=CheckedIds(lookup, 1), parameters={})
    node = attrs.evolve(
        second.node,
        inputs=(first.node.inputs[0], *second.node.inputs[1:]),
        parameters={**second.node.parameters, "embedding": first.node.parameters["weight"]},
    )
    fused = attrs.evolve(
        second,
        node=node,
        inputs=(ids, *second.inputs[1:]),
        parameters={**second.parameters, "embedding": first.parameters["weight"]},
        wanted=second.wanted | first.wanted,
    )
    return [tl.Site(checker, first.inputs, (first.outputs[0].with_shape(0),))], [fused]


def _absorbed(first: tl.Site, second: tl.Site) -> _Fused | None:
    """Let the first kernel do the second site's work too, if it offers to."""
    kernel, following = first.node.layer, second.node.layer
    if not isinstance(kernel, Kernel):
        return None
    if isinstance(following, Activation):
        layer = kernel.followed_by(following.function, first)
    else:
        layer = kernel.absorbing(following, first)
    if layer is None:
        return None
    node = attrs.evolve(first.node, layer=layer, outputs=second.node.outputs)
    return [attrs.evolve(first, node=node, outputs=second.outputs)], []


def _dense_then_bias(first: tl.Site, second: tl.Site, position: int) -> _Fused | None:
    """Fuse a product and the addition of a row, which is how exporters write most Dense layers."""
    kernel = first.node.layer
    if not isinstance(kernel, Dense) or type(_original(second)) is not Add:
        return None
    dense, name, bias = (
        kernel.original,
        second.node.inputs[1 - position],
        second.inputs[1 - position],
    )
    if dense.bias or dense.activation or len(second.inputs) > 2 or bias.shape != (dense.units,):
        return None
    if name in first.node.reads():  # Its gradient may be wanted from only one of the two.
        return None
    node = attrs.evolve(
        first.node,
        layer=attrs.evolve(kernel, original=attrs.evolve(dense, bias=True)),
        outputs=second.node.outputs,
        parameters={**first.node.parameters, "bias": Use(str(name))},
    )
    wanted = first.wanted | second.wanted & {name}
    parameters = {**first.parameters, "bias": bias}
    return [], [attrs.evolve(first, node=node, parameters=parameters, wanted=wanted)]
