"""Following the time axis through a graph, node by node."""

import math
from collections.abc import Collection, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.streaming.probing import probe
from tapeloom_plugins.streaming.rewriting import carry_cell, rule_for
from tapeloom_plugins.streaming.timing import LATEST, RefusalError, Steps, Timing
from tapeloom_plugins.streaming.trials import TimeAxes, Trials

_POSITIONS = (
    "depends on the sequence's length or on places in it, which a chunk does not know. "
    "Feed positions as an input"
)


class Follower:
    """One pass over a graph, which raises a `RefusalError` at the first node that cannot stream.

    Args:
        by_chunk: Nodes that may mix a chunk's steps, because only a loss or a shape reads them.

    Attributes:
        timings: How each value lies in time.
        nodes: The graph's nodes, rewritten to carry their state.
        stateful: The names of those that are to be given state.
        stepwise: The names of those that treat each step alike and by itself.
    """

    def __init__(
        self, graph: Graph, time_axes: TimeAxes, trials: Trials, by_chunk: Collection[str]
    ) -> None:
        self.trials = trials
        self.timings: dict[str, Timing] = {
            source.name: None if axis is None else Steps(axis)
            for source, axis in zip(graph.inputs, time_axes, strict=True)
        }
        self.nodes: list[Node] = []
        self.stateful: set[str] = set()
        self.stepwise: set[str] = set()
        self._from_data = set(self.timings)
        outputs, chunkwise = set(graph.outputs.values()), set[str]()
        for node in graph.nodes:
            if self._from_data.intersection(node.reads(without=node.layer.shape_inputs)):
                self._from_data.update(node.outputs)
            try:
                unread = (*node.layer.shape_inputs, *node.layer.padding_inputs)
                if chunkwise.intersection(node.reads(without=unread)):
                    raise RefusalError
                nodes = self._follow(node)
                for name in outputs.intersection(node.outputs):
                    self._check_output(name)
            except RefusalError as reason:
                if node.name not in by_chunk:
                    raise RefusalError(f"{node} {reason}.") from None
                chunkwise.update(node.outputs)
                nodes = [node]
            self.nodes += nodes
            self.stateful.update(new.name for new in nodes if not isinstance(new.layer, tl.Cell))

    def _follow(self, node: Node) -> list[Node]:
        """Note how a node's outputs lie in time, and return the nodes that take its place."""
        layer, trials = node.layer, self.trials
        if trials.short[node.outputs[0]].value is not None:
            return [node]  # It is folded. What matters is whether anything reads it as data.
        unread = (*layer.shape_inputs, *layer.value_inputs, *layer.padding_inputs)
        data = {
            position: self._timing(name)
            for position, name in enumerate(node.inputs)
            if name and position not in unread
        }
        timed = {position: steps for position, steps in data.items() if isinstance(steps, Steps)}
        weights = [self._timing(use.name) for use in node.parameters.values()]
        if any(isinstance(timing, Steps) for timing in weights):
            raise RefusalError("has a weight that is computed from several steps")
        grows = any(trials.axes_of_time(name) for name in node.outputs)
        if LATEST in (*data.values(), *weights):
            if timed or grows:
                raise RefusalError("looks ahead: it gives earlier steps a value from the last one")
            self._refuse_lengths(node)
            return self._settle(node, LATEST)
        if not timed and not grows:
            self._refuse_lengths(node)
            self._settle(node, None)
            if any(map(trials.axes_of_time, node.reads())) and self._mixing(node, data) is None:
                probe(node, self.timings, trials)  # It may compute from the length.
            return [node]
        if isinstance(layer, tl.Cell) and 0 in timed and timed[0].axis == 1:
            return self._follow_cell(node, timed)
        if timed and layer.is_view(trials.site(node)):
            self.stepwise.add(node.name)
            return self._settle(node, self._reshaped(node, timed[0]))
        return self._follow_declared(node, data, timed)

    def _follow_declared(
        self, node: Node, data: Mapping[int, Timing], timed: Mapping[int, Steps]
    ) -> list[Node]:
        """Follow a layer by the axes that it mixes. `timed` is the part of `data` that has time."""
        mixing, specs = self._mixing(node, timed or data), self.trials.inputs_of(node)[0]
        first = next(iter(timed.values()), Steps(0))
        if any(steps.inner != first.inner for steps in timed.values()):
            raise RefusalError("joins values whose steps do not line up")
        first = attrs.evolve(first, spoiled=max((s.spoiled for s in timed.values()), default=0))
        if mixing is None or (not isinstance(node.layer, tl.Cell) and node.layer.state(*specs)):
            return self._try(node, first)
        if not timed and any(mixing.values()):
            raise RefusalError(_POSITIONS)
        if any(steps.axis in mixing[at] for at, steps in timed.items()):
            rule = rule_for(node, timed)
            self._refuse_merged(node.inputs[min(timed)], first)
            rewrite = rule(node, first, self.trials)
            self._settle(node, rewrite.timing)
            return list(rewrite.nodes)
        if not isinstance(node.layer, tl.layers.Expand):
            self._refuse_lengths(node)
        for name in node.outputs:
            steps = self._placed(name, first) if timed else self._unchanging(name)
            self.timings[name] = steps
        self.stepwise.add(node.name)
        return [node]

    def _follow_cell(self, node: Node, timed: Mapping[int, Steps]) -> list[Node]:
        cell: tl.Cell = node.layer  # type: ignore[assignment]
        self._refuse_merged(node.inputs[0], timed[0])
        if timed[0].extra:
            raise RefusalError("runs over padding, which would enter its state. Cut that off first")
        learned = not self._from_data.intersection(cell.by_role(node.inputs).initial_state)
        nodes = carry_cell(node, self.trials.short, learned=learned)
        self._settle(node, LATEST)
        if cell.return_sequences:
            self.timings[node.outputs[0]] = Steps(1)
        self.stateful.add(node.name)
        return nodes

    def _try(self, node: Node, steps: Steps) -> list[Node]:
        """Decide about a layer by running it."""
        for name in node.outputs:
            has_time = self.trials.axes_of_time(name)
            self.timings[name] = self._placed(name, steps) if has_time else LATEST
        probe(node, self.timings, self.trials)
        return [node]

    def _timing(self, name: str) -> Timing:
        """Return how a value lies in time. A folded one may have the axis, if it never changes."""
        if not self.trials.follows_length(name):
            return self.timings.get(name)
        steps = self._unchanging(name)
        values = [np.asarray(specs[name].value) for specs in (self.trials.short, self.trials.long)]
        start = values[0].take([0], steps.axis)
        if not all((value == start).all() for value in values):
            raise RefusalError(_POSITIONS)
        return steps

    def _unchanging(self, name: str) -> Steps:
        """Return the timing of a value that is the same all along its time axis."""
        trials, axes = self.trials, self.trials.axes_of_time(name)
        if len(axes) != 1:
            raise RefusalError(_POSITIONS)
        short, long = (specs[name].shape[axes[0]] for specs in (trials.short, trials.long))
        each = max((long - short) // (trials.lengths[1] - trials.lengths[0]), 1)
        return self._placed(name, Steps(0, extra=max(short // each - trials.lengths[0], 0)))

    def _placed(self, name: str, steps: Steps) -> Steps:
        """Return `steps` on the one axis of a value that follows time."""
        trials, axes = self.trials, self.trials.axes_of_time(name)
        if len(axes) > 1:
            raise RefusalError("pairs each step with every other, as self-attention does")
        if axes:
            sizes = (specs[name].shape[axes[0]] for specs in (trials.short, trials.long))
            counts = {
                size / ((length + steps.extra) * steps.inner)
                for size, length in zip(sizes, trials.lengths, strict=True)
            }
            if len(counts) == 1 and counts.pop().is_integer():
                return attrs.evolve(steps, axis=axes[0])
        raise RefusalError("changes the number of steps")

    def _reshaped(self, node: Node, steps: Steps) -> Steps:
        """A view keeps the number of elements that lie in memory between one step and the next."""
        before, after = (self.trials.short[str(ends[0])] for ends in (node.inputs, node.outputs))
        stride = steps.inner * math.prod(before.shape[steps.axis + 1 :])
        axis = self._placed(node.outputs[0], attrs.evolve(steps, inner=1)).axis
        inner, rest = divmod(stride, math.prod(after.shape[axis + 1 :]) or 1)
        places = self.trials.lengths[0] + steps.extra
        if rest or not inner or after.shape[axis] % (places * inner):
            raise RefusalError(
                "moves elements from one step to another. Use Transpose to swap axes"
            )
        return self._placed(node.outputs[0], attrs.evolve(steps, inner=inner))

    def _check_output(self, name: str) -> None:
        steps = self._timing(name)
        if isinstance(steps, Steps) and steps.extra:
            raise RefusalError(f"gives {steps.extra} more steps than the input has. Cut them off")

    def _refuse_merged(self, name: str | None, steps: Steps) -> None:
        size = self.trials.short[str(name)].shape[steps.axis]
        if size != self.trials.lengths[0] + steps.extra:
            raise RefusalError("runs along an axis into which time has been merged with another")

    def _refuse_lengths(self, node: Node) -> None:
        """Refuse a node with a setting, such as a bound or a size, that follows the length."""
        settings = [name for at, name in enumerate(node.inputs) if at in node.layer.value_inputs]
        if any(name and self.trials.follows_length(name) for name in settings):
            raise RefusalError(_POSITIONS)

    def _mixing(self, node: Node, positions: Collection[int]) -> dict[int, set[int]] | None:
        """Return the axes that a layer mixes in each of these inputs, if it declares them all."""
        specs = self.trials.inputs_of(node)[0]
        found = {position: mixed_axes(node.layer, specs, position) for position in positions}
        known = {position: axes for position, axes in found.items() if axes is not None}
        return known if len(known) == len(found) and found else None

    def _settle(self, node: Node, timing: Timing) -> list[Node]:
        """Give all of a node's outputs one timing, and keep the node as it is."""
        self.timings.update(dict.fromkeys(node.outputs, timing))
        return [node]
