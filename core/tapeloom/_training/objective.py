"""A model's graph extended by its losses, and how a batch feeds it."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import attrs
import numpy as np

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.names import Names
from tapeloom._base.settings import NonNegative, checked
from tapeloom._contracts.loss import Loss
from tapeloom._contracts.metric import Metric
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch, count_rows, take_rows
from tapeloom._graph.call import Array, Shape
from tapeloom._graph.graph import Graph, as_array, by_name
from tapeloom._graph.node import Node
from tapeloom._graph.tensors import Input
from tapeloom._plugins.registry import registry
from tapeloom._plugins.services import service
from tapeloom._training.loss_nodes import (
    LogitsOf,
    WiredLoss,
    ends_in_free_axis,
    loss_nodes,
    resolve_loss,
)

Metrics: TypeAlias = Sequence[Metric | str] | Mapping[str, Sequence[Metric | str]]

Totals: TypeAlias = list[Any]
"""Σ weight·value and then Σ weight, for each loss and then for each metric.

They add up over samples, batches and ranks. A metric with `bins` has an array for its first sum.
"""
_FEEDS = ("target", "weights", "mask")


def added(earlier: Totals, totals: Totals) -> Totals:
    """Return the sum of two sets of totals. The `earlier` one may be empty."""
    return list(map(operator.add, earlier, totals)) if earlier else totals


@attrs.define
class BatchResult:
    """What a batch gave. Its gradients and new statistics are in the runner's buffers.

    Attributes:
        loss: The figure that is minimised.
        totals: The losses and metrics, over all ranks.
        carried: The recurrent state for the next batch, or None if this batch carries none.
        square_norm: The gradient's, once it has been found finite.
    """

    loss: float
    totals: Totals
    carried: dict[str, Array] | None = None
    square_norm: float = 0.0


@attrs.define
class Shard:
    """Rows of a batch that run together: by default, all of those that one rank works on.

    Attributes:
        arrays: This rank's rows of each input of the objective.
        rows: Where those rows lie in the batch.
        batch_size: The number of rows on all ranks. It is counted only if it is needed: when
            the batch selects rows, carries state or is split between ranks.
        numbers: The rows' numbers in the data, if they were counted.
    """

    arrays: list[Any]
    rows: slice = slice(None)
    batch_size: int = 0
    numbers: Sequence[int] = ()

    def renumbered(self, error: UsageError) -> UsageError:
        """Return a layer's error, with each row that it names numbered as in the data."""
        rows = {f"row {at}": f"row {row}" for at, row in enumerate(self.numbers)}
        error.args = (re.sub(r"\brow \d+", lambda row: rows.get(row[0], row[0]), str(error)),)
        return error


def _scale(value: float) -> float:
    return float(checked("A loss's scale", value, NonNegative[float]))


@attrs.define(eq=False)
class Term:
    """One of a trainer's losses.

    Attributes:
        loss: The loss as it was given.
        scale: Its factor in the sum of all losses. It can be changed at any time.
    """

    loss: Loss | WiredLoss = attrs.field(on_setattr=attrs.setters.frozen)
    scale: float = attrs.field(converter=_scale)


class _Measure(NamedTuple):
    """A metric, with the positions of two outputs and an input of the graph that it reads."""

    label: str
    metric: Metric
    prediction: int
    steps: int
    target: int


