"""Fusion: running two neighbouring sites as one kernel, so that less passes through memory.

A pair qualifies only if the second site is the only reader of the first one's output. Each rule
returns the sites that take the first one's place and those that take the second's, or None.
"""

import collections
from collections.abc import Collection
from typing import Any, cast

import attrs

import tapeloom as tl
from tapeloom_plugins.backends.numba.kernels.base import Kernel
from tapeloom_plugins.backends.numba.kernels.embedding import CheckedIds
from tapeloom_plugins.layers.basic import activation, embedding
from tapeloom_plugins.layers.normalization.batch_norm import BatchNorm


def fuse(sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
    """Return the sites, with embedding-then-cell and batch-norm-then-activation pairs fused."""
    readers = collections.Counter(
        [*outputs, *(name for site in sites for name in site.node.reads())]
    )
    makers = {site.node.outputs[0]: index for index, site in enumerate(sites)}
    places = [[site] for site in sites]
    for index, second in enumerate(sites):
        link = second.node.inputs[0] if second.node.inputs else None
        if link in makers and readers[link] == 1 and places[makers[link]] == [sites[makers[link]]]:
            first = sites[makers[link]]
            # A gradient that is stopped between the two must not start to flow.
            if bool(first.wanted) == (link in second.wanted):
                fused = _lookup_then_cell(first, second) or _norm_then_activation(first, second)
                places[makers[link]], places[index] = fused or ([first], [second])
    return [site for place in places for site in place]


def _original(site: tl.Site) -> Any:
    return site.node.layer.original if isinstance(site.node.layer, Kernel) else None


def _lookup_then_cell(
    first: tl.Site, second: tl.Site
) -> tuple[list[tl.Site], list[tl.Site]] | None:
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


def _norm_then_activation(
    first: tl.Site, second: tl.Site
) -> tuple[list[tl.Site], list[tl.Site]] | None:
    following = _original(second)
    if not isinstance(_original(first), BatchNorm) or not isinstance(
        following, activation.Activation
    ):
        return None
    kernel: Any = first.node.layer
    layer = attrs.evolve(kernel, function=following.function)
    return [
        attrs.evolve(first, node=attrs.evolve(first.node, layer=layer, outputs=second.node.outputs))
    ], []
