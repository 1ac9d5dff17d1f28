"""The graph for single steps, in which a dilated window costs its taps and not its whole span.

The history in front of such a window becomes a ring that stays where it is, and the window loses
its dilation, since the ring hands it just the steps that it reads.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node, Passes, sizes
from tapeloom_plugins.layers.convolution.layers import Conv
from tapeloom_plugins.layers.convolution.window import per_axis
from tapeloom_plugins.layers.pooling.layers import Pool
from tapeloom_plugins.streaming.carriers import History
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.streaming.following import Follower
from tapeloom_plugins.streaming.specs import settled
from tapeloom_plugins.streaming.timing import Steps


@attrs.frozen
class Taps(tl.Layer):
    """Every `dilation`th step of a `History` for one new step. It keeps the history itself."""

    history: History
    dilation: int

    stochastic = True

    def output(self, x: tl.Spec) -> tl.Spec:
        shape = list(x.shape)
        shape[self.history.axis] = self.history.length // self.dilation + 1
        return x.with_shape(*shape)

    def prepare(self, call: tl.Call) -> Passes:
        span, dilation = self.history.length + 1, self.dilation
        x, taps = (array.swapaxes(0, self.history.axis) for array in (call.input, call.output))
        ring = call.scratch["ring"] = _Ring(call.xp.zeros((2 * span, *x.shape[1:]), x.dtype))  # type: ignore[assignment]
        steps = ring.steps

        def forward() -> None:
            steps[ring.newest :: span] = x
            ring.newest = start = (ring.newest + 1) % span
            taps[...] = steps[start : start + span : dilation]

        return forward, lambda: None


@attrs.define
class _Ring:
    """Steps, time first, each stored twice, so that any span of them is one slice.

    Attributes:
        newest: Where the next step goes. The history follows that place.
    """

    steps: tl.Array
    newest: int = 0


def read_rings(calls: Sequence[tl.Call]) -> dict[str, tl.Array]:
    """Return what the rings hold, as the state of the `History` layers that they stand for."""
    state: dict[str, tl.Array] = {}
    for call, layer, ring in _rings(calls):
        shapes = layer.state(call.site.inputs[0])
        arrays = [call.xp.ones(shape, ring.steps.dtype) for shape in shapes.values()]
        layer.by_time(call.xp, arrays[0])[...] = ring.steps[ring.newest + 1 :][: layer.length]
        state.update(zip(map(call.site.node.state_key, shapes), arrays, strict=True))
    return state


def write_rings(calls: Sequence[tl.Call], state: Mapping[str, tl.Array]) -> None:
    """Undo `read_rings`. What `state` lacks starts afresh."""
    for call, layer, ring in _rings(calls):
        xp, roles = call.xp, layer.state(call.site.inputs[0])
        history, *flag = (
            xp.asarray(state.get(call.site.node.state_key(role), xp.zeros(shape)))
            for role, shape in roles.items()
        )
        for started in flag:
            history = xp.where(started.reshape(-1, *[1] * (history.ndim - 1)), history, layer.fill)
        ring.newest = 0
        for half in ring.steps.reshape(2, -1, *ring.steps.shape[1:]):
            half[1:] = layer.by_time(xp, history)


def rewind_rings(calls: Sequence[tl.Call]) -> None:
    """Take back the latest step. It overwrote one that the history no longer had."""
    for _, layer, ring in _rings(calls):
        ring.newest = (ring.newest - 1) % (layer.length + 1)


def _rings(calls: Sequence[tl.Call]) -> Iterator[tuple[tl.Call, History, Any]]:
    for call in calls:
        if isinstance(layer := call.site.node.layer, Taps):
            yield call, layer.history, call.scratch["ring"]


def for_single_steps(graph: Graph, follower: Follower) -> Graph:
    """Return a rewritten graph with rings. If no window gains by one, return it as it is."""
    nodes, timings = {node.name: node for node in graph.nodes}, follower.timings
    makers = {node.outputs[0]: node for node in graph.nodes}
    readers = collections.defaultdict[str, list[Node | None]](list)
    for reader in graph.nodes:
        for name in reader.reads():
            readers[name].append(reader)
    for name in graph.outputs.values():
        readers[name].append(None)

    def before(node: Node) -> Node | None:
        name = str(node.inputs[0])
        return makers.get(name) if len(readers[name]) == 1 else None

    def after(node: Node) -> Node | None:
        return readers[node.outputs[0]][0] if len(readers[node.outputs[0]]) == 1 else None

    def beyond(node: Node, neighbour: Callable[[Node], Node | None]) -> Node | None:
        """Pass over the nodes that do the same to any number of steps."""
        found = neighbour(node)
        while found and len(found.inputs) == len(found.outputs) == 1:
            if found.name not in follower.stepwise and type(found.layer) is not tl.layers.Identity:
                break
            found = neighbour(found)
        return found

    for old in follower.specs.graph.nodes:
        node, steps = nodes.get(old.name), timings.get(old.outputs[0])
        if not (node and isinstance(node.layer, Conv | Pool) and isinstance(steps, Steps)):
            continue
        source = beyond(node, before)
        if steps.axis < 2 or not source or not isinstance(history := source.layer, History):
            continue
        layer: Any = node.layer
        x, at = follower.specs[old.inputs[0]], steps.axis - 2
        window = list(settled(functools.partial(old.layer.window, x)))  # type: ignore[attr-defined]
        time = window[at]
        fits = history.length == time.span - 1 and not history.overlap and steps.rate == 1
        fits = fits and not sizes.free_axes(n for a in window for n in (a.before, a.after))
        if time.dilation == 1 or not fits or history.fill in ("edge", "given"):
            continue
        if time.after:  # Padding at both ends, with a cut after it, as PyTorch users write it.
            cut = beyond(node, after)
            if not cut or not _cuts_only_padding(cut, follower):
                continue
            nodes[cut.name] = Node(cut.name, tl.layers.Identity(), cut.inputs[:1], cut.outputs)
        window[at] = attrs.evolve(time, before=0, after=0)
        dilation = list(per_axis("dilation", layer.dilation, len(window)))
        dilation[at] = 1
        padding = tuple((axis.before, axis.after) for axis in window)
        layer = attrs.evolve(layer, dilation=tuple(dilation), padding=padding)
        nodes[node.name] = attrs.evolve(node, layer=layer)
        nodes[source.name] = attrs.evolve(source, layer=Taps(history, time.dilation))
    if tuple(nodes.values()) == graph.nodes:
        return graph
    return attrs.evolve(graph, nodes=tuple(nodes.values()))


def _cuts_only_padding(node: Node, follower: Follower) -> bool:
    if not isinstance(node.layer, tl.layers.Slice):
        return False
    steps, specs = follower.timings[node.outputs[0]], follower.specs.inputs_of(node)
    is_exact = isinstance(steps, Steps) and not steps.extra
    return is_exact and len(mixed_axes(node.layer, specs, 0) or ()) == 1
