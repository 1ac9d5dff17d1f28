"""The rules for the layers that reach a fixed way back in time: windows, padding and cuts.

Each adds the nodes that take the layer's place, and returns how its output lies in time.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.streaming.counting import Running
from tapeloom_plugins.streaming.rewriting import Rewrite, is_zero
from tapeloom_plugins.streaming.specs import fixed, settled
from tapeloom_plugins.streaming.timing import LATEST, RefusalError, Steps, Timing

_BY_PLACE = "picks steps by their place in the sequence, which a chunk does not know"


def carry_window(rewrite: Rewrite, steps: Steps) -> Steps:
    """Give a convolution or a pool the steps before the chunk, in place of its padding."""
    x, layer, at = rewrite.node.inputs[0], _layer(rewrite), steps.axis - 2
    window = settled(lambda: layer.window(rewrite.specs[x]))
    time, (before,) = window[at], _numbers([window[at].before])
    whole = _surplus(rewrite, steps, Fraction(1, time.stride))
    result = steps.windowed(whole, before, time.span, time.stride)
    if not before and not _reach(steps, result, before):
        rewrite.finish(layer, x)
        return result
    ends = [(axis.before, axis.after) for axis in window]
    ends[at] = (0, rewrite.specs.long(time.after))
    layer = attrs.evolve(layer, padding=tuple(map(_numbers, ends)))
    fill = -math.inf if isinstance(layer, tl.layers.MaxPool) else 0.0
    steps_read = _from_earlier(rewrite, x, steps, result, before, fill)
    if not before or not isinstance(layer, tl.layers.AveragePool) or layer.count_include_pad:
        rewrite.finish(layer, steps_read)
        return result
    # Padding is not to count, so divide by the share of each window that is real.
    one = rewrite.add("one", tl.layers.Constant(1.0))
    ones = rewrite.add("ones", tl.layers.Expand(), one, rewrite.add("shape", tl.layers.Shape(), x))
    real = _from_earlier(rewrite, ones, steps, result, before, 0.0, ".real")
    mean, share = rewrite.add("mean", layer, steps_read), rewrite.add("share", layer, real)
    rewrite.finish(tl.layers.Divide(), mean, share)
    return result


def carry_frames(rewrite: Rewrite, steps: Steps) -> Steps:
    """Give the frames that end in a chunk the steps before it."""
    layer = _layer(rewrite)
    whole = _surplus(rewrite, steps, Fraction(1, layer.step))
    result = steps.windowed(whole, 0, layer.width, layer.step)
    rewrite.finish(layer, _from_earlier(rewrite, rewrite.node.inputs[0], steps, result, 0, 0.0))
    return result


def carry_spread(rewrite: Rewrite, steps: Steps) -> Steps:
    """Give a transposed convolution the earlier steps that spread into the chunk."""
    x, layer, at = rewrite.node.inputs[0], _layer(rewrite), steps.axis - 2
    window = settled(lambda: layer.window(rewrite.specs[x]))
    time, (before,) = window[at], _numbers([window[at].before])
    result = steps.spread(_surplus(rewrite, steps, Fraction(time.stride)), before, time.stride)
    first = before - result.lag  # The chunk's first result, before the output's start is cut off.
    earliest = min(first // time.stride, -((time.span - 1 - first) // time.stride))
    length = max(-earliest - steps.lag, 0)
    starts = [axis.before for axis in window]
    starts[at] = first + (length + steps.lag) * time.stride
    overs = _numbers((a.positions - 1) * a.stride + a.span - a.before - a.size for a in window)
    layer = attrs.evolve(
        layer,
        padding=tuple(zip(_numbers(starts), (max(over, 0) for over in overs), strict=True)),
        output_padding=tuple(max(-over, 0) for over in overs),
    )
    rewrite.finish(layer, rewrite.history(steps, length, rewrite.blanked(x, steps)))
    return result


def carry_padding(rewrite: Rewrite, steps: Steps) -> Steps:
    """Put the steps before the chunk in place of what a Pad adds at the start of time."""
    node, layer = rewrite.node, _layer(rewrite)
    inputs = rewrite.specs.inputs_of(node)
    amounts = list(settled(lambda: layer.amounts(*inputs[:3])))
    (before,), after = _numbers(amounts[steps.axis][:1]), amounts[steps.axis].after
    result = steps.windowed(_surplus(rewrite, steps), before)
    if before <= 0 and _reach(steps, result, before) == before:
        rewrite.finish(layer, *node.inputs)
        return result
    if before > 0 and layer.mode not in ("constant", "edge"):
        raise RefusalError(
            f"pads the start of time with later steps, in mode {layer.mode!r}. "
            'Use "constant" or "edge"'
        )
    given = inputs[3] if len(inputs) > 3 else None
    if given and (given.value is None or given.is_free):
        raise RefusalError("pads time with a computed value. Make it a constant")
    value = float(given.value.item() if given else layer.value)
    fill: float | Literal["edge"] = "edge" if layer.mode == "edge" else value
    padded = _from_earlier(rewrite, node.inputs[0], steps, result, before, fill)
    amounts[steps.axis] = (0, rewrite.specs.long(after))
    pads = _numbers(amount for ends in zip(*amounts, strict=True) for amount in ends)
    rest = tl.layers.Pad(pads, mode=layer.mode, value=value) if any(pads) else tl.layers.Identity()
    rewrite.finish(rest, padded)
    return result


def carry_joined(rewrite: Rewrite, steps: Steps) -> Steps:
    """Treat what is joined to the start of time as padding, which only a sequence's start has."""
    (*fronts, x), specs = rewrite.node.inputs, rewrite.specs
    (before,) = _numbers([sum(specs[name].shape[steps.axis] for name in fronts)])
    result = steps.windowed(steps.whole + before, before)
    if all(is_zero(name, specs) for name in fronts):
        joined = _from_earlier(rewrite, x, steps, result, before, 0.0, like=x)
    else:
        _refuse_lag(steps)
        front = rewrite.add("front", rewrite.node.layer, *fronts)
        joined = rewrite.history(steps, before, x, front, fill="given", like=x)
    rewrite.finish(tl.layers.Identity(), joined)
    return result


