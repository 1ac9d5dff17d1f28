"""Building the nodes that take one node's place, and the rules for whatever has a memory."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.streaming.carriers import Begin, History, Keep, Resume
from tapeloom_plugins.streaming.counting import Blanked, ByRow, Positions, Running, Visible
from tapeloom_plugins.streaming.specs import Specs
from tapeloom_plugins.streaming.timing import RefusalError, Steps

CLOCK = "/clock"
"""The name of the value that tells how many steps each row has had."""
RUNNING = {"CumSum": ("add", 0.0), "CumProd": ("multiply", 1.0), "CumMax": ("maximum", -np.inf)}
"""For each layer of running results: the function that joins two, and what leaves one as it is."""
_MOVING = "Expand Reshape Squeeze Unsqueeze Transpose Slice Split Gather Identity Cast RepeatRows"


@attrs.define
class Rewrite:
    """The nodes that take the place of `node`, so far. `specs` are the whole sequence's."""

    node: Node
    specs: Specs
    nodes: list[Node] = attrs.Factory(list)

    def add(self, purpose: str, layer: tl.Layer, *inputs: str | None) -> str:
        """Add a node, unless there is one for this purpose, and return its output."""
        name = f"{self.node.name}/{purpose}"
        if all(node.name != name for node in self.nodes):
            self.nodes.append(Node(name, layer, inputs, (name,)))
        return name

    def finish(self, layer: tl.Layer, *inputs: str | None) -> None:
        """Add the node that has the original's name, parameters and outputs."""
        self.nodes.append(attrs.evolve(self.node, layer=layer, inputs=inputs))

    def batch_axis(self, value: str | None, steps: Steps) -> int:
        """Return where a value has its rows."""
        if self.specs[value].ndim < 2:
            raise RefusalError("needs earlier steps of a value that has no batch axis. Give it one")
        batch = self.specs.batch_axis(value)
        return int(steps.axis == 0) if batch is None else batch

    def positions(self, value: str | None, steps: Steps) -> str:
        """Add the positions of a value's places, as (rows, places)."""
        layer = Positions(steps.axis, *steps.rate.as_integer_ratio(), steps.lag)
        return self.add("positions", layer, CLOCK, value)

    def blanked(
        self, value: str | None, steps: Steps, fill: float = 0.0, like: str | None = None
    ) -> str:
        """Return a value with `fill` in the places that come before the sequence's start."""
        if not steps.lag:
            return str(value)
        layer = self._blanking(like or value, steps, fill)
        return self.add(f"blanked {value}", layer, value, self.positions(like or value, steps))

    def _blanking(self, value: str | None, steps: Steps, fill: float = 0.0) -> Blanked:
        batch = self.batch_axis(value, steps)
        if batch == steps.axis or self.specs[value].shape[batch] != self.specs.rows:
            raise RefusalError(
                "follows a window with no padding, and has another axis merged into the batch. "
                'Give that window padding="causal"'
            )
        return Blanked(steps.axis, batch, fill)

    def blank_output(self, value: str, steps: Steps) -> None:
        """Let one of the node's outputs have zeros in its blank places, under the same name."""
        if steps.lag:
            raw, own = f"{value}/with blanks", self.nodes
            self.nodes = [
                attrs.evolve(n, outputs=tuple(raw if k == value else k for k in n.outputs))
                for n in own
            ]
            layer = Positions(steps.axis, *steps.rate.as_integer_ratio(), steps.lag)
            positions = self.add(f"places of {value}", layer, CLOCK, raw)
            self.nodes.append(Node(raw, self._blanking(value, steps), (raw, positions), (value,)))

    def history(
        self,
        steps: Steps,
        length: sizes.Length,
        *inputs: str | None,
        fill: float | Literal["edge", "given"] = 0.0,
        part: str = "",
        like: str | None = None,
    ) -> str:
        """Return the first of `inputs` with `length` earlier places in front."""
        if isinstance(length, int) and not length:
            return str(inputs[0])
        batch = self.batch_axis(like or self.node.inputs[0], steps)
        layer = History(f"{self.node.name}{part}", length, steps.axis, batch, steps.extra, fill)
        return self.add(f"history{part}", layer, *inputs)


