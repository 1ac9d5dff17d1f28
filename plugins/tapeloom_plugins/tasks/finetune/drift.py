"""Measuring how far a model's outputs have moved, against what its number of rows allows.

The constants were chosen on speech, image and table models: see contrib/benchmarks/few_rows.py.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.parts.copying import with_graph
from tapeloom_plugins.tasks.finetune.edits import value_named
from tapeloom_plugins.training.losses.logits import logits_of

Rows: TypeAlias = tl.Array | Sequence[tl.Array]
"""An array, or rows of different lengths."""

_MANY_ROWS = 200  # From here on, rows that have every class train freely.
_LEAST_COVERAGE = 0.4  # So any rows do from 500 on.
# The root mean square change that the fewest rows allow.
_LOGIT_CHANGE = 0.45  # Less if some classes have no row, as those can only lose.
_CHANGE_PER_DEVIATION = 0.1
_MOVING_LOGITS = 10  # Of many classes only a few move, and a mean over all would hide them.
_LARGEST_LOGIT = 1e4  # A mask's infinities have no difference.


class Drift(NamedTuple):
    """A `trainer` of a copy of a model, whose loss on the `rows` is that copy's drift."""

    trainer: tl.Trainer
    rows: tl.Batch
    row_count: int


def drift_trainer(trainer: tl.Trainer, data: tl.Batch, batch_size: int) -> Drift | None:
    """Return the drift from a trainer's present weights, or None if it needs no limit."""
    model, count = trainer.model, _count_rows(trainer.model, data)
    losses = {name: term.loss for name, term in trainer.losses.items() if term.loss.needs_target}
    trained = [n for g in trainer.groups.values() for n in g.parameters if n in model.parameters]
    is_few = 0 < count * _LEAST_COVERAGE < _MANY_ROWS
    if not (is_few and losses and trained) or _has_untrained_layer(model, trained):
        return None
    copy = _giving_logits(trainer, list(losses))
    fields = copy.predict(data.inputs, batch_size=batch_size), data.weights, data.mask
    rows = tl.Batch(data.inputs, *({k: _for(k, field) for k in losses} for field in fields))
    squares = {}
    for name, loss in losses.items():
        items = _items(rows.targets[name], rows.weights[name], rows.mask[name])
        if loss.logits:
            coverage = _coverage(_for(name, data.targets), items.shape[1])
            change = _LOGIT_CHANGE * math.sqrt(coverage * min(1, _MOVING_LOGITS / items.shape[1]))
        else:  # One row has no deviation.
            items = items[:, ~np.isnan(items).all(axis=0)]
            deviation = math.sqrt(np.nanvar(items, axis=0).mean()) or np.nanmean(abs(items)) or 1
            change, coverage = _CHANGE_PER_DEVIATION * float(deviation), 1
        if (scarcity := 1 - count * coverage / _MANY_ROWS) <= 0:
            return None
        squares[name] = tl.losses.MSE(scale=(scarcity / change) ** 2 / len(losses))
    plan = tl.Plan(train_only=trained, stop_gradient=trainer.plan.stop_gradient)
    return Drift(
        tl.Trainer(copy, squares, "sgd", plan=plan, strategy=trainer.strategy), rows, count
    )


def _for(name: str, given: Mapping[str, Rows] | Rows | None) -> Rows | None:
    """Return one name's array, from a dict by name or from an array that serves all."""
    return given.get(name) if isinstance(given, Mapping) else given


def _count_rows(model: tl.Model, data: tl.Batch) -> int:
    for source, axis in zip(model.graph.inputs, model.graph.batch_axes(), strict=True):
        if axis is not None and (given := _for(source.name, data.inputs)) is not None:
            is_listed = isinstance(given, list | tuple) and not axis  # Lengths may differ.
            return len(given) if is_listed else int(sum(np.shape(given)[axis : axis + 1]))
    return 0


def _has_untrained_layer(model: tl.Model, trained: list[str]) -> bool:
    """Whether a matrix still has its random first values, as a new head does."""
    first = tl.Model.from_graph(model.graph, seed=model.seed, dtype=model.dtype, backend="numpy")
    present = model.parameters.on_host()
    drawn = [k for k in trained if first.parameters[k].ndim > 1 and np.ptp(first.parameters[k])]
    return any(np.array_equal(first.parameters[name], present[name]) for name in drawn)


def _giving_logits(trainer: tl.Trainer, names: list[str]) -> tl.Model:
    """Return a copy of the model that gives what these losses read, and trains as it predicts."""
    graph, clip = trainer.model.graph, tl.layers.Clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    nodes = {node.name: node for node in graph.nodes}
    outputs = {name: value_named(graph, name) for name in names}
    for name, value in outputs.items():
        if squashing := trainer.losses[name].loss.logits:
            branch = logits_of(graph, value, squashing)
            outputs[name] = clipped = f"{name} > clipped"
            last = Node(clipped, clip, (branch[-1].outputs[0] if branch else value,), (clipped,))
            nodes |= {node.name: node for node in (*branch, last)}
    for name, node in nodes.items():
        if isinstance(node.layer, tl.layers.Dropout):
            nodes[name] = attrs.evolve(node, layer=tl.layers.Identity())
    parameters = tuple(attrs.evolve(each, statistic=False) for each in graph.parameters)
    graph = attrs.evolve(graph, nodes=tuple(nodes.values()), parameters=parameters, outputs=outputs)
    return with_graph(trainer.model, graph)


def _items(outputs: Rows, *weightings: Rows | None) -> tl.Array:
    """Return the outputs as (items, last axis), with NaN where they count for nothing."""
    if not isinstance(outputs, np.ndarray):
        columns = ([None] * len(outputs) if each is None else each for each in weightings)
        rows = [_items(*row) for row in zip(outputs, *columns, strict=True)]
        return np.concatenate(rows)
    counts = np.ones(outputs.shape, bool)
    for weighting in weightings:
        if weighting is not None:  # It covers leading axes.
            counts.T[...] &= np.transpose(weighting) > 0
    width = outputs.shape[-1] if outputs.ndim > 1 else 1
    return np.where(counts, outputs, np.nan).reshape(-1, width)


def _coverage(targets: Rows | None, classes: int) -> float:
    """Return the share of the classes that some row has, from class ids or probabilities."""
    values = np.concatenate([np.ravel(row) for row in ([0] if targets is None else targets)])
    if values.dtype.kind == "f" and classes > 1 and not values.size % classes:
        values = values.reshape(-1, classes).argmax(axis=1)
    return min(1, max(_LEAST_COVERAGE, len(np.unique(values)) / max(classes, 2)))
