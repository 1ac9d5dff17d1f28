"""Following flags through a graph, to learn where each value counts.

A mask only says what is scored. A step that is not, such as one of a warm-up, may yet be read by
one that is. So flags go back from the losses, and widen wherever a layer mixes an axis.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.streaming.carriers import History
from tapeloom_plugins.training.masking.axes import Sliding, links, picks, reshaped
from tapeloom_plugins.training.masking.flags import Flags, Helpers, Span

Found: TypeAlias = dict[str, Flags | None]


class Follower:
    """The flags of the values of one graph at these `specs`."""

    def __init__(self, graph: Graph, specs: Mapping[str, tl.Spec]) -> None:
        self.helpers = Helpers(graph, specs)
        self._graph, self._specs = graph, specs

    def read(self, scored: Found, stateful: Collection[str]) -> Found:
        """Return where each value can affect what is scored, or the state that is carried on."""
        found = dict(scored)
        for node in reversed(self._graph.nodes):
            inputs = [self._specs.get(str(name)) for name in node.inputs]
            is_carried = node.name in stateful and bool(node.layer.state(*inputs))
            for position, name, output in self._edges(node, found):
                flags = None if is_carried else found[output]
                flags = self._across(flags, node, position, output, exactly=True)
                if self.helpers.is_known(*self._specs[name].shape):
                    flags = self.helpers.both(flags, self.unpadded(node, position))
                self._add(found, name, flags)
            self._add_parameters(found, node)
        return found

    def counted(self, scored: Found) -> Found:
        """Return where each value is scored, or comes before a step that is.

        This differs from `read` at a layer that looks ahead: it takes the rest for padding.
        """
        found = dict(scored)
        for node in reversed(self._graph.nodes):
            for position, name, output in self._edges(node, found):
                self._add(found, name, self._across(found[output], node, position, output))
            self._add_parameters(found, node)
        return found

    def real(self) -> Found:
        """Return the steps within the `lengths` of a layer, for the values before and after it."""
        found: Found = {}
        for node in reversed(self._graph.nodes):
            for position, name, output in self._edges(node, node.outputs):
                flags = self._across(found.get(output), node, position, output, as_is=True)
                found[name] = self.unpadded(node, position) or found.get(name) or flags
        for node in self._graph.nodes:
            for position, name, output in self._edges(node, node.outputs):
                flags = self._across(found[name], node, position, output, as_is=True, forward=True)
                found[output] = found.get(output) or flags
        return found

    def produced(self) -> Found:
        """Return the steps within a recurrence's `lengths`, for its output and what follows."""
        found: Found = {}
        for node in self._graph.nodes:
            for position, name, output in self._edges(node, node.outputs):
                is_recurrent = isinstance(node.layer, tl.Cell | Recurring)
                flags = (self.unpadded(node, position) if is_recurrent else None) or found.get(name)
                flags = self._across(flags, node, position, output, as_is=True, forward=True)
                found[output] = found.get(output) or flags
        return found

    def unpadded(self, node: Node, position: int) -> Flags | None:
        """Return the steps of an input that a layer keeps, if it is told to ignore the others."""
        layer, helpers, name = node.layer, self.helpers, str(node.inputs[position])
        lengths, mask = padding_of(node, position)
        flags = None
        if mask and self._specs[mask].shape == self._specs[name].shape[:2]:
            flags = helpers.of_array(mask, self._specs[mask].shape, 0)
        if not lengths:
            return flags
        batch, time = (layer.batch_axis, layer.axis) if isinstance(layer, History) else (0, 1)
        steps, shape = helpers.places(name, time).name, self._specs[name].shape
        ends = helpers.add(tl.layers.Unsqueeze((1,)), helpers.add(tl.layers.Cast("int64"), lengths))
        within = helpers.add(tl.layers.Cast("float"), helpers.add(tl.layers.Less(), steps, ends))
        spans = Span(batch, shape[batch], True), Span(time, shape[time], False)
        return helpers.both(flags, Flags(within, spans))

    def _edges(self, node: Node, outputs: Collection[str]) -> Iterator[tuple[int, str, str]]:
        """Yield the position and name of each input with data, for each of these outputs."""
        unread = (*node.layer.shape_inputs, *node.layer.padding_inputs)
        for position, name in enumerate(node.inputs):
            if name and name in self._specs and position not in unread:
                yield from ((position, name, each) for each in node.outputs if each in outputs)

    def _add(self, found: Found, name: str, flags: Flags | None) -> None:
        found[name] = self.helpers.either(found.get(name, flags), flags, name)

    def _add_parameters(self, found: Found, node: Node) -> None:
        if any(name in found for name in node.outputs):
            found.update((use.name, None) for use in node.parameters.values())

    def _across(
        self,
        flags: Flags | None,
        node: Node,
        position: int,
        output: str,
        *,
        exactly: bool = False,
        as_is: bool = False,
        forward: bool = False,
    ) -> Flags | None:
        """Carry an output's flags back to an input, or else `forward` the other way.

        Along a mixed axis, they are on up to the last one that was, unless they go `as_is`.
        With `exactly`, an axis along which the layer may look ahead by any distance is dropped.
        """
        if flags is None:
            return None
        layer, specs, helpers = node.layer, self._specs, self.helpers
        source = str(node.inputs[position])
        ends, slid = (specs[output].shape, specs[source].shape), dict[Span, Sliding]()
        inputs = tuple(specs.get(str(name)) for name in node.inputs)
        site, widened = tl.Site(node, inputs, tuple(specs[name] for name in node.outputs)), set()
        if not position and layer.is_view(site) and not isinstance(layer, tl.layers.Transpose):
            before, after = ends[:: -1 if forward else 1]
            places = reshaped(flags.spans, before, after, splits=True)
            widened = places.keys() - reshaped(flags.spans, before, after, splits=False).keys()
        else:
            places, found = {}, links(node, position, output, specs)
            if any(link.sliding for link in found):
                flags = helpers.fitted(flags, source if forward else output)
            for link in found:
                old, new = (link.output_axis, link.input_axis)[:: -1 if forward else 1]
                for span in (span for span in flags.spans if span.axis == old):
                    # A layer that declares nothing is taken to keep the rows apart.
                    if link.reach == "own" or (link.reach == "unknown" and span.is_batch):
                        places[span] = new
                    elif not span.is_batch:
                        is_exact = span.size == ends[forward][old] and helpers.is_known(*ends[1])
                        if link.sliding and is_exact and not (exactly and _mirrors(layer)):
                            slid[span] = link.sliding
                        if link.reach == "earlier" or span in slid or not exactly:
                            places[span] = new
                            widened.add(span)
        if as_is and len(places) < len(flags.spans):
            return None
        if (kept := helpers.only(flags, places.__contains__)) is None:
            return None
        flags = Flags(kept.name, tuple(span._replace(axis=places[span]) for span in kept.spans))
        for at, span in enumerate(kept.spans):
            if span in widened and not as_is:
                summed = helpers.add(tl.layers.CumSum(at, reverse=True), flags.name)
                flags = flags._replace(name=summed)
            if (sliding := slid.get(span)) and forward:
                last = sliding.stride - sliding.offset - 1  # That a row must have, to give place 0.
                flags = helpers.moved(flags, at, output, last, times=sliding.stride)
            elif sliding:
                # Places after the last window count only if nothing at all is left out.
                end = "edge" if sliding.stop and as_is else "off" if sliding.stop else "all"
                first = sliding.first_reader(exactly=exactly)
                flags = helpers.moved(flags, at, source, first, by=sliding.stride, end=end)
        if exactly and widened:  # A group of steps is read whole, or not at all.
            flags = helpers.fitted(flags, source)
        for axis, count in picks(node, specs).items() if not (position or as_is) else ():
            if all(span.axis != axis for span in flags.spans) and helpers.is_known(*ends[1]):
                flags = helpers.picking(flags, source, axis, count)
        return flags


def _mirrors(layer: tl.Layer) -> bool:
    """Whether a layer pads with copies of its input, and so reads some places twice."""
    return isinstance(layer, tl.layers.Pad) and layer.mode != "constant"


def padding_of(node: Node, position: int) -> tuple[str | None, str | None]:
    """Return the lengths and the mask by which a layer ignores some steps of one input."""
    layer, inputs = node.layer, (*node.inputs, *[None] * 4)
    if isinstance(layer, tl.layers.MultiHeadAttention) and position in (1, 2):
        return inputs[3], inputs[4]
    if isinstance(layer, Recurring) and layer.padding_inputs and layer.free_axes(position) == 2:
        return inputs[layer.padding_inputs[0]], None
    is_timed = isinstance(layer, tl.Cell) or (isinstance(layer, History) and not layer.overlap)
    return inputs[layer.padding_inputs[0]] if is_timed and not position else None, None