def count_from_start(rewrite: Rewrite, like: str | None, steps: Steps) -> None:
    """Let a `Range` go on from where each row is. It has the places of `like`, if that is given."""
    node, layers = rewrite.node, tl.layers
    start, _, stride = node.inputs
    like = like or rewrite.add("in chunk", node.layer, *node.inputs)
    places = rewrite.add("rows", layers.Reshape((-1,)), rewrite.positions(like, steps))
    if steps.lag:  # A blank place may yet be looked up in a table.
        zero = rewrite.add("zero", layers.Constant(0))
        places = rewrite.add("clipped", layers.Maximum(), places, zero)
    cast = layers.Cast(rewrite.specs[node.outputs[0]].dtype.name)  # type: ignore[arg-type]
    places = rewrite.add("cast", cast, places)
    rewrite.finish(layers.Add(), rewrite.add("scaled", layers.Multiply(), places, stride), start)


def by_row(rewrite: Rewrite, value: str, steps: Steps, result: str) -> str:
    """Return a value made of positions with a batch axis, where the value `result` has one."""
    rank = rewrite.specs[result].ndim
    axis = steps.axis + rank - rewrite.specs[value].ndim
    layer = ByRow(axis, rewrite.batch_axis(result, attrs.evolve(steps, axis=axis)), rank)
    return rewrite.add(f"rows of {value}", layer, value, CLOCK)


def carry_total(rewrite: Rewrite, steps: Steps) -> Steps:
    """Let a running sum, product or extreme go on from the last chunk's."""
    node, layer = rewrite.node, rewrite.node.layer
    if getattr(layer, "reverse", False):
        raise RefusalError("adds up from the end of time, so it looks ahead")
    refuse_padding(steps)
    kind = next(name for name in RUNNING if isinstance(layer, getattr(tl.layers, name)))
    (x, *axis), (function, neutral) = node.inputs, RUNNING[kind]
    is_exclusive = getattr(layer, "exclusive", False)
    inclusive = attrs.evolve(layer, exclusive=False) if is_exclusive else layer  # type: ignore[call-arg]
    local = rewrite.add("in chunk", inclusive, rewrite.blanked(x, steps, neutral), *axis)
    running = Running(node.name, function, steps.axis, rewrite.batch_axis(x, steps))
    totals = rewrite.add("total", running, local)
    if is_exclusive:
        rewrite.finish(tl.layers.Slice(0, -1, steps.axis), rewrite.history(steps, 1, totals))
    else:
        rewrite.finish(tl.layers.Identity(), totals)
    return steps


def carry_keys(rewrite: Rewrite, steps: Steps, timed: Mapping[int, Steps]) -> Steps:
    """Give causal attention the keys and values of earlier chunks: its window's, or all."""
    node, layer = rewrite.node, rewrite.node.layer
    assert isinstance(layer, tl.layers.MultiHeadAttention)
    query, key, value, lengths, mask = (*node.inputs, None, None)[:5]
    if not layer.causal or set(timed) != {0, 1, 2, *[4] * bool(mask)} or steps.axis != 1:
        raise RefusalError(
            "lets steps attend to later ones. Self-attention streams with causal=True"
        )
    refuse_padding(steps)
    length = layer.window - 1 if layer.window else sizes.Size.axis(f"{node.name}.past")

    def kept(name: str | None, part: str) -> str:
        given = (rewrite.blanked(name, steps), *[None, lengths] * bool(lengths))
        return rewrite.history(steps, length, *given, part=part, like=name)

    keys = kept(key, ".keys")
    values = keys if value == key else kept(value, ".values")
    limits = lengths, mask and kept(mask, ".mask")
    positions = rewrite.positions(query, steps)
    visible = rewrite.add("visible", Visible(layer.window), positions, keys, *limits)
    free = attrs.evolve(layer, causal=False, window=None)
    rewrite.finish(free, rewrite.blanked(query, steps), keys, values, None, visible)
    return steps


