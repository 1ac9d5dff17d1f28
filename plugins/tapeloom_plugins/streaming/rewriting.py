"""The layers that reach across time in a way that can be carried, and what stands in for each."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.layers.convolution.layers import Conv
from tapeloom_plugins.layers.pooling.layers import AveragePool, MaxPool
from tapeloom_plugins.layers.shapes.cutting import ENDLESS, Slice
from tapeloom_plugins.layers.shapes.indexing import Gather
from tapeloom_plugins.layers.shapes.padding import Pad
from tapeloom_plugins.streaming.carriers import Begin, History, Keep, Resume
from tapeloom_plugins.streaming.timing import LATEST, RefusalError, Steps, Timing
from tapeloom_plugins.streaming.trials import Specs, Trials

_Setting = TypeVar("_Setting")


@attrs.frozen
class Rewrite:
    """The nodes that take one node's place, and how its first output lies in time."""

    nodes: Sequence[Node]
    timing: Timing


def carry_window(node: Node, steps: Steps, trials: Trials) -> Rewrite:
    """Give a convolution or a pool the steps before the chunk, in place of its padding."""
    layer: Any = node.layer
    windows = [layer.window(inputs[0]) for inputs in trials.inputs_of(node)]
    time = windows[0][steps.axis - 2]
    if time.stride != 1:
        raise RefusalError(f"has a stride of {time.stride} along time. Only a stride of 1 streams")
    timing = steps.changed(time.before, time.after, time.span)
    if not time.before:
        return Rewrite([node], timing)
    padding = list(_settled([[(axis.before, axis.after) for axis in each] for each in windows]))
    padding[steps.axis - 2] = (0, time.after)
    fill = -math.inf if isinstance(layer, MaxPool) else 0.0
    history = _history(node, time.before, fill, steps, trials)
    layer = attrs.evolve(layer, padding=tuple(padding))
    window = attrs.evolve(node, layer=layer, inputs=history.outputs)
    if not isinstance(layer, AveragePool) or layer.count_include_pad:
        return Rewrite([history, window], timing)
    # Padding is not to count, so divide by the share of each window that is real.
    shape = _helper(node, "shape", tl.layers.Shape(), node.inputs[0])
    one = _helper(node, "one", tl.layers.Constant(1.0))
    ones = _helper(node, "ones", tl.layers.Expand(), one.name, shape.name)
    counter = attrs.evolve(node, name=f"{node.name}.real")
    real = attrs.evolve(_history(counter, time.before, 0, steps, trials), inputs=ones.outputs)
    mean, share = (
        _helper(node, "mean", layer, history.name),
        _helper(node, "share", layer, real.name),
    )
    quotient = Node(node.name, tl.layers.Divide(), (mean.name, share.name), node.outputs)
    return Rewrite([history, shape, one, ones, real, mean, share, quotient], timing)


def carry_padding(node: Node, steps: Steps, trials: Trials) -> Rewrite:
    """Put the steps before the chunk in place of what a Pad adds at the start of time."""
    layer: Any = node.layer
    specs = trials.inputs_of(node)
    amounts = list(_settled([layer.amounts(*inputs[:3]) for inputs in specs]))
    before, after = amounts[steps.axis]
    timing = steps.changed(before, after)
    if before <= 0:
        return Rewrite([node], timing)
    if layer.mode not in ("constant", "edge"):
        raise RefusalError(
            f"pads the start of time with later steps, in mode {layer.mode!r}. "
            'Use "constant" or "edge"'
        )
    given = [inputs[3].value for inputs in specs if len(inputs) > 3 and inputs[3]]
    if any(value is None for value in given):
        raise RefusalError("pads time with a computed value. Make it a constant")
    value = float(_settled([value.item() for value in given] or [layer.value]))
    history = _history(node, before, "edge" if layer.mode == "edge" else value, steps, trials)
    amounts[steps.axis] = (0, after)
    pads = tuple(int(amount) for ends in zip(*amounts, strict=True) for amount in ends)
    rest = Pad(pads, mode=layer.mode, value=value) if any(pads) else tl.layers.Identity()
    return Rewrite([history, Node(node.name, rest, history.outputs, node.outputs)], timing)


def carry_joined(node: Node, steps: Steps, trials: Trials) -> Rewrite:
    """Treat what is joined to the start of time as padding, which only a sequence's start has."""
    *fronts, source = node.inputs
    before = _settled(
        [sum(spec.shape[steps.axis] for spec in each[:-1]) for each in trials.inputs_of(node)]
    )
    if not before:
        return Rewrite([node], steps)
    padded = attrs.evolve(node, inputs=(source,))
    values = [spec.value for each in trials.inputs_of(node) for spec in each[:-1]]
    if all(value is not None and not value.any() for value in values):
        nodes = [_history(padded, before, 0.0, steps, trials)]
    else:
        front = _helper(node, "front", node.layer, *fronts)
        history = _history(padded, before, "given", steps, trials)
        nodes = [front, attrs.evolve(history, inputs=(source, front.name))]
    renamed = Node(node.name, tl.layers.Identity(), nodes[-1].outputs, node.outputs)
    return Rewrite([*nodes, renamed], steps.changed(before, 0))


