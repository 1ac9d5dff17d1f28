"""Building the nodes that take one node's place, and the rules for whatever has a memory."""

from collections.abc import Collection
from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.streaming.carriers import Begin, History, Keep, Resume
from tapeloom_plugins.streaming.counting import CLOCK, Blanked, Positions, Running, Visible
from tapeloom_plugins.streaming.specs import Specs
from tapeloom_plugins.streaming.timing import RefusalError, Steps

BACKWARD = "runs backward in time, so it cannot carry state. Give it whole sequences"


@attrs.define
class Rewrite:
    """The nodes that take the place of `node`, so far.

    Attributes:
        specs: Those of the whole sequence.
        x: The value along whose time the node runs.
        steps: How that lies in time. Every value that is given to a method lies so too.
    """

    node: Node
    specs: Specs
    x: str
    steps: Steps
    nodes: list[Node] = attrs.Factory(list)

    @property
    def layer(self) -> Any:
        """The node's layer, which each rule knows the class of."""
        return self.node.layer

    @property
    def batch_axis(self) -> int:
        """Where `x` has its rows."""
        return self.specs.rows_axis(self.x, self.steps.axis)

    @property
    def is_wide(self) -> bool:
        """Whether the model's floats cannot hold the values of `x`."""
        return not np.can_cast(self.specs[self.x].dtype, self.specs.dtype)

    def add(self, purpose: str, layer: tl.Layer, *inputs: str | None) -> str:
        """Add a node, unless there is one for this purpose, and return its output."""
        name = f"{self.node.name}/{purpose}"
        if all(node.name != name for node in self.nodes):
            self.nodes.append(Node(name, layer, inputs, (name,)))
        return name

    def finish(self, layer: tl.Layer, *inputs: str | None) -> None:
        """Add the node that has the original's name, parameters and outputs."""
        self.nodes.append(attrs.evolve(self.node, layer=layer, inputs=inputs))

    def positions(self, like: str | None = None) -> str:
        """Add the positions of the places of `x`, or of a value like it, as (rows, places)."""
        layer = Positions(self.steps.axis, *self.steps.rate.as_integer_ratio(), self.steps.lag)
        return self.add("positions", layer, CLOCK, like or self.x)

    def blanked(self, value: str | None, fill: float = 0.0) -> str:
        """Return a value with `fill` in the places that come before the sequence's start."""
        if not self.steps.lag:
            return str(value)
        axis, batch = self.steps.axis, self.batch_axis
        if batch == axis or self.specs[self.x].shape[batch] != self.specs.rows:
            raise RefusalError(
                "follows a window with no padding, and has another axis merged into the batch. "
                'Give that window padding="causal"'
            )
        layer = Blanked(axis, batch, fill)
        return self.add(f"blanked {value}", layer, value, self.positions(value))

    def history(
        self,
        length: sizes.Length,
        *inputs: str | None,
        fill: float | Literal["edge", "given"] = 0.0,
        part: str = "",
    ) -> str:
        """Return the first of `inputs` with `length` earlier places in front."""
        if isinstance(length, int) and not length:
            return str(inputs[0])
        owner, steps, is_wide = self.node.name + part, self.steps, self.is_wide and not part
        layer = History(owner, length, steps.axis, self.batch_axis, steps.extra, fill, is_wide)
        return self.add(f"history{part}", layer, *inputs)

    def refuse_padding(self) -> None:
        """Refuse to let places that are no steps of the sequence enter the node's state."""
        if self.steps.extra:
            raise RefusalError("runs over padding, which would enter its state. Cut that off first")


def count_from_start(rewrite: Rewrite) -> None:
    """Let a `Range` go on from where each row is. If `x` is no other value, it tells its size."""
    node, layers = rewrite.node, tl.layers
    (start, _, stride), like = node.inputs, rewrite.x
    if like in node.outputs:
        like = rewrite.add("in chunk", node.layer, *node.inputs)
    places = rewrite.add("rows", layers.Reshape((-1,)), rewrite.positions(like))
    if rewrite.steps.lag:  # A blank place may yet be looked up in a table.
        zero = rewrite.add("zero", layers.Constant(0))
        places = rewrite.add("clipped", layers.Maximum(), places, zero)
    cast = layers.Cast(rewrite.specs[node.outputs[0]].dtype.name)  # type: ignore[arg-type]
    places = rewrite.add("cast", cast, places)
    rewrite.finish(layers.Add(), rewrite.add("scaled", layers.Multiply(), places, stride), start)


