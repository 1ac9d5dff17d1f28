"""The targets, weights and masks that a training file takes, and the shapes that it gives them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, checked, infer
from tapeloom_plugins.formats.onnx.exporting.specs import Specs
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.formulas.replacing import overriding
from tapeloom_plugins.formulas.tracer import UntraceableError
from tapeloom_plugins.formulas.tracing import trace_loss
from tapeloom_plugins.training.masking.rewriting import leave_out

_FIELDS = {"target": "targets", "weights": "weights", "mask": "mask"}


@attrs.frozen
class Feed(tl.Layer):
    """An input of the file, as a node on the prediction, so that its sizes follow that one's.

    Attributes:
        shared: How many of the prediction's axes it starts with.
        rest: The sizes of its further axes.
        dtype: Its dtype.
        name: What the file calls it.
    """

    shared: int
    rest: tl.Shape
    dtype: Any
    name: str = ""

    shape_inputs = (0,)
    stochastic = True  # It is not known in advance.

    @classmethod
    def like(cls, shape: tuple[Any, ...], dtype: Any, prediction: tuple[Any, ...]) -> Self:
        """Return the feed that has this shape beside a prediction of that one."""
        same = [own == other for own, other in zip(shape, prediction, strict=False)]
        shared = [*same, False].index(False)
        kind = {"f": tl.Spec.FLOAT, "b": "bool"}.get(np.dtype(dtype or "f").kind, "int64")
        return cls(shared, shape[shared:], kind)

    def output(self, prediction: tl.Spec) -> tl.Spec:
        return tl.Spec((*prediction.shape[: self.shared], *self.rest), self.dtype)


@attrs.frozen
class _EarlyFeed(Feed):
    """A feed that is called on the inputs of `model`, so that the model's nodes can read it."""

    model: Graph = attrs.field(kw_only=True, repr=False)

    def output(self, *inputs: tl.Spec) -> tl.Spec:
        given = {source.name: spec for source, spec in zip(self.model.inputs, inputs, strict=True)}
        (prediction,) = self.model.outputs.values()
        return super().output(infer(self.model, given, "float32")[1][prediction])


def with_feeds(graph: Graph, trainer: tl.Trainer, example: tl.Batch | None) -> Graph:
    """Return a trainer's graph, with a `Feed` for each input of a loss that is to be given."""
    inputs, dtype, losses = trainer.model.graph.inputs, trainer.model.dtype, trainer.losses
    readers = {name: _reader(graph, name) for name in losses}
    predictions = {name: str(node.inputs[0]) for name, node in readers.items()}
    model = attrs.evolve(graph, outputs=predictions).pruned()
    model = attrs.evolve(model, inputs=inputs)
    if example is None:
        specs, given = dict(Specs.of(model, dtype)), {}
    else:
        given = _given(checked("example", example, tl.Batch), trainer)
        specs = infer(model, _input_specs(model, example, dtype), dtype)[1]

    feeds: dict[str, Node] = {}
    for name, term in losses.items():
        prediction = specs[predictions[name]]
        for role in _FIELDS:
            feed = None
            if (array := given.get((role, name))) is not None:
                feed = Feed.like(array.shape, array.dtype, prediction.shape)
            elif role == "target" and term.loss.needs_target:
                feed = _usual_target(term.loss, readers[name], prediction)
            if feed is None:
                continue
            value, public = f"{role} of {name}", role if len(losses) == 1 else f"{name}.{role}"
            feed = attrs.evolve(feed, name=public)
            reads: tuple[str | None, ...] = (predictions[name],)
            if role != "target":
                alone = attrs.evolve(model, outputs={name: predictions[name]})
                feed = _EarlyFeed(**attrs.asdict(feed, recurse=False), model=alone)
                reads = tuple(source.name for source in inputs)
            feeds[value] = Node(value, feed, reads, (value,))

    absent = {source.name for source in graph.inputs[len(inputs) :]} - feeds.keys()
    nodes = []
    for node in graph.nodes:
        nodes += [feeds.pop(name) for name in node.inputs if name and name in feeds]
        reads = tuple(None if name in absent else name for name in node.inputs)
        layer = node.layer
        if isinstance(layer, tl.Loss) and layer.needs_target and not any(reads[1:2]):
            # Its shape rule would stop the export, before the other nodes had been looked at.
            layer = overriding(layer, output=lambda prediction, *_: prediction.with_shape(2))
        nodes.append(attrs.evolve(node, layer=layer, inputs=reads))
    return attrs.evolve(graph, inputs=inputs, nodes=tuple(nodes)).with_gradient_scales()


