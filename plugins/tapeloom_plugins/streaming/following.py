"""Following the time axis through a graph, node by node."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.streaming import rewriting, windows
from tapeloom_plugins.streaming.counting import CLOCK, ByRow, Clock, Positions, Running
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.streaming.lengths import lengths_of
from tapeloom_plugins.streaming.rewriting import Rewrite
from tapeloom_plugins.streaming.specs import Specs, alone, batch_axis_of, origins
from tapeloom_plugins.streaming.timing import LATEST, TIME, RefusalError, Steps, Timing
from tapeloom_plugins.streaming.tracing import refuse_summing_up, require_stepwise

_LENGTH = "depends on the sequence's length, which a chunk does not know. Feed it as an input"
_RULES: dict[str, Callable[[Rewrite], Timing]] = {
    "Conv": windows.carry_window,
    "MaxPool": windows.carry_window,
    "AveragePool": windows.carry_window,
    "ConvTranspose": windows.carry_spread,
    "Windows": windows.carry_frames,
    "Pad": windows.carry_padding,
    "Slice": windows.follow_slice,
    "Gather": windows.follow_gather,
    "CumSum": functools.partial(rewriting.carry_total, np.add, 0.0),
    "CumProd": functools.partial(rewriting.carry_total, np.multiply, 1.0),
    "CumMax": functools.partial(rewriting.carry_total, np.maximum, -np.inf),
}


class Follower:
    """One pass over a graph, which raises a `RefusalError` at the first node that cannot stream.

    Args:
        by_chunk: Nodes that may mix a chunk's steps, because only a loss or a shape reads them.

    Attributes:
        timings: How each value lies in time.
        nodes: The graph's nodes, rewritten to carry their state.
        stateful: The names of those that are to be given state, with the `rate` that each reads.
    """

    def __init__(self, specs: Specs, by_chunk: Collection[str]) -> None:
        self.specs, graph = specs, specs.graph
        self.timings: dict[str, Timing] = {
            source.name: None if axis is None else Steps(axis)
            for source, axis in zip(graph.inputs, specs.input_axes, strict=True)
        }
        self.nodes: list[Node] = []
        self.stateful: dict[str, Fraction] = {}
        self._origins = origins(graph)
        chunkwise = set[str]()
        for node in graph.nodes:
            unread = (*node.layer.shape_inputs, *node.layer.padding_inputs)
            try:
                if chunkwise.intersection(node.reads(without=unread)):
                    raise RefusalError
                nodes = self._follow(node)
                if node.name in by_chunk and self._needs_the_start(node, nodes):
                    raise RefusalError
                for name in (name for name in node.outputs if name in graph.outputs.values()):
                    nodes = self._giving_output(name, nodes)
            except RefusalError as reason:
                if node.name not in by_chunk:
                    raise RefusalError(f"{node} {reason}.") from None
                chunkwise.update(node.outputs)
                nodes = self._keep(node, None)
            self.nodes += nodes
        if any(CLOCK in node.inputs for node in self.nodes):
            source, time = specs.leading
            clock = Clock(f"{source.name}.position", time or 0, batch_axis_of(source, time))
            self.nodes.insert(0, Node(CLOCK, clock, (source.name,), (CLOCK,)))
            self.stateful[CLOCK] = Fraction(1)

    def _follow(self, node: Node) -> list[Node]:
        """Note how a node's outputs lie in time, and return the nodes that take its place."""
        layer, specs = node.layer, self.specs
        grows = any(map(specs.axes_of_time, node.outputs))
        if specs[node.outputs[0]].value is not None and not grows:
            return self._keep(node, None)  # What matters is whether anything reads it as data.
        unread = (*layer.shape_inputs, *layer.value_inputs, *layer.padding_inputs)
        data = {at: self._timing(k) for at, k in enumerate(node.inputs) if k and at not in unread}
        timed = {at: steps for at, steps in data.items() if isinstance(steps, Steps)}
        weights = [self._timing(use.name) for use in node.parameters.values()]
        if any(isinstance(timing, Steps) for timing in weights):
            raise RefusalError("has a weight that is computed from several steps")
        if LATEST in (*data.values(), *weights):
            if timed or grows:
                raise RefusalError("looks ahead: it gives earlier steps a value from the last one")
            self._refuse_length(node)
            return self._keep(node, LATEST)
        if timed and layer.is_view(specs.site(node)):
            return self._keep(node, self._reshaped(node, timed[0]))
        if timed and self._recurs(node, timed):
            return self._follow_recurrence(node, timed)
        if isinstance(layer, tl.layers.Range) and specs.follows_length(node.inputs[1]):
            return self._follow_range(node)
        shaped = [at for at in layer.shape_inputs if specs.axes_of_time(node.inputs[at])]
        inputs = specs.inputs_of(node)
        mixing = {at: mixed_axes(layer, inputs, at) for at in (*(timed or data), *shaped)}
        if any(steps.axis in (mixing[at] or ()) for at, steps in timed.items()):
            return self._follow_mixing(node, timed)
        if not isinstance(layer, tl.layers.Expand):
            self._refuse_length(node)
        if not (timed or grows or shaped):
            return self._keep(node, None)
        if None in mixing.values():
            require_stepwise(node, specs)
        elif grows and not timed and any(mixing.values()):
            raise RefusalError(_LENGTH)
        return self._follow_stepwise(node, timed)

    def _follow_stepwise(self, node: Node, timed: Mapping[int, Steps]) -> list[Node]:
        specs, result, nodes = self.specs, node.outputs[0], []
        steps, inputs = self._joined(timed) if timed else None, list(node.inputs)
        counts = {at: each for at, each in timed.items() if each.kind == "positions"}
        if steps and counts and (steps.kind == "data" or specs.batch_axis(result) is not None):
            self._refuse_chunk_lengths(node, timed)
            steps, rank = attrs.evolve(steps, kind="data"), specs[result].ndim
            for at, each in counts.items():
                axis, name = each.axis + rank - specs[inputs[at]].ndim, f"{node.name}/rows {at}"
                layer = ByRow(axis, specs.rows_axis(result, axis), rank)
                nodes.append(Node(name, layer, (inputs[at], CLOCK), (name,)))
                inputs[at] = name
        for name in node.outputs:
            if specs.axes_of_time(name):
                self.timings[name] = self._placed(name, steps) if steps else self._constant(name)
            elif steps and mixed_axes(node.layer, specs.inputs_of(node), min(timed)) is not None:
                raise RefusalError("joins time to an axis of a fixed size")
        return [*nodes, attrs.evolve(node, inputs=tuple(inputs))]

    def _follow_mixing(self, node: Node, timed: Mapping[int, Steps]) -> list[Node]:
        """Apply the rule for a layer that mixes the steps of its `timed` inputs, or refuse it."""
        layer, first = node.layer, min(timed)
        rules = (rule for k, rule in _RULES.items() if isinstance(layer, getattr(tl.layers, k)))
        rule = next(rules, None)
        if list(timed) != [0] or (hasattr(layer, "window") and timed[0].axis < 2):
            rule = None
        if isinstance(layer, tl.layers.Concatenate) and first == len(node.inputs) - 1:
            rule = windows.carry_joined
        if isinstance(layer, tl.layers.MultiHeadAttention):
            rule = functools.partial(rewriting.carry_keys, timed)
        if rule is None:
            raise RefusalError(
                "mixes steps, so it looks ahead or needs more than can be carried. Only "
                "recurrences, windows, running sums and causal attention may reach across time"
            )
        rewrite = self._rewrite(node, timed)
        self._refuse_merged(node, timed)
        self.timings[node.outputs[0]] = rule(rewrite)
        return self._with_state(rewrite)

    def _rewrite(self, node: Node, timed: Mapping[int, Steps]) -> Rewrite:
        steps = attrs.evolve(self._joined(timed), kind="data")
        return Rewrite(node, self.specs, str(node.inputs[min(timed)]), steps)

    def _with_state(self, rewrite: Rewrite) -> list[Node]:
        self.stateful |= {node.name: rewrite.steps.rate for node in rewrite.nodes}
        return rewrite.nodes

    def _recurs(self, node: Node, timed: Mapping[int, Steps]) -> bool:
        """Whether a node has state of its own along time. A cell may run along another axis."""
        if hasattr(node.layer, "by_role"):
            return 0 in timed and timed[0].axis == 1
        return bool(node.layer.state(*self.specs.inputs_of(node)))

    def _follow_recurrence(self, node: Node, timed: Mapping[int, Steps]) -> list[Node]:
        layer, specs, rewrite = node.layer, self.specs, self._rewrite(node, timed)
        if any(each.kind == "positions" for each in timed.values()):
            raise RefusalError("runs over positions that have no batch axis. Give them one")
        if isinstance(layer, Recurring):
            if not layer.is_causal:
                raise RefusalError(rewriting.BACKWARD)
            if any(layer.free_axes(at) < 2 or steps.axis != 1 for at, steps in timed.items()):
                raise RefusalError("looks ahead: its step reads a whole sequence from outside")
        if hasattr(layer, "by_role"):
            self._refuse_merged(node, timed)
        else:
            refuse_summing_up(node, specs)
        started = rewriting.restarted(timed, rewrite)
        if isinstance(layer, tl.Cell):
            learned = not any(self._origins[k] for k in layer.by_role(node.inputs).initial_state)
            rewrite.nodes += rewriting.carry_cell(started, specs, learned=learned)
        else:
            rewrite.nodes.append(started)
        for name in node.outputs:
            has_time = specs.axes_of_time(name)
            self.timings[name] = self._placed(name, rewrite.steps) if has_time else LATEST
        return self._with_state(rewrite)

    def _follow_range(self, node: Node) -> list[Node]:
        (start, _, stride), (name,) = node.inputs, node.outputs
        if self.specs.follows_length(start) or self.specs.follows_length(stride):
            raise RefusalError(_LENGTH)
        steps = self.timings[name] = attrs.evolve(self._constant(name), kind="positions")
        # Its stop may be a formula in the input's length, which fails in a chunk if it lags.
        alike = (
            (other, each)
            for other, each in self.timings.items()
            if isinstance(each, Steps) and each.kind == "data" and each.grid == steps.grid
            if self.copies(other, each) == 1
        )
        rewrite = Rewrite(node, self.specs, *next(alike, (name, steps)))
        rewriting.count_from_start(rewrite)
        return rewrite.nodes

    def _keep(self, node: Node, timing: Timing) -> list[Node]:
        """Give all of a node's outputs one timing, and keep the node as it is."""
        self.timings |= dict.fromkeys(node.outputs, timing)
        return [node]

    def _timing(self, name: str) -> Timing:
        timing = self.timings.get(name)
        if not isinstance(timing, Steps) and self.specs.follows_length(name):
            raise RefusalError(_LENGTH)
        return timing

    def _joined(self, timed: Mapping[int, Steps]) -> Steps:
        """Return the timing of what is computed from the same places of several values."""
        moving = [steps for steps in timed.values() if steps.kind != "constant"]
        moving = sorted(moving or timed.values(), key=lambda steps: steps.kind != "data")
        if any(steps.grid != moving[0].grid for steps in moving):
            raise RefusalError("joins values whose steps do not line up")
        ready = functools.reduce(sizes.minimum, (steps.ready for steps in moving))
        return attrs.evolve(moving[0], ready=ready)

    def _constant(self, name: str) -> Steps:
        """Return the timing of a value that has a time axis only by its shape."""
        axis = self._time_axis(name)
        size = self.specs[name].shape[axis]
        rate = self.specs.rate(size)
        whole = self.specs.surplus(size, rate) or 0
        steps = Steps(axis, rate, max(whole, 0), max(-whole, 0), alone(size, TIME), 1, "constant")
        return self._placed(name, steps)

    def _time_axis(self, name: str) -> int:
        if len(axes := self.specs.axes_of_time(name)) > 1:
            raise RefusalError(
                "pairs each step with every other. For self-attention, use "
                "MultiHeadAttention(causal=True)"
            )
        if not axes:
            raise RefusalError("gives time a fixed size")
        return axes[0]

    def copies(self, name: str | None, steps: Steps) -> sizes.Length | None:
        """Return how many sequences lie end to end on a value's time axis, if whole ones do."""
        size = self.specs.long(self.specs[name].shape[steps.axis])
        places = self.specs.long(steps.places(TIME) + steps.whole) * steps.inner
        count = size // places if steps.rate > 0 else TIME
        return count if count * places == size and not self.specs.follows_time(count) else None

    def _placed(self, name: str, steps: Steps) -> Steps:
        """Return `steps` on the one axis of a value that follows time."""
        steps = attrs.evolve(steps, axis=self._time_axis(name))
        if self.copies(name, steps) is None:
            raise RefusalError(_LENGTH)
        return steps

    def _reshaped(self, node: Node, steps: Steps) -> Steps:
        """A view keeps the order of elements, so each place gets its share of those of a step."""
        before, after = self.specs[node.inputs[0]], self.specs[node.outputs[0]]
        axis = self._time_axis(node.outputs[0])
        stride = steps.inner * math.prod(before.shape[steps.axis + 1 :])
        block = math.prod(after.shape[axis + 1 :]) or 1
        result = None
        if isinstance(inner := stride // block, sizes.Size) and inner * block == stride:
            result = attrs.evolve(steps, inner=inner)
        else:
            common = sizes.free_axes([stride, block])
            ones = dict.fromkeys(common, 1)
            factor = Fraction(sizes.evaluate(stride, ones), sizes.evaluate(block, ones))
            if stride * factor.denominator == block * factor.numerator:
                result = steps.regrouped(factor)
        if result is None or self.copies(node.outputs[0], attrs.evolve(result, axis=axis)) is None:
            raise RefusalError(
                "moves elements from one step to another. Use Transpose to swap axes"
            )
        return attrs.evolve(result, axis=axis)

    def _needs_the_start(self, node: Node, nodes: list[Node]) -> bool:
        """Whether a node counts from the sequence's start, which a loss does from the window's."""
        if any(isinstance(new.layer, Running | Positions) for new in nodes):
            return True
        steps = self.timings.get(node.outputs[0])
        grids = [s.grid for s in map(self.timings.get, node.reads()) if isinstance(s, Steps)]
        is_new = isinstance(steps, Steps) and steps.grid not in grids
        return is_new and bool(steps.lag or steps.rate.denominator > 1)  # type: ignore[union-attr]

    def _giving_output(self, name: str, nodes: list[Node]) -> list[Node]:
        """Check one of the model's outputs, and let its `nodes` give zeros in its blank places."""
        if not isinstance(steps := self._timing(name), Steps):
            return nodes
        if steps.extra:
            raise RefusalError(f"gives {steps.extra} more steps than the input has. Cut them off")
        if steps.kind == "positions":
            raise RefusalError("gives positions that have no batch axis. Give them one")
        if not steps.lag:
            return nodes
        last = Node(raw := f"{name}/with blanks", tl.layers.Identity(), (raw,), (name,))
        rewrite = Rewrite(last, self.specs, name, steps)
        rewrite.finish(last.layer, rewrite.blanked(raw))
        renamed = (
            attrs.evolve(node, outputs=tuple(raw if k == name else k for k in node.outputs))
            for node in nodes
        )
        return [*renamed, *rewrite.nodes]

    def _refuse_merged(self, node: Node, timed: Mapping[int, Steps]) -> None:
        for at, steps in timed.items():
            is_merged = steps.inner != 1 or self.copies(node.inputs[at], steps) != 1
            if is_merged or steps.kind == "positions":
                raise RefusalError(
                    "runs along an axis into which time has been merged with another"
                )

    def _refuse_length(self, node: Node) -> None:
        """Refuse a node with a setting, such as a bound or a size, that follows the length."""
        settings = (name for at, name in enumerate(node.inputs) if at in node.layer.value_inputs)
        if any(map(self.specs.follows_length, settings)):
            raise RefusalError(_LENGTH)

    def _refuse_chunk_lengths(self, node: Node, timed: Collection[int]) -> None:
        """Refuse to compare positions, which count from the start, with a chunk's `lengths`."""
        given = (self._origins[lengths_of(other)] for other in self.specs.graph.nodes)
        others = (self._origins[name] for at, name in enumerate(node.inputs) if at not in timed)
        if set[str]().union(*given).intersection(set[str]().union(*others)):
            raise RefusalError(
                "joins positions, which count from the sequence's start, to lengths, which are a "
                "chunk's. Leave the padding to the layers that take lengths"
            )
