"""Finding a graph's batch axis, and freeing one that was exported with size 1.

A graph may be resized if every value that it computes from a batch is the values of the single
samples, concatenated along one axis. That is shown node by node: the formulas of the sizes say
where the axis goes, and each layer says along which axes it mixes elements.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer, sizes
from tapeloom_plugins.formats.onnx.importing.values import output_specs
from tapeloom_plugins.layers.control.body import Nesting
from tapeloom_plugins.layers.control.loop import Loop
from tapeloom_plugins.streaming.declarations import mixed_axes

_BATCH = sizes.Size.axis("batch")
_MOST_GUESSES = 16
_VIEWS = (tl.layers.Reshape, tl.layers.Flatten, tl.layers.Squeeze, tl.layers.Unsqueeze)


class _UnprovenError(Exception):
    pass


def with_batch_axis(graph: Graph, dtype: DTypeLike) -> Graph:
    """Return the graph with its batch axes named "batch", if it has any that can be told."""
    deciding = graph.deciding_values()
    if not (inputs := [source for source in graph.inputs if source.name not in deciding]):
        return graph
    guesses = list(itertools.islice(_guesses(graph, inputs), _MOST_GUESSES))
    runnable = []
    for axes in guesses:
        with contextlib.suppress(_UnprovenError, tl.UsageError):
            runnable.append((axes, _specs(graph, axes, 1, dtype)))
            return _Resizing(graph, inputs[0], axes, dtype).graph
    if not runnable:
        return graph
    lead, (axes, single) = inputs[0], runnable[0]
    if lead.shape[axes[lead.name]] != 1:  # A first axis not fixed at 1 is trusted as the batch.
        return graph if axes[lead.name] else _trusted(graph, axes, dtype)
    # A state that goes out has its batch where the state that comes in has it.
    like = {single[name].shape: axis for name, axis in axes.items()}
    shapes = {name: single[value].shape for name, value in graph.outputs.items()}
    found = {}
    for name, shape in shapes.items():
        units, usual = _unit_axes(shape) or [0], axes[lead.name]
        found[name] = like.get(shape, usual if usual in units else units[0])
    return attrs.evolve(
        graph,
        inputs=_renamed(graph, axes),
        output_batch_axes={name: axis for name, axis in found.items() if axis},
        one_at_a_time=True,
    )


def _trusted(graph: Graph, axes: Mapping[str, int], dtype: DTypeLike) -> Graph:
    """Return the graph with these batch axes, and each output's where its size follows them."""
    found = {}
    with contextlib.suppress(tl.UsageError):
        specs = _specs(graph, axes, None, dtype)
        shapes = {name: specs[value].shape for name, value in graph.outputs.items()}
        found = {k: shape.index(_BATCH) for k, shape in shapes.items() if _BATCH in shape[1:]}
    moved = {name: axis for name, axis in found.items() if axis}
    return attrs.evolve(graph, inputs=_renamed(graph, axes), output_batch_axes=moved)


def _specs(
    graph: Graph, axes: Mapping[str, int], rows: int | None, dtype: DTypeLike
) -> dict[str, tl.Spec]:
    """Return every value's spec for a number of rows, or for any. Other free axes stay free."""
    given = {_BATCH: rows} if rows else {}
    return infer(graph, {s.name: s.spec(dtype).at(given) for s in _renamed(graph, axes)}, dtype)[1]


def _unit_axes(shape: Sequence[object]) -> list[int]:
    """Return the axes of size 1, ordered by how likely each is to be the batch axis.

    The front axis comes first, and then those nearest the features.
    """
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return sorted(axes, key=lambda axis: (axis != 0, axis == len(shape) - 1, -axis))


def _guesses(graph: Graph, inputs: Sequence[tl.Input]) -> Iterator[dict[str, int]]:
    """Yield the batch axis of each input that has one, likeliest first."""
    lead, *others = inputs
    if any("batch" in source.shape for source in inputs):
        if "batch" in lead.shape:
            yield {s.name: s.shape.index("batch") for s in inputs if "batch" in s.shape}
        return
    time_may_lead = any(isinstance(node.layer, tl.Cell | Loop) for node in graph.nodes)
    for axis, size in enumerate(lead.shape[: 1 + time_may_lead]):
        if isinstance(size, int) and size != 1:
            continue
        choices = {lead.name: [axis]}
        for source in others:
            alike = [at for at, other in enumerate(source.shape) if other == size]
            if found := _unit_axes(source.shape) if size == 1 else alike:
                choices[source.name] = found
        for axes in itertools.product(*choices.values()):
            yield dict(zip(choices, axes, strict=True))