def leaving_out(
    graph: Graph, trainer: tl.Trainer, statistics: Collection[str], stateful: Collection[str]
) -> Graph:
    """Return a graph with feeds, in which padding and ignored items have no effect."""
    nodes, scored = {node.name: node for node in graph.nodes}, []
    for label in graph.outputs:
        value, _, *weightings = nodes.get(f"{label}.prediction", nodes[label]).inputs
        scored.append((label, str(value), list(filter(None, weightings))))
    specs = Specs.of(graph, trainer.model.dtype)
    return leave_out(graph, lambda: specs, scored, statistics, gradients=True, stateful=stateful)


def _reader(graph: Graph, name: str) -> Node:
    """Return the first node of a loss, which reads (prediction, target, weights, mask)."""
    return next(node for node in graph.nodes if f"target of {name}" in node.inputs)


def _input_specs(graph: Graph, example: tl.Batch, dtype: Any) -> dict[str, tl.Spec]:
    deciding, specs = graph.deciding_values(), {}
    for source, array in zip(graph.inputs, graph.arrange(example.inputs), strict=True):
        value = np.asarray(array, source.dtype) if source.name in deciding else None
        specs[source.name] = tl.Spec(array.shape, source.dtype or dtype, value)
    return specs


def _given(example: tl.Batch, trainer: tl.Trainer) -> dict[tuple[str, str], tl.Array]:
    """Return the example's arrays by role and loss."""
    if example.reset is not None or example.advance is not None:
        raise tl.UsageError(
            "A training file starts each batch from zero state. Leave out the example's reset "
            "and advance."
        )
    arrays = {}
    for role, field in _FIELDS.items():
        given = getattr(example, field)
        names = [
            k for k, term in trainer.losses.items() if term.loss.needs_target or role != "target"
        ]
        for name, array in (
            given if isinstance(given, Mapping) else dict.fromkeys(names, given)
        ).items():
            if name not in names:
                raise tl.UsageError(
                    f"The example has {field} for {name!r}, but only {names} take any."
                )
            if array is not None:
                arrays[role, name] = _plain(array, field)
    return arrays


def _plain(array: Any, field: str) -> tl.Array:
    is_ragged = isinstance(array, list | tuple) and len({np.shape(row) for row in array}) > 1
    if is_ragged or np.ma.isMaskedArray(array):
        raise tl.UsageError(
            f"A training file takes plain, rectangular arrays, but the example's {field} are "
            "masked or of different lengths. Fill them, and give the example a mask."
        )
    return np.asarray(array)


def _usual_target(loss: Any, node: Node, prediction: tl.Spec) -> Feed | None:
    """Return the first kind of target that a loss can run on, if there is one."""
    if not isinstance(loss, tl.Loss):
        wired, target = loss.graph.inputs
        return Feed.like(target.shape, target.dtype, wired.shape)
    if isinstance(loss, tl.losses.CrossEntropy):
        return Feed(prediction.ndim - 1, (), "int64")
    if type(loss).items is tl.Loss.items:
        return next(_possible_targets(prediction))
    x = prediction.with_shape(*prediction.shape)
    parameters = {k: x.with_shape(*p.shape) for k, p in loss.parameters(x, x, None, None).items()}
    for feed in _possible_targets(prediction):
        try:
            specs = x, feed.output(x), None, None
            trace_loss(tl.Site(node, specs, (x.with_shape(2),), parameters), branching=True)
        except TraceError as error:
            if not isinstance(error.__cause__, UntraceableError):  # That one is no target's fault.
                continue
        return feed
    return None


def _possible_targets(prediction: tl.Spec) -> Iterator[Feed]:
    for shared in range(prediction.ndim, -1, -1):
        yield from (Feed(shared, (), dtype) for dtype in (prediction.dtype, "int64"))