def refuse_padding(steps: Steps) -> None:
    """Refuse to let places that are no steps of the sequence enter a node's state."""
    if steps.extra:
        raise RefusalError("runs over padding, which would enter its state. Cut that off first")


def restarted(rewrite: Rewrite, timed: Mapping[int, Steps]) -> Node:
    """Return a recurrence that starts afresh at its input's first place that is not blank."""
    node, layer = rewrite.node, rewrite.node.layer
    steps, inputs = timed[0], list(node.inputs)
    if not steps.lag:
        return node
    if not hasattr(layer, "by_role"):
        raise RefusalError(
            "keeps state, and follows a window with no padding, whose first results are blank. "
            'Give that window padding="causal"'
        )
    at = len(layer.states) + 2 if isinstance(layer, tl.Cell) else 2
    inputs += [None] * (at + 1 - len(inputs))
    for position in timed:
        inputs[position] = rewrite.blanked(inputs[position], steps)
    zero = rewrite.add("zero", tl.layers.Constant(0))
    positions = rewrite.positions(node.inputs[0], steps)
    resets = rewrite.add("starts", tl.layers.LessOrEqual(), positions, zero)
    if inputs[at]:
        own = rewrite.add("flags", tl.layers.Cast("bool"), inputs[at])
        resets = rewrite.add("resets", tl.layers.Or(), resets, own)
    return attrs.evolve(node, inputs=(*inputs[:at], resets, *inputs[at + 1 :]))


def carry_cell(node: Node, specs: Specs, *, learned: bool) -> list[Node]:
    """Return a cell that starts from its initial state only when nothing has been carried."""
    cell: Any = node.layer
    if any(cell.directions.values()):
        raise RefusalError(
            "runs backward in time, so it cannot carry state. Give it whole sequences"
        )
    x, lengths, initial, resets = cell.by_role(node.inputs)
    if all(is_zero(name, specs) for name in initial):
        omitted = () if resets is None else (*[None] * len(cell.states), resets)
        return [attrs.evolve(node, inputs=(x, lengths, *omitted)) if initial else node]
    if resets is not None:  # The initial state must stay where it is, for the resets to go to.
        begin = Node(name := f"{node.name}/begin", Begin(node.name), (resets,), (name,))
        return [begin, attrs.evolve(node, inputs=(x, lengths, *initial, name))]
    starts = tuple(f"{node.name}/start {block}" for block in cell.states)
    ends = tuple(f"{node.name}/end {block}" for block in ("output", *cell.states))
    resume = Node(f"{node.name}/resume", Resume(node.name, cell.states, learned), initial, starts)
    middle = attrs.evolve(
        node,
        layer=attrs.evolve(cell, return_state=True),
        inputs=(x, lengths, *starts),
        outputs=ends,
    )
    keep = Keep(node.name, cell.states, len(node.outputs))
    return [resume, middle, Node(f"{node.name}/keep", keep, ends, node.outputs)]


def is_zero(name: str | None, specs: Specs) -> bool:
    """Whether a value is known to be zeros, in a shape that may be free."""
    layers, value = tl.layers, specs[name].value
    if value is None or value.dtype != object:
        return value is not None and not np.any(value)
    node = next((node for node in specs.graph.nodes if name in node.outputs), None)
    if node and isinstance(node.layer, layers.Concatenate):
        return all(is_zero(part, specs) for part in node.inputs)
    is_moved = node and any(type(node.layer) is getattr(layers, name) for name in _MOVING.split())
    return bool(node and is_moved and is_zero(node.inputs[0], specs))
