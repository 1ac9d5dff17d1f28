"""The graph for single steps, in which a dilated window costs its taps and not its whole span.

The history in front of such a window becomes a ring that stays where it is, and the window loses
its dilation, since the ring hands it just the steps that it reads.
"""

import collections
import functools
from collections.abc import Collection, Mapping

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node, Passes, sizes
from tapeloom_plugins.layers.convolution.layers import Conv
from tapeloom_plugins.layers.convolution.window import per_axis
from tapeloom_plugins.layers.pooling.layers import Pool
from tapeloom_plugins.streaming.carriers import History
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.streaming.specs import Specs, settled
from tapeloom_plugins.streaming.timing import TIME


@attrs.frozen
class Taps(tl.Layer):
    """Every `dilation`th step of a `History` for one new step. Its scratch holds a `Ring`."""

    history: History
    dilation: int

    stochastic = True

    def output(self, x: tl.Spec) -> tl.Spec:
        shape = list(x.shape)
        shape[self.history.axis] = self.history.length // self.dilation + 1
        return x.with_shape(*shape)

    def prepare(self, call: tl.Call) -> Passes:
        ring = call.scratch["ring"] = Ring(call, self.history, self.dilation)  # type: ignore[assignment]
        return ring.step, lambda: None


class Ring:
    """A history's steps, time first, each stored twice, so that any span of them is one slice."""

    def __init__(self, call: tl.Call, history: History, dilation: int) -> None:
        self._xp, self._history, self._dilation = call.xp, history, dilation
        self._x, self._taps = (a.swapaxes(0, history.axis) for a in (call.input, call.output))
        blocks = history.state(call.site.inputs[0])
        self.shapes = {call.site.node.state_key(role): shape for role, shape in blocks.items()}
        self._span, self._next = history.length + 1, 0  # The history follows the next step's place.
        self._steps = call.xp.zeros((2 * self._span, *self._x.shape[1:]), self._x.dtype)

    def step(self) -> None:
        """Take in the call's input, and give its output."""
        self._steps[self._next :: self._span] = self._x
        self._next = start = (self._next + 1) % self._span
        self._taps[...] = self._steps[start : start + self._span : self._dilation]

    def rewind(self) -> None:
        """Take back the latest step. It overwrote one that the history no longer had."""
        self._next = (self._next - 1) % self._span

    def read(self) -> dict[str, tl.Array]:
        """Return the state that the `History` would have."""
        state = {k: self._xp.ones(shape, self._steps.dtype) for k, shape in self.shapes.items()}
        steps = self._by_time(next(iter(state.values())))
        steps[...] = self._steps[self._next + 1 : self._next + self._span]
        return state

    def write(self, state: Mapping[str, tl.Array]) -> None:
        """Undo `read`. What `state` lacks starts afresh."""
        xp, self._next = self._xp, 0
        steps, *flag = (xp.asarray(state.get(k, xp.zeros(n))) for k, n in self.shapes.items())
        for started in flag:
            steps = xp.where(
                started.reshape(-1, *[1] * (steps.ndim - 1)), steps, self._history.fill
            )
        for half in self._steps.reshape(2, -1, *self._steps.shape[1:]):
            half[1:] = self._by_time(steps)

    def _by_time(self, block: tl.Array) -> tl.Array:
        """See a block of state with the input's axes, but time first."""
        history = self._history
        return self._xp.moveaxis(block, 0, history.batch_axis).swapaxes(0, history.axis)  # type: ignore[no-any-return]


def for_single_steps(specs: Specs, stateful: Collection[str]) -> Graph:
    """Return a plan's graph with rings. If no window gains by one, return it as it is."""
    graph, readers = specs.graph, collections.defaultdict[str, list[Node]](list)
    for reader in graph.nodes:
        for name in reader.reads():
            readers[name].append(reader)

    def next_along_time(node: Node) -> Node | None:
        """Return the one node that a result goes to, past any that treat each step by itself."""
        name = node.outputs[0]
        if len(readers[name]) != 1 or name in graph.outputs.values():
            return None
        (node,) = readers[name]
        is_stepwise = node.name not in stateful or type(node.layer) is tl.layers.Identity
        is_single = len(node.inputs) == len(node.outputs) == 1
        return next_along_time(node) if is_stepwise and is_single else node

    def places(name: str | None) -> list[sizes.Length]:
        return [specs[name].shape[axis] for axis in specs.axes_of_time(name)]

    changed: dict[str, Node] = {}
    for source in graph.nodes:
        if not isinstance(history := source.layer, History) or isinstance(history.fill, str):
            continue
        node = next_along_time(source)
        if not node or history.is_wide or not isinstance(layer := node.layer, Conv | Pool):
            continue
        x, at = node.inputs[0], specs.axes_of_time(node.inputs[0])[0] - 2
        window = settled(functools.partial(layer.window, specs[x]))
        time, padding = window[at], [(axis.before, axis.after) for axis in window]
        is_one_span = places(source.inputs[0]) == [TIME] and places(x) == [TIME + time.span - 1]
        is_one_span = is_one_span and history.length == time.span - 1
        if at < 0 or time.dilation == 1 or not is_one_span or sizes.free_axes(sum(padding, ())):
            continue
        if time.after:  # Padding at both ends, with a cut after it, as PyTorch users write it.
            cut = next_along_time(node)
            if not cut or not isinstance(cut.layer, tl.layers.Slice):
                continue
            cut_axes = mixed_axes(cut.layer, specs.inputs_of(cut), 0) or ()
            if len(cut_axes) != 1 or places(cut.outputs[0]) != [TIME]:
                continue
            changed[cut.name] = Node(cut.name, tl.layers.Identity(), cut.inputs[:1], cut.outputs)
        dilation = list(per_axis("dilation", layer.dilation, len(window)))
        dilation[at], padding[at] = 1, (0, 0)
        layer = attrs.evolve(layer, dilation=tuple(dilation), padding=tuple(padding))
        changed[node.name] = attrs.evolve(node, layer=layer)
        changed[source.name] = attrs.evolve(source, layer=Taps(history, time.dilation))
    nodes = tuple(changed.get(node.name, node) for node in graph.nodes)
    return attrs.evolve(graph, nodes=nodes) if changed else graph
