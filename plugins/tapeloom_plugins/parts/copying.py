"""A model like another, on a graph of its own."""

import copy
from collections.abc import Mapping

import tapeloom as tl
from tapeloom.extend import Graph


def with_graph(
    model: tl.Model,
    graph: Graph,
    weights: Mapping[str, tl.Array] | None = None,
    *,
    metadata: bool = True,
) -> tl.Model:
    """Return a model like `model` on another graph, with its weights unless others are given."""
    edited = tl.Model.from_graph(
        graph,
        model.parameters.on_host() if weights is None else weights,
        seed=model.seed,
        dtype=model.dtype,
        backend=model.backend.name,
        threads=model.backend.asked_threads,
        precision=model.precision,
    )
    edited.metadata = copy.deepcopy(model.metadata) if metadata else {}
    return edited
