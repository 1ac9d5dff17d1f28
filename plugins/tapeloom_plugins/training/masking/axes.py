"""Where the axes of a node's input are in its output."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import tapeloom as tl
from tapeloom.extend import Node, sizes
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.streaming.carriers import History
from tapeloom_plugins.streaming.declarations import mixed_axes
from tapeloom_plugins.training.masking.flags import Span

_ENDLESS = 2**31 - 1  # Exporters write the end of an axis so.


class Sliding(NamedTuple):
    """How a layer moves along an axis: place p reads `span` places, from p·stride − before.

    So n places give (n + offset) // stride.

    Attributes:
        before: The padding at the start, which is negative where places are cut off.
        after: Likewise at the end.
        stop: The fixed place before which it ends, if there is one.
    """

    stride: int
    span: int
    before: int
    after: int
    stop: int | None = None

    @property
    def offset(self) -> int:
        return self.before + self.after - self.span + self.stride

    def first_reader(self, *, exactly: bool) -> int:
        """Return c, such that place i first counts for place (i + c) // stride of the output.

        It counts if it is `exactly` read, or else if the row must be so long to give that place.
        A stride leaves the length in doubt. Of the doubtful places, only those that are read count.
        """
        return self.offset - (self.after if exactly else min(max(self.after, 0), self.stride - 1))


class Link(NamedTuple):
    """An axis of an input, and the axis of the output that corresponds to it.

    Attributes:
        reach: Which places of the input one of the output reads: its `own`, its own and `earlier`
            ones, or `any`. If the layer does not say, that is `unknown`.
        sliding: How far it reaches, if that is `any` and known.
    """

    input_axis: int
    output_axis: int
    reach: Literal["own", "earlier", "any", "unknown"]
    sliding: Sliding | None = None


def links(node: Node, position: int, output: str, specs: Mapping[str, tl.Spec]) -> list[Link]:
    """Return the axes that survive from the input at `position` to an output."""
    layer, inputs = node.layer, [specs.get(str(name)) for name in node.inputs]
    x, y = specs[str(node.inputs[position])], specs[output]
    if isinstance(layer, tl.layers.Transpose):
        order = range(x.ndim)[::-1] if layer.axes is None else layer.axes
        return [Link(axis % x.ndim, at, "own") for at, axis in enumerate(order)]
    if isinstance(layer, Recurring):
        shared = min(layer.free_axes(position), 1 + (output in node.outputs[: layer.stacked]))
        return [Link(0, 0, "own"), Link(1, 1, "earlier" if layer.is_causal else "any")][:shared]
    mixed = mixed_axes(layer, inputs, position)
    apart = [axis for axis in range(x.ndim) if axis not in (mixed or ())]
    if x.ndim == y.ndim or isinstance(layer, tl.layers.Windows):
        places = {axis: axis for axis in range(x.ndim)}
    elif mixed is None or isinstance(layer, tl.Cell | tl.layers.MultiHeadAttention):
        places = {0: 0} if x.ndim and y.ndim else {}
    elif x.ndim > y.ndim:
        kept = apart if len(apart) == y.ndim else range(min(y.ndim, *mixed, y.ndim))
        places = {axis: at for at, axis in enumerate(kept)}
    elif isinstance(layer, tl.layers.Embedding | tl.layers.Gather):
        first = getattr(layer, "axis", 0) % (y.ndim - x.ndim + 1)
        places = {} if mixed else {axis: first + axis for axis in apart}
    else:  # Broadcasting, if there is anything to broadcast against.
        places = {axis: axis + y.ndim - x.ndim for axis in apart if len(inputs) > 1}
    found = []
    for axis, place in places.items():
        is_whole = x.shape[axis] == y.shape[place]
        if axis in apart:
            found += [Link(axis, place, "unknown" if mixed is None else "own")] * is_whole
        elif _is_causal(node, position, axis):
            found.append(Link(axis, place, "earlier"))
        elif _keeps_order(node, position, axis, specs, is_whole=is_whole):
            found.append(Link(axis, place, "any", _sliding(node, axis, specs)))
    if isinstance(layer, History) and not position:
        found.append(Link(layer.axis, layer.axis, "any", _sliding(node, layer.axis, specs)))
    return found


def picks(node: Node, specs: Mapping[str, tl.Spec]) -> dict[int, int]:
    """Return how many places a node reads, for each axis where it takes only a fixed first few."""
    layer, inputs = node.layer, [specs[name] for name in node.inputs if name]
    if isinstance(layer, tl.layers.Gather):
        indices = inputs[1].value
        if indices is not None and not inputs[1].is_free and indices.size and indices.min() >= 0:
            return {layer.axis % inputs[0].ndim: int(indices.max()) + 1}
    elif isinstance(layer, tl.layers.Slice):
        found = {link.input_axis: link.sliding for link in links(node, 0, node.outputs[0], specs)}
        return {axis: each.stop for axis, each in found.items() if each and each.stop}
    return {}


def _sliding(node: Node, axis: int, specs: Mapping[str, tl.Spec]) -> Sliding | None:
    layer, layers, x = node.layer, tl.layers, specs[str(node.inputs[0])]
    others = [specs.get(str(name)) for name in node.inputs[1:]]
    if isinstance(layer, layers.Conv | layers.MaxPool | layers.AveragePool):
        window = layer.window(x)[axis - 2]
        before, after = window.before, window.after
        if layer.padding in ("same", "same_lower"):  # With a stride, the amounts follow the size.
            before = before if isinstance(before, int) else 0
            after = window.span - 1 - before
        elif getattr(layer, "ceil_mode", False):
            after += window.stride - 1
        found = Sliding(window.stride, window.span, before, after)
    elif isinstance(layer, layers.Windows):
        found = Sliding(layer.step, layer.width, 0, 0)
    elif isinstance(layer, History):
        found = Sliding(1, 1, layer.length, 0)
    elif isinstance(layer, layers.Concatenate):
        found = Sliding(1, 1, sum(specs[str(name)].shape[axis] for name in node.inputs[:-1]), 0)
    elif isinstance(layer, layers.Pad):
        found = Sliding(1, 1, *layer.amounts(x, *others[:2])[axis])
    elif isinstance(layer, layers.Slice):
        cut = layer.cuts(x, *others)[axis]
        stop = cut.stop if isinstance(cut.stop, int) and cut.stop < _ENDLESS else 0
        found = Sliding(cut.step or 1, 1, -(cut.start or 0), min(stop, 0), max(stop, 0) or None)
    else:
        return None
    return None if sizes.free_axes(found) else found


def _is_causal(node: Node, position: int, axis: int) -> bool:
    layer = node.layer
    if isinstance(layer, tl.Cell):
        return axis == 1 and not position and not any(layer.directions.values())
    if isinstance(layer, tl.layers.MultiHeadAttention):
        return axis == 1 and position < 3 and layer.causal
    if isinstance(layer, tl.layers.ConvTranspose):
        return axis > 1 and layer.padding == "causal"
    is_running = isinstance(layer, tl.layers.CumSum | tl.layers.CumProd | tl.layers.CumMax)
    return is_running and not getattr(layer, "reverse", False)


def _keeps_order(
    node: Node, position: int, axis: int, specs: Mapping[str, tl.Spec], *, is_whole: bool
) -> bool:
    """Whether a layer that mixes an axis leaves the start and the end of it where they were."""
    layer = node.layer
    if isinstance(layer, tl.layers.Slice):
        cuts = layer.cuts(*(specs[name] for name in node.inputs if name))
        return not position and (cuts[axis].step or 1) > 0 and (cuts[axis].start or 0) >= 0
    if isinstance(layer, tl.layers.MultiHeadAttention):
        return axis == 1 and node.inputs[position] == node.inputs[0]
    if hasattr(layer, "window"):
        return axis > 1
    if isinstance(layer, tl.layers.Concatenate):  # As after a start token.
        return position == len(node.inputs) - 1
    if isinstance(layer, tl.layers.Pad | tl.layers.Windows):
        return not position
    return is_whole and not isinstance(layer, tl.layers.Gather | tl.layers.MatMul | tl.layers.Dense)


def reshaped(
    spans: tuple[Span, ...], old: tl.Shape, new: tl.Shape, *, splits: bool
) -> dict[Span, int]:
    """Return the axis on which each span lies after a reshape, for those that lie on one.

    If it `splits`, a span other than the batch that is cut into groups lies on the groups' axis.
    """
    starts = [math.prod(new[:axis]) for axis in range(len(new))]
    found: dict[Span, int] = {}
    for at, span in enumerate(spans):
        outer = math.prod(other.size for other in spans[:at] if other.axis == span.axis)
        start = math.prod(old[: span.axis]) * outer
        # An axis of its own comes first, and then the one that the span before it is on.
        free = [axis for axis in range(len(new)) if axis not in found.values()]
        for axis in (*free, *list(found.values())[-1:]):
            taken = math.prod(other.size for other, place in found.items() if place == axis)
            fits = new[axis] % (taken * span.size) == 0 or new[axis] == old[span.axis]
            fits |= splits and not span.is_batch and new[axis] != 1 and span.size % new[axis] == 0
            if starts[axis] * taken == start and fits:
                found[span] = axis
                break
    return found