def follow_slice(node: Node, steps: Steps, trials: Trials) -> Rewrite:
    """Allow a cut of fixed amounts from the ends of time, or of its last step."""
    layer: Any = node.layer
    heads, tails, lengths, others = [], [], [], []
    for inputs in trials.inputs_of(node)[:2]:
        cuts, size = list(layer.cuts(*inputs)), inputs[0].shape[steps.axis]
        cut = cuts.pop(steps.axis)
        if cut.step not in (None, 1):
            raise RefusalError(f"takes time with a step of {cut.step}. Only a step of 1 streams")
        # Not clamped, or a bound beyond the trial's length would pass for the end.
        start, stop = _place(cut.start, size, 0), _place(cut.stop, size, size)
        heads.append(start)
        tails.append(size - stop)
        lengths.append(stop - start)
        others.append(cuts)
    _settled(others)
    if len(set(tails)) == 1 and set(lengths) == {1} and tails[0] == steps.spoiled:
        return Rewrite([node], LATEST)
    if len(set(heads)) > 1 or len(set(tails)) > 1:
        raise RefusalError(
            "picks steps by their place in the sequence, which a chunk does not know"
        )
    return Rewrite([node], steps.changed(-heads[0], -max(tails[0], 0)))


def follow_gather(node: Node, steps: Steps, trials: Trials) -> Rewrite:
    """Allow only picking the last step."""
    for x, indices in trials.inputs_of(node)[:2]:
        last = -1 - steps.spoiled, x.shape[steps.axis] - 1 - steps.spoiled
        if indices.value is None or not np.isin(indices.value, last).all():
            raise RefusalError("picks steps other than the last, which a chunk may not hold")
    return Rewrite([node], LATEST)


_RULES = {
    Conv: carry_window,
    MaxPool: carry_window,
    AveragePool: carry_window,
    Pad: carry_padding,
    Slice: follow_slice,
    Gather: follow_gather,
}


def rule_for(node: Node, timed: Mapping[int, Steps]) -> Callable[[Node, Steps, Trials], Rewrite]:
    """Return how to carry a node that mixes the steps of its `timed` inputs, or refuse it."""
    layer = node.layer
    if isinstance(layer, tl.layers.Concatenate) and list(timed) == [len(node.inputs) - 1]:
        return carry_joined
    if list(timed) == [0] and not (hasattr(layer, "window") and timed[0].axis < 2):
        for cls, rule in _RULES.items():
            if isinstance(layer, cls):
                return rule
    raise RefusalError(
        "mixes steps, so it looks ahead or needs more than can be carried. "
        "Only cells, causal convolutions and causal pools may reach across time"
    )


def carry_cell(node: Node, specs: Specs, *, learned: bool) -> list[Node]:
    """Return a cell that starts from its initial state only when nothing has been carried."""
    cell: Any = node.layer
    if any(cell.directions.values()):
        raise RefusalError(
            "runs backward in time, so it cannot carry state. Give it whole sequences"
        )
    x, lengths, initial, resets = cell.by_role(node.inputs)
    values = [specs[name].value for name in initial]
    if all(value is not None and not value.any() for value in values):
        omitted = () if resets is None else (*[None] * len(cell.states), resets)
        return [attrs.evolve(node, inputs=(x, lengths, *omitted)) if initial else node]
    if resets is not None:  # The initial state must stay where it is, for the resets to go to.
        begin = _helper(node, "begin", Begin(node.name), resets)
        return [begin, attrs.evolve(node, inputs=(x, lengths, *initial, begin.name))]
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


def _history(
    node: Node, length: int, fill: float | Literal["edge", "given"], steps: Steps, trials: Trials
) -> Node:
    source = str(node.inputs[0])
    if trials.short[source].ndim < 2:
        raise RefusalError("pads a value that has no batch axis. Give it one")
    if (batch := trials.batch_axis(source)) is None:
        batch = int(steps.axis == 0)
    layer = History(node.name, int(length), steps.axis, batch, steps.extra, fill)
    return _helper(node, "history", layer, source)


def _helper(node: Node, purpose: str, layer: tl.Layer, *inputs: str | None) -> Node:
    name = f"{node.name}/{purpose}"
    return Node(name, layer, inputs, (name,))


def _settled(settings: Sequence[_Setting]) -> _Setting:
    """Return a setting that is the same in every trial."""
    if any(setting != settings[0] for setting in settings):
        raise RefusalError("pads or cuts by amounts that follow the input's size. Make them fixed")
    return settings[0]


def _place(bound: int | None, size: int, default: int) -> int:
    if bound is None:
        return default
    return size + bound if bound < 0 else size if bound >= ENDLESS else bound