def follow_slice(rewrite: Rewrite, steps: Steps) -> Timing:
    """Allow a cut of fixed amounts from the ends of time, with any stride, or of one end step."""
    node, specs, axis = rewrite.node, rewrite.specs, steps.axis
    cuts = list(_layer(rewrite).cuts(*specs.inputs_of(node))[:-1])
    size, stride = specs[node.inputs[0]].shape[axis], cuts[axis].step or 1
    if stride < 0:
        raise RefusalError("reverses time, so it looks ahead")
    if any(specs.follows_time(n) for c in cuts if c is not cuts[axis] for n in (c.start, c.stop)):
        raise RefusalError(_BY_PLACE)
    first, count = sizes.sliced(size, slice(cuts[axis].start, cuts[axis].stop))
    if (fixed(count), fixed(size - first)) == (1, steps.spoiled + 1):
        return _latest(rewrite, steps)
    if (fixed(count), fixed(first)) == (1, 0):
        return _first(rewrite, steps)
    head, tail = fixed(first), specs.long(size - first - count)
    if head is None or not isinstance(tail, int):
        raise RefusalError(_BY_PLACE)
    result = steps.windowed(_surplus(rewrite, steps, Fraction(1, stride)), -head, 1, stride)
    if not steps.lag and not result.lag:
        rewrite.finish(node.layer, *node.inputs)
        return result
    reach = _reach(steps, result, -head)
    cuts[axis] = slice(max(-reach, 0), -tail or None, stride)
    bounds = [(c.start or 0, 2**31 - 1 if c.stop is None else c.stop, c.step or 1) for c in cuts]
    if any((cut.step or 1) < 0 for cut in cuts):
        raise RefusalError("cuts time and reverses another axis at once. Do one after the other")
    starts, stops, strides = map(_numbers, zip(*bounds, strict=True))
    x = rewrite.history(steps, max(reach, 0), node.inputs[0])
    rewrite.finish(tl.layers.Slice(starts, stops, None, strides), x)
    return result