class Objective:
    """What training minimises: a model's graph with its losses added as nodes.

    The inputs of `graph` are the model's, then a target, weights and a mask for each loss. Its
    outputs are each loss's [sum, weight], what each metric reads, and the steps that count.
    """

    def __init__(self, graph: Graph, loss: object, metrics: Metrics) -> None:
        if not isinstance(loss, Mapping):
            loss = dict.fromkeys(graph.outputs, loss)
        values = {node.name: node.outputs[0] for node in graph.nodes}
        values |= {name: name for node in graph.nodes for name in node.outputs}
        values |= graph.outputs
        for name in loss:
            if name not in values:
                raise UsageError(f"There is no output or node {name!r}. {suggest(name, values)}")
        self.losses = {name: resolve_loss(item, graph, values[name]) for name, item in loss.items()}
        if len({item.reduction for item in self.losses.values()}) != 1:
            raise UsageError("Give at least one loss, and the same reduction to all of them.")
        self.predictions = {name: values[name] for name in loss}
        self.mean = next(iter(self.losses.values())).reduction == "mean"
        self.terms = {name: Term(item, item.scale) for name, item in self.losses.items()}
        self.ordered_terms = list(self.terms.values())
        self._targeted = [name for name, item in self.losses.items() if item.needs_target]
        self.metrics = self._resolve_metrics(metrics)
        self.model_graph = graph
        self.scored: list[tuple[str, str, tuple[str, ...]]] = []  # See `Mode`.
        self._places = {name: place for place, name in enumerate(self.losses)}

        inputs, self.axes = list(graph.inputs), graph.batch_axes()
        nodes, losses = {node.name: node for node in graph.nodes}, list[Node]()

        def read_by(reader: Loss | WiredLoss | Metric, value: str) -> str:
            """Return the value, or add and return its logits if the reader takes those."""
            if reader.logits is None:
                return value
            branch = service(LogitsOf)(graph, value, reader.logits)
            nodes.update((node.name, node) for node in branch)
            return str(branch[-1].outputs[0]) if branch else value

        parameters = {parameter.name: parameter for parameter in graph.parameters}
        for name, item in self.losses.items():
            feeds = [Input(f"{feed} of {name}", None) for feed in _FEEDS]
            reads = (values[name], *(feed.name for feed in feeds))
            own, declared = loss_nodes(item, f"loss of {name}", reads, graph)
            own[0] = attrs.evolve(own[0], inputs=(read_by(item, reads[0]), *reads[1:]))
            if isinstance(item, Loss):
                maker = next((n for n in nodes.values() if own[0].inputs[0] in n.outputs), None)
                *branch, own[0] = item.rewired(own[0], maker)
                nodes.update((node.name, node) for node in branch)
            losses += own
            for parameter in declared:  # A name that is known already means that parameter.
                if parameters.setdefault(parameter.name, parameter).shape != parameter.shape:
                    raise UsageError(
                        f"Two parameters of different shapes are named {parameter.name!r}. "
                        f"Rename the one in the loss of {name}."
                    )
            inputs += feeds
            self.scored.append((f"loss of {name}", str(own[0].inputs[0]), reads[2:]))
            self.axes += [graph.output_batch_axes.get(name, 0)] * len(_FEEDS)
        outputs = {f"loss of {name}": f"loss of {name}" for name in self.losses}
        measured = {}
        for name, own_metrics in self.metrics.items():
            for label, metric in own_metrics.items():
                value = measured[key := f"prediction for {label}"] = read_by(metric, values[name])
                is_binary = (metric.logits, self.losses[name].logits) == ("either", "sigmoid")
                if is_binary and ends_in_free_axis(graph, values[name]):  # Steps are no classes.
                    nodes[key] = Node(
                        key, registry.find("layers", "Unsqueeze")(-1), (value,), (key,)
                    )
                    measured[key] = key
            # Binding puts flags in its place if a cell's lengths limit them.
            steps = measured[f"steps of {name}"] = f"steps in the loss of {name}"
            losses.append(Node(steps, registry.find("layers", "Constant")(True), (), (steps,)))
        places = {key: at for at, key in enumerate(outputs | measured)}
        self._measures = [
            _Measure(
                label,
                metric,
                places[f"prediction for {label}"],
                places[f"steps of {name}"],
                self.target_position(name),
            )
            for name, metrics in self.metrics.items()
            for label, metric in metrics.items()
        ]
        self.loss_graph = attrs.evolve(
            graph,
            inputs=tuple(inputs),
            parameters=tuple(parameters.values()),
            nodes=(*nodes.values(), *losses),
            outputs=outputs,
        )
        self.graph = attrs.evolve(self.loss_graph, outputs=outputs | measured)

    def _resolve_metrics(self, metrics: Metrics) -> dict[str, dict[str, Metric]]:
        """Return metrics by output and then by the name under which they are reported."""
        if not isinstance(metrics, Mapping):
            metrics = dict.fromkeys(self._targeted, metrics)
        resolved: dict[str, dict[str, Metric]] = {}
        for output, items in metrics.items():
            if output not in self._targeted:
                raise UsageError(
                    f"{output!r} has no target to measure. {suggest(output, self._targeted)}"
                )
            for item in [items] if isinstance(items, str | Metric) else items:
                metric = Metric.resolve(item)
                if self.losses[output].logits == "sigmoid":
                    metric = metric.for_sigmoids()
                prefix = f"{output}_" if len(self.losses) > 1 else ""
                resolved.setdefault(output, {})[prefix + metric.label] = metric
        return resolved

    def arrange(self, batch: Batch) -> list[Any]:
        """Return all of a batch's arrays, in the order of the graph's inputs."""
        arrays = self.model_graph.arrange(batch.inputs)
        plain = type(batch.targets) is np.ndarray and batch.targets.dtype.kind in "biuf"
        if (
            plain
            and batch.weights is None
            and batch.mask is None
            and len(self.axes) == len(arrays) + 3
        ):
            return [*arrays, batch.targets, None, None]
        given = {} if batch.targets is None else batch.targets
        targets = by_name("target", given, self._targeted, keep_mask=True)
        named = dict(zip(self._targeted, targets, strict=True))
        for name in self.losses:
            arrays.append(named.get(name))
            for feed, given in (("weights", batch.weights), ("mask", batch.mask)):
                if isinstance(given, Mapping):
                    for key in given.keys() - self.losses.keys():
                        raise UsageError(f"No loss is named {key!r}. {suggest(key, self.losses)}")
                    given = given.get(name)
                if given is not None:  # Where a weight is itself masked, it counts as 0.
                    given = as_array(f"The {feed}", given, keep_mask=True)
                    given = np.ma.filled(given, 0) if hasattr(given, "mask") else given
                arrays.append(given)
        return arrays

    def shard(self, batch: Batch, strategy: Strategy) -> Shard:
        """Return this rank's part of a batch."""
        arrays = self.arrange(batch)
        if batch.rows is None and strategy.size == 1:
            count = 0 if batch.reset is None else count_rows(arrays, self.axes)
            plain = arrays if type(batch.targets) is np.ndarray else self._unmasked(arrays)
            return Shard(plain, slice(None), count)
        rows = slice(None) if batch.rows is None else batch.rows
        if isinstance(rows, slice):
            rows = range(*rows.indices(count_rows(arrays, self.axes)))
        shard = strategy.shard(len(rows))
        mine = rows[shard]
        chosen = slice(mine.start, mine.stop, mine.step) if isinstance(mine, range) else mine
        return Shard(self._unmasked(take_rows(arrays, self.axes, chosen)), shard, len(rows), mine)

    def _unmasked(self, arrays: list[Any]) -> list[Any]:
        is_masked = any(hasattr(array, "mask") for array in arrays)
        return service(Unmask)(self, arrays) if is_masked else arrays

    def target_position(self, name: str) -> int:
        """Return where a loss's target is among the inputs. Its weights and mask follow."""
        return len(self.model_graph.inputs) + len(_FEEDS) * self._places[name]

    def loss(self, totals: Totals) -> float:
        """Return the figure that is minimised: the sum of the losses, each times its scale."""
        loss = 0.0
        for at, term in enumerate(self.ordered_terms):
            total, weight = totals[2 * at : 2 * at + 2]
            loss += term.scale * (total / weight if self.mean and weight else total)
        return loss

    def weights(self, totals: Totals) -> list[float]:
        """Return the weight of the items in each loss."""
        return totals[1 : 2 * len(self.losses) : 2]

    def measure(
        self, xp: ModuleType, outputs: Sequence[Array], arrays: Sequence[Array | None]
    ) -> Totals:
        """Return the metrics' totals over a batch, from the graph's outputs and inputs."""
        totals: Totals = []
        for _, metric, prediction, steps, at in self._measures:
            values = metric.measure(xp, outputs[prediction], xp.asarray(arrays[at]))
            counted = outputs[steps] if 0 < outputs[steps].ndim <= values.ndim else None
            weightings = [a for a in (*arrays[at + 1 : at + 3], counted) if a is not None]
            totals += _weighted(xp, values, weightings, metric.bins(outputs[prediction].shape))
        return totals

    def figures(self, totals: Totals) -> dict[str, float]:
        """Return the loss, each of several unscaled, and the metrics."""
        pairs, count = list(zip(totals[::2], totals[1::2], strict=True)), len(self.losses)
        figures = {"loss": self.loss(totals)}
        if count > 1:
            names = Names({"validation_loss", *(each.label for each in self._measures)})
            for name, (total, weight) in zip(self.losses, pairs, strict=False):
                figures[names.fresh(f"{name}_loss")] = total / ((self.mean and weight) or 1)
        for each, (total, weight) in zip(self._measures, pairs[count:], strict=True):
            figures[each.label] = each.metric.finish(total / weight) if weight else math.nan
        return figures


def _weighted(xp: ModuleType, values: Array, weightings: list[Array], bins: Shape | None) -> Totals:
    """Return the totals of a metric's values, or of their histogram if it has `bins`."""
    if not (weightings or bins):
        return [float(values.sum(dtype="float64")), float(values.size)]
    weights = xp.ones(values.shape, "float64")
    for weighting in weightings:
        padding = (1,) * (values.ndim - weighting.ndim)
        weights = weights * xp.asarray(weighting).reshape(weighting.shape + padding)
    if not bins:
        return [float(xp.where(weights > 0, values * weights, 0).sum()), float(weights.sum())]
    counts = xp.bincount(values.ravel(), weights.ravel(), math.prod(bins))
    return [(counts if xp is np else counts.get()).reshape(bins), float(weights.sum())]


class Unmask(Protocol):
    def __call__(self, objective: Objective, arrays: list[Any]) -> list[Any]: ...
