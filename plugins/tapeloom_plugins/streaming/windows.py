"""The rules for the layers that reach a fixed way back in time: windows, padding and cuts.

Each adds the nodes that take the layer's place, and returns how its output lies in time. All but a
transposed convolution add `before` places at the start of time, and then slide a window along it.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.layers.shapes.cutting import ENDLESS
from tapeloom_plugins.streaming.counting import Running
from tapeloom_plugins.streaming.rewriting import Rewrite
from tapeloom_plugins.streaming.specs import fixed, settled
from tapeloom_plugins.streaming.timing import LATEST, RefusalError, Steps, Timing

_BY_PLACE = "picks steps by their place in the sequence, which a chunk does not know"
_NO_FIRST_STEP = (
    "needs the first step of a value that follows a cut, or a window with no padding. "
    "Pad time before those"
)


def carry_window(rewrite: Rewrite) -> Steps:
    """Give a convolution or a pool the steps before the chunk, in place of its padding."""
    layer, x, at = rewrite.layer, rewrite.x, rewrite.steps.axis - 2
    window = settled(lambda: layer.window(rewrite.specs[x]))
    time, (before,) = window[at], _numbers([window[at].before])
    result, reach = _slid(rewrite, before, time.span, time.stride)
    if before or reach:
        ends = [(axis.before, axis.after) for axis in window]
        ends[at] = (0, rewrite.specs.long(time.after))
        layer = attrs.evolve(layer, padding=tuple(map(_numbers, ends)))
    fill = -math.inf if isinstance(layer, tl.layers.MaxPool) else 0.0
    steps_read = _from_earlier(rewrite, x, reach, fill if before else None)
    if not before or not isinstance(layer, tl.layers.AveragePool) or layer.count_include_pad:
        rewrite.finish(layer, steps_read)
        return result
    # Padding is not to count, so divide by the share of each window that is real.
    one = rewrite.add("one", tl.layers.Constant(1.0))
    ones = rewrite.add("ones", tl.layers.Expand(), one, rewrite.add("shape", tl.layers.Shape(), x))
    real = _from_earlier(rewrite, ones, reach, 0.0, ".real")
    mean, share = rewrite.add("mean", layer, steps_read), rewrite.add("share", layer, real)
    rewrite.finish(tl.layers.Divide(), mean, share)
    return result


def carry_frames(rewrite: Rewrite) -> Steps:
    """Give the frames that end in a chunk the steps before it."""
    result, reach = _slid(rewrite, 0, rewrite.layer.width, rewrite.layer.step)
    rewrite.finish(rewrite.layer, _from_earlier(rewrite, rewrite.x, reach))
    return result


def carry_spread(rewrite: Rewrite) -> Steps:
    """Give a transposed convolution the earlier steps that spread into the chunk."""
    layer, steps, at = rewrite.layer, rewrite.steps, rewrite.steps.axis - 2
    window = settled(lambda: layer.window(rewrite.specs[rewrite.x]))
    time, (before,) = window[at], _numbers([window[at].before])
    result = _resampled(rewrite, Fraction(time.stride), steps.ready * time.stride - before)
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
    rewrite.finish(layer, _from_earlier(rewrite, rewrite.x, length, 0.0))
    return result


def carry_padding(rewrite: Rewrite) -> Steps:
    """Put the steps before the chunk in place of what a Pad adds at the start of time."""
    layer, inputs, axis = rewrite.layer, rewrite.specs.inputs_of(rewrite.node), rewrite.steps.axis
    amounts = list(settled(lambda: layer.amounts(*inputs[:3])))
    (before,) = _numbers([amounts[axis].before])
    result, reach = _slid(rewrite, before)
    if before <= 0 and reach == before:
        rewrite.finish(layer, *rewrite.node.inputs)
        return result
    if before > 0 and layer.mode not in ("constant", "edge"):
        raise RefusalError(
            f"pads the start of time with later steps, in mode {layer.mode!r}. "
            'Use "constant" or "edge"'
        )
    if before > 0 and layer.mode == "edge" and (rewrite.steps.lag or reach != before):
        raise RefusalError(_NO_FIRST_STEP)
    given = inputs[3] if len(inputs) > 3 else None
    if given and (given.value is None or given.is_free):
        raise RefusalError("pads time with a computed value. Make it a constant")
    value = float(given.value.item() if given else layer.value)
    fill: float | Literal["edge"] = "edge" if layer.mode == "edge" else value
    padded = _from_earlier(rewrite, rewrite.x, reach, fill if before > 0 else None)
    amounts[axis] = (0, rewrite.specs.long(amounts[axis].after))
    pads = _numbers(amount for ends in zip(*amounts, strict=True) for amount in ends)
    rest = tl.layers.Pad(pads, mode=layer.mode, value=value) if any(pads) else tl.layers.Identity()
    rewrite.finish(rest, padded)
    return result


def carry_joined(rewrite: Rewrite) -> Steps:
    """Treat what is joined to the start of time as padding, which only a sequence's start has."""
    (*fronts, x), specs = rewrite.node.inputs, rewrite.specs
    (before,) = _numbers([sum(specs[name].shape[rewrite.steps.axis] for name in fronts)])
    result, reach = _slid(rewrite, before)
    if all(map(specs.is_zero, fronts)):
        joined = _from_earlier(rewrite, rewrite.x, reach, 0.0)
    elif rewrite.steps.lag:
        raise RefusalError(_NO_FIRST_STEP)
    else:
        front = rewrite.add("front", rewrite.layer, *fronts)
        joined = rewrite.history(before, x, front, fill="given")
    rewrite.finish(tl.layers.Identity(), joined)
    return result


