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
from tapeloom_plugins.training.masking.axes import links, reshaped
from tapeloom_plugins.training.masking.flags import Flags, Helpers, Span

Found: TypeAlias = dict[str, Flags | None]


class Follower:
    """The flags of the values of one graph at these `specs`."""

    def __init__(self, graph: Graph, specs: Mapping[str, tl.Spec]) -> None:
        self.helpers = Helpers()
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
                if None not in self._specs[name].axes:  # Or its size comes after the inputs.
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
        steps, shape = helpers.count_to(self._size(name, time)), self._specs[name].shape
        ends = helpers.add(tl.layers.Unsqueeze((1,)), helpers.add(tl.layers.Cast("int64"), lengths))
        within = helpers.add(tl.layers.Cast("float"), helpers.add(tl.layers.Less(), steps, ends))
        spans = Span(batch, shape[batch], True), Span(time, shape[time], False)
        return helpers.both(flags, Flags(within, spans))

    def _size(self, value: str, axis: int) -> str:
        """Return the name of a size, which is known before the value if that can be."""
        size = self._specs[value].axes[axis]
        if isinstance(size, int):
            return self.helpers.constant(size)
        for source in self._graph.inputs:
            if size is not None and size in (source.shape or ()):
                return self.helpers.size(source.name, source.shape.index(size))
        return self.helpers.size(value, axis)

    def _edges(self, node: Node, outputs: Collection[str]) -> Iterator[tuple[int, str, str]]:
        """Yield the position and name of each input with data, for each of these outputs."""
        unread = (*node.layer.shape_inputs, *node.layer.padding_inputs)
        for position, name in enumerate(node.inputs):
            if name and name in self._specs and position not in unread:
                yield from ((position, name, each) for each in node.outputs if each in outputs)

    def _add(self, found: Found, name: str, flags: Flags | None) -> None:
        found[name] = self.helpers.either(found.get(name, flags), flags)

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
        With `exactly`, an axis along which the layer may look ahead is dropped.
        """
        if flags is None:
            return None
        layer, specs = node.layer, self._specs
        ends = specs[output].shape, specs[str(node.inputs[position])].shape
        inputs = tuple(specs.get(str(name)) for name in node.inputs)
        site, widened = tl.Site(node, inputs, tuple(specs[name] for name in node.outputs)), set()
        if not position and layer.is_view(site) and not isinstance(layer, tl.layers.Transpose):
            before, after = ends[:: -1 if forward else 1]
            whole = reshaped(flags.spans, before, after, splits=False)
            places = reshaped(flags.spans, before, after, splits=not exactly)
            widened = places.keys() - whole.keys()
        else:
            places = {}
            for link in links(node, position, output, specs):
                old, new = (link.output_axis, link.input_axis)[:: -1 if forward else 1]
                for span in (span for span in flags.spans if span.axis == old):
                    # A layer that declares nothing is taken to keep the rows apart.
                    if link.reach == "own" or (link.reach == "unknown" and span.is_batch):
                        places[span] = new
                    elif not span.is_batch and (link.reach == "earlier" or not exactly):
                        places[span] = new
                        widened.add(span)
        if as_is and len(places) < len(flags.spans):
            return None
        if (kept := self.helpers.only(flags, places.__contains__)) is None:
            return None
        name = kept.name
        for at, span in enumerate(kept.spans):
            if span in widened and not as_is:
                name = self.helpers.add(tl.layers.CumSum(at, reverse=True), name)
        return Flags(name, tuple(span._replace(axis=places[span]) for span in kept.spans))


def padding_of(node: Node, position: int) -> tuple[str | None, str | None]:
    """Return the lengths and the mask by which a layer ignores some steps of one input."""
    layer, inputs = node.layer, (*node.inputs, *[None] * 4)
    if isinstance(layer, tl.layers.MultiHeadAttention) and position in (1, 2):
        return inputs[3], inputs[4]
    if isinstance(layer, Recurring) and layer.padding_inputs and layer.free_axes(position) == 2:
        return inputs[layer.padding_inputs[0]], None
    is_timed = isinstance(layer, tl.Cell) or (isinstance(layer, History) and not layer.overlap)
    return inputs[layer.padding_inputs[0]] if is_timed and not position else None, None