def carry_total(function: np.ufunc, neutral: float, rewrite: Rewrite) -> Steps:
    """Let a running result go on from the last chunk's. `function` joins two of them."""
    node, layer, steps = rewrite.node, rewrite.layer, rewrite.steps
    if getattr(layer, "reverse", False):
        raise RefusalError("adds up from the end of time, so it looks ahead")
    rewrite.refuse_padding()
    is_exclusive = getattr(layer, "exclusive", False)
    inclusive = attrs.evolve(layer, exclusive=False) if is_exclusive else layer
    own = rewrite.add("in chunk", inclusive, rewrite.blanked(rewrite.x, neutral), *node.inputs[1:])
    running = Running(node.name, function.__name__, steps.axis, rewrite.batch_axis, rewrite.is_wide)
    totals = rewrite.add("total", running, own)
    if is_exclusive:
        rewrite.finish(tl.layers.Slice(0, -1, steps.axis), rewrite.history(1, totals))
    else:
        rewrite.finish(tl.layers.Identity(), totals)
    return steps


def carry_keys(timed: Collection[int], rewrite: Rewrite) -> Steps:
    """Give causal attention the keys and values of earlier chunks: its window's, or all."""
    node, layer = rewrite.node, rewrite.layer
    query, key, value, lengths, mask = (*node.inputs, None, None)[:5]
    if not layer.causal or set(timed) != {0, 1, 2, *[4] * bool(mask)} or rewrite.steps.axis != 1:
        raise RefusalError(
            "lets steps attend to later ones. Self-attention streams with causal=True"
        )
    rewrite.refuse_padding()
    length = layer.window - 1 if layer.window else sizes.Size.axis(f"{node.name}.past")

    def kept(name: str | None, part: str) -> str:
        given = (rewrite.blanked(name), *[None, lengths] * bool(lengths))
        return rewrite.history(length, *given, part=part)

    keys = kept(key, ".keys")
    values = keys if value == key else kept(value, ".values")
    limits = lengths, mask and kept(mask, ".mask")
    visible = rewrite.add("visible", Visible(layer.window), rewrite.positions(), keys, *limits)
    free = attrs.evolve(layer, causal=False, window=None)
    rewrite.finish(free, rewrite.blanked(query), keys, values, None, visible)
    return rewrite.steps


def restarted(timed: Collection[int], rewrite: Rewrite) -> Node:
    """Return a recurrence that starts afresh at its input's first place that is not blank."""
    node, layer, inputs = rewrite.node, rewrite.layer, list(rewrite.node.inputs)
    rewrite.refuse_padding()
    if not rewrite.steps.lag:
        return node
    if not hasattr(layer, "by_role"):
        raise RefusalError(
            "keeps state, and follows a window with no padding, whose first results are blank. "
            'Give that window padding="causal"'
        )
    at = len(layer.states) + 2 if isinstance(layer, tl.Cell) else 2
    inputs += [None] * (at + 1 - len(inputs))
    for position in timed:
        inputs[position] = rewrite.blanked(inputs[position])
    zero = rewrite.add("zero", tl.layers.Constant(0))
    resets = rewrite.add("starts", tl.layers.LessOrEqual(), rewrite.positions(), zero)
    if inputs[at]:
        own = rewrite.add("flags", tl.layers.Cast("bool"), inputs[at])
        resets = rewrite.add("resets", tl.layers.Or(), resets, own)
    return attrs.evolve(node, inputs=(*inputs[:at], resets, *inputs[at + 1 :]))


def carry_cell(node: Node, specs: Specs, *, learned: bool) -> list[Node]:
    """Return a cell that starts from its initial state only when nothing has been carried."""
    cell: Any = node.layer
    if any(cell.directions.values()):
        raise RefusalError(BACKWARD)
    x, lengths, initial, resets = cell.by_role(node.inputs)
    if all(map(specs.is_zero, initial)):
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
    keep, kept = Keep(node.name, cell.states, len(node.outputs)), (ends[0], lengths, *ends[1:])
    return [resume, middle, Node(f"{node.name}/keep", keep, kept, node.outputs)]