def _renamed(graph: Graph, axes: Mapping[str, int]) -> tuple[tl.Input, ...]:
    return tuple(
        attrs.evolve(s, shape=(*s.shape[:at], "batch", *s.shape[at + 1 :]))
        if (at := axes.get(s.name)) is not None
        else s
        for s in graph.inputs
    )


class _Resizing:
    """An attempt to make a graph that was exported for one sample take a batch.

    It follows the batch axis from node to node, and rewrites the fixed sizes in Reshape nodes.
    """

    def __init__(
        self, graph: Graph, lead: tl.Input, axes: Mapping[str, int], dtype: DTypeLike
    ) -> None:
        inputs, self._axes, self._dtype = _renamed(graph, axes), dict(axes), dtype
        self._specs = {source.name: source.spec(dtype) for source in inputs}
        self._specs |= {str(p.name): tl.Spec(p.shape, dtype) for p in graph.parameters}
        self._varying: set[str] = set()  # Values, such as shapes, that vary with batch size.
        self._tied = {_BATCH}  # With the unknown sizes that may follow it.
        # Where the file leaves the axis free, it already says what a batch gives.
        self._rewriting = rewriting = lead.shape[axes[lead.name]] == 1
        self._fixed = all(isinstance(n, int) or n == "batch" for s in inputs for n in s.shape)
        nodes = []
        for node in graph.nodes:
            if rewriting and self._meets_batch(node):
                if isinstance(node.layer, Loop):
                    *repeating, node = self._with_states_repeated(node, node.layer, lead)
                    nodes += repeating
                node = self._rewritten(node)
            self._follow(node)
            nodes.append(node)
        _require(all(value in self._axes for value in graph.outputs.values()))
        found = {name: self._axes[value] for name, value in graph.outputs.items()}
        self.graph = attrs.evolve(
            graph,
            inputs=inputs,
            nodes=tuple(nodes),
            output_batch_axes={name: axis for name, axis in found.items() if axis},
        )

    def _meets_batch(self, node: Node) -> bool:
        return any(name in self._axes or name in self._varying for name in node.reads())

    def _follows_batch(self, numbers: Iterable[object]) -> bool:
        return not self._tied.isdisjoint(sizes.free_axes(numbers))

    def _is_per_sample(self, size: sizes.Length) -> bool:
        """Whether a size is the number of samples times one that does not depend on that."""
        return bool(size % _BATCH == 0) and not self._follows_batch([size // _BATCH])

    def _at(self, rows: int, node: Node) -> dict[str, tl.Spec]:
        """Return the specs of what a node reads, in a batch of this many rows."""
        return {name: self._specs[name].at({_BATCH: rows}) for name in node.reads()}

    def _with_states_repeated(self, node: Node, loop: Loop, lead: tl.Input) -> list[Node]:
        """Return nodes that give each sample a copy of a loop's stored start, and then the loop."""
        inputs, nodes, axis = list(node.inputs), [], self._axes[lead.name]
        for at, name in enumerate(map(str, inputs[: loop.states])):
            shape = self._specs[name].shape
            if name in self._axes or name in self._varying or not (units := _unit_axes(shape)):
                continue
            rows, asked, copies = (
                f"{node.name}.{part}_{at}" for part in ("rows", "sizes", "start")
            )
            with_ones = tl.layers.Pad((0, len(shape) - 1 - units[0]), value=1.0)
            nodes += [
                Node(rows, tl.layers.Shape(axis, axis + 1), (lead.name,), (rows,)),
                Node(asked, with_ones, (rows,), (asked,)),
                Node(copies, tl.layers.Expand(), (name, asked), (copies,)),
            ]
            inputs[at] = copies
        _require(self._follow_parts(nodes))
        return [*nodes, attrs.evolve(node, inputs=tuple(inputs))]

    def _follow_parts(self, nodes: Sequence[Node]) -> bool:
        """Follow nodes that are not the graph's own. Return whether they fit a single sample."""
        single = {
            name: spec.at({_BATCH: 1})
            for n in nodes
            for name in n.reads()
            if (spec := self._specs.get(name))
        }
        try:
            for node in nodes:
                single.update(output_specs(node, single, self._dtype))
        except tl.UsageError:
            return False
        for node in nodes:
            self._follow(node)
        return True

    def _rewritten(self, node: Node) -> Node:
        layer, source = node.layer, str(node.inputs[0])
        if not isinstance(layer, tl.layers.Reshape) or source not in self._axes:
            return node
        single = self._at(1, node)
        before = single[source].shape
        after = output_specs(node, single, self._dtype)[node.outputs[0]].shape
        if isinstance(layer.shape, tuple):
            asked = list(layer.shape)
        elif not (target := self._specs[str(node.inputs[1])]).is_free:
            asked = np.asarray(target.value).tolist()
        else:
            return node
        _require(0 not in after)
        axis = self._axes[source]
        places = [n for n in range(len(after)) if math.prod(after[:n]) == math.prod(before[:axis])]
        _require(bool(places))
        # A size that is already left open is kept, unless a leading 1 is the batch.
        open_places = [n for n in places if asked[n] == 0 and n == axis]
        open_places += [n for n in places if asked[n] == -1 and after[n] == 1]
        place = (open_places or places)[0]
        if asked[place] > 0 and place == axis and after[place] == before[axis]:
            asked[place] = 0
        elif asked[place] > 0:
            asked = [after[at] if size == -1 else size for at, size in enumerate(asked)]
            _require(not sizes.free_axes(asked))
            asked[place] = -1
        return attrs.evolve(node, layer=tl.layers.Reshape(tuple(asked)), inputs=(source,))

    def _follow(self, node: Node) -> None:
        layer, specs = node.layer, self._specs
        specs.update(outputs := output_specs(node, specs, self._dtype))
        if not self._meets_batch(node):
            return
        # A formula holds wherever its node runs, and that might be on single samples alone.
        output_specs(node, self._at(2, node), self._dtype)
        if isinstance(layer, Nesting) and (outlines := layer.outlines(node)):
            self._follow_inside(node, outlines)
            return
        sizing = isinstance(layer, tl.layers.Reshape | tl.layers.Expand)
        read = node.reads(without=(*layer.shape_inputs, *([1] if sizing else [])))
        batched, varying = self._axes.keys() & read, self._varying.intersection(read)
        grows = any(self._follows_batch(spec.shape) for spec in outputs.values())
        if not batched and not (isinstance(layer, tl.layers.Expand) and grows and not varying):
            old = sizes.free_axes(size for name in node.reads() for size in specs[name].sizes)
            for name, spec in outputs.items():
                self._tied |= set(sizes.free_axes(spec.sizes)) - set(old)
                if spec.value is None or self._follows_batch(spec.sizes):
                    self._varying.add(name)
            return
        _require(not varying and not any(use.name in batched for use in node.parameters.values()))
        asked = [n for name in node.inputs[1:] if sizing and name for n in specs[name].sizes]
        _require(all(self._is_per_sample(n) for n in asked if self._follows_batch([n])))
        single = self._at(1, node)
        given = [single[name] if name else None for name in node.inputs]
        for position, name in enumerate(map(str, node.inputs)):
            if name in batched and not isinstance(layer, _VIEWS):
                mixed = mixed_axes(layer, given, position)
                _require(mixed is not None and self._axes[name] not in mixed)
        for name, spec in outputs.items():
            changed = [axis for axis, size in enumerate(spec.shape) if self._follows_batch([size])]
            _require(len(changed) == 1 and self._is_per_sample(spec.shape[changed[0]]))
            self._axes[name] = axis = changed[0]
            if isinstance(layer, _VIEWS):
                source = str(node.inputs[0])
                leading = specs[source].shape[: self._axes[source]]
                _require(math.prod(leading) == math.prod(spec.shape[:axis]))

    def _follow_inside(self, node: Node, outlines: list[list[Node]]) -> None:
        """Follow each branch that fits, or a loop's first step, which the others must be like."""
        layer, count, found = node.layer, len(node.outputs), []
        if not isinstance(layer, Loop):  # All samples must take the same branch.
            _require(node.inputs[0] not in self._axes and node.inputs[0] not in self._varying)
        for outline in outlines:
            if self._follow_parts(outline[:-count]):
                results = [str(view.inputs[0]) for view in outline[-count:]]
                found.append([(self._axes.get(name), name in self._varying) for name in results])
            else:  # At other sizes it might run, and on a batch that the file never allowed.
                _require(self._fixed or not self._rewriting)
        _require(bool(found) and found[0] == found[-1])
        if isinstance(layer, Loop):
            before = [(self._axes.get(str(n)), n in self._varying) for n in node.inputs]
            _require(found[0][: layer.states] == before[: layer.states])
            sequences = before[layer.states :][: layer.sequences]
            _require(all(axis != 0 and not varies for axis, varies in sequences))
        for name, (axis, varies) in zip(node.outputs, found[0], strict=True):
            self._axes.update({} if axis is None else {name: axis})
            self._varying.update([name] * varies)


def _require(condition: bool) -> None:
    if not condition:
        raise _UnprovenError