def follow_slice(rewrite: Rewrite) -> Timing:
    """Allow a cut of fixed amounts from the ends of time, with any stride, or of one end step."""
    node, specs, steps = rewrite.node, rewrite.specs, rewrite.steps
    cuts = list(rewrite.layer.cuts(*specs.inputs_of(node))[:-1])
    size, cut = specs[rewrite.x].shape[steps.axis], cuts[steps.axis]
    if (stride := cut.step or 1) < 0:
        raise RefusalError("reverses time, so it looks ahead")
    if any(specs.follows_time(n) for c in cuts if c is not cut for n in (c.start, c.stop)):
        raise RefusalError(_BY_PLACE)
    first, count = sizes.sliced(size, slice(cut.start, cut.stop))
    if (fixed(count), fixed(size - first)) == (1, specs.long(size - steps.ready) + 1):
        return _latest(rewrite)
    if (fixed(count), fixed(first)) == (1, 0):
        return _first(rewrite)
    head, tail = fixed(first), specs.long(size - first - count)
    if head is None or not isinstance(tail, int):
        raise RefusalError(_BY_PLACE)
    result, reach = _slid(rewrite, -head, stride=stride)
    if not steps.lag and not result.lag:
        rewrite.finish(node.layer, *node.inputs)
        return result
    if any((cut.step or 1) < 0 for cut in cuts):
        raise RefusalError("cuts time and reverses another axis at once. Do one after the other")
    cuts[steps.axis] = slice(max(-reach, 0), -tail or None, stride)
    bounds = [(c.start or 0, ENDLESS if c.stop is None else c.stop, c.step or 1) for c in cuts]
    starts, stops, strides = map(_numbers, zip(*bounds, strict=True))
    x = rewrite.history(max(reach, 0), rewrite.x)
    rewrite.finish(tl.layers.Slice(starts, stops, None, strides), x)
    return result


def follow_gather(rewrite: Rewrite) -> Timing:
    """Allow only picking the first step or the last."""
    specs, indices = rewrite.specs, rewrite.node.inputs[1]
    if specs.is_zero(indices):
        return _first(rewrite)
    size, picked = specs[rewrite.x].shape[rewrite.steps.axis], specs[indices].value
    last = specs.long(rewrite.steps.ready - size) - 1  # Any after it read padding.
    if picked is None or not all(at in (last, size + last) for at in np.ravel(picked)):
        raise RefusalError("picks steps other than the first or last, which a chunk may not hold")
    return _latest(rewrite)


def _first(rewrite: Rewrite) -> Timing:
    """Keep the sequence's first step, which is then the same for every chunk."""
    node, axis = rewrite.node, rewrite.steps.axis
    if rewrite.steps.lag:
        raise RefusalError(_NO_FIRST_STEP)
    own = rewrite.add("in chunk", tl.layers.Slice(0, 1, axis), rewrite.x)
    running = Running(node.name, "first", axis, rewrite.batch_axis, rewrite.is_wide)
    rewrite.finish(node.layer, rewrite.add("total", running, own), *node.inputs[1:])
    return None


def _latest(rewrite: Rewrite) -> Timing:
    x, *others = rewrite.node.inputs
    if rewrite.steps.lag and any(map(rewrite.specs.follows_length, others)):
        raise RefusalError(_BY_PLACE)
    rewrite.finish(rewrite.layer, rewrite.blanked(x), *others)
    return LATEST


def _slid(rewrite: Rewrite, before: int, span: int = 1, stride: int = 1) -> tuple[Steps, int]:
    """Return a window's timing, and how many places before a chunk its first result reads."""
    steps = rewrite.steps
    result = _resampled(rewrite, Fraction(1, stride), (steps.ready + before - span) // stride + 1)
    return result, result.lag * stride + before - steps.lag


def _resampled(rewrite: Rewrite, factor: Fraction, ready: sizes.Length) -> Steps:
    """Return the timing of the node's output, which has `factor` places for each that it reads."""
    steps, specs = rewrite.steps, rewrite.specs
    size, rate = specs[rewrite.node.outputs[0]].shape[steps.axis], steps.rate * factor
    ready = sizes.minimum(ready, size)
    whole, complete = _numbers(specs.surplus(places, rate) for places in (size, ready))
    lag = max(-complete, 0)
    # A window may wait until it is full, but the end of a sequence would never come out.
    if whole > complete and (ahead := lag - math.ceil(steps.lag * factor)) > 0:
        missing = "1 step" if ahead == 1 else f"{ahead:,} steps"
        raise RefusalError(
            f"needs {missing} that a chunk does not have yet. Pad time at its start only, "
            'before any window or cut, as padding="causal" does'
        )
    return Steps(steps.axis, rate, whole + lag, lag, ready)


def _from_earlier(
    rewrite: Rewrite,
    x: str,
    reach: int,
    fill: float | Literal["edge"] | None = None,
    part: str = "",
) -> str:
    """Return `x` from `reach` places before the chunk on. Any padding among them is `fill`."""
    if isinstance(fill, float):
        x = rewrite.blanked(x, fill)
    if reach < 0:
        return rewrite.add(f"cut{part}", tl.layers.Slice(-reach, None, rewrite.steps.axis), x)
    return rewrite.history(reach, x, fill=fill or 0.0, part=part)


def _numbers(amounts: Iterable[sizes.Length | None]) -> tuple[int, ...]:
    found = tuple(None if amount is None else fixed(amount) for amount in amounts)
    if None in found:
        raise RefusalError("pads or cuts by amounts that follow the input's size. Make them fixed")
    return found  # type: ignore[return-value]