def follow_gather(rewrite: Rewrite, steps: Steps) -> Timing:
    """Allow only picking the first step or the last."""
    x, indices = rewrite.specs.inputs_of(rewrite.node)
    if is_zero(rewrite.node.inputs[1], rewrite.specs):
        return _first(rewrite, steps)
    last = -1 - steps.spoiled, x.shape[steps.axis] - 1 - steps.spoiled
    if indices.value is None or not all(at in last for at in np.ravel(indices.value)):
        raise RefusalError("picks steps other than the first or last, which a chunk may not hold")
    return _latest(rewrite, steps)


def _first(rewrite: Rewrite, steps: Steps) -> Timing:
    """Keep the sequence's first step, which is then the same for every chunk."""
    node, (x, *others) = rewrite.node, rewrite.node.inputs
    _refuse_lag(steps)
    own = rewrite.add("in chunk", tl.layers.Slice(0, 1, steps.axis), x)
    kept = Running(node.name, "first", steps.axis, rewrite.batch_axis(x, steps))
    rewrite.finish(node.layer, rewrite.add("total", kept, own), *others)
    return None


def _latest(rewrite: Rewrite, steps: Steps) -> Timing:
    x, *others = rewrite.node.inputs
    if steps.lag and any(map(rewrite.specs.follows_length, others)):
        raise RefusalError(_BY_PLACE)
    rewrite.finish(rewrite.node.layer, rewrite.blanked(x, steps), *others)
    return LATEST


def _layer(rewrite: Rewrite) -> Any:
    return rewrite.node.layer


def _surplus(rewrite: Rewrite, steps: Steps, factor: Fraction = Fraction(1)) -> int:
    """Return `Steps.whole` for the node's output, which has `factor` places for each it reads."""
    size = rewrite.specs[rewrite.node.outputs[0]].shape[steps.axis]
    return _numbers([rewrite.specs.surplus(size, steps.rate * factor)])[0]


def _reach(steps: Steps, result: Steps, before: int) -> int:
    """Return how many places before the chunk its first result reads. It may be negative."""
    return int(result.lag * steps.rate / result.rate) + before - steps.lag


def _from_earlier(
    rewrite: Rewrite,
    x: str | None,
    steps: Steps,
    result: Steps,
    before: int,
    fill: float | Literal["edge"],
    part: str = "",
    like: str | None = None,
) -> str:
    """Return a value from the first place that the chunk's first result reads, padding included."""
    like, reach = like or rewrite.node.inputs[0], _reach(steps, result, before)
    if before > 0 and fill == "edge":
        _refuse_lag(steps, reach != before)
    elif before > 0:
        x = rewrite.blanked(x, steps, float(fill), like)
    if reach < 0:
        return rewrite.add(f"cut{part}", tl.layers.Slice(-reach, None, steps.axis), x)
    return rewrite.history(steps, reach, x, fill=fill if before > 0 else 0.0, part=part, like=like)


def _refuse_lag(steps: Steps, also: bool = False) -> None:
    if steps.lag or also:
        raise RefusalError(
            "needs the first step of a value that follows a cut, or a window with no padding. "
            "Pad time before those"
        )


def _numbers(amounts: Iterable[sizes.Length | None]) -> tuple[int, ...]:
    found = tuple(None if amount is None else fixed(amount) for amount in amounts)
    if None in found:
        raise RefusalError("pads or cuts by amounts that follow the input's size. Make them fixed")
    return found  # type: ignore[return-value]
