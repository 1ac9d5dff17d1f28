"""How a graph gives in chunks what it gives on a whole sequence."""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.extend import Graph, sizes
from tapeloom_plugins.streaming.carriers import History
from tapeloom_plugins.streaming.counting import Clock, count_in
from tapeloom_plugins.streaming.rows import RowShape, row_shapes
from tapeloom_plugins.streaming.specs import Specs, TimeAxes, at_length, batch_axis_of
from tapeloom_plugins.streaming.timing import Steps, Timing

_FEWEST_KEYS = 64
_MANY_HOPS = 2**32


@attrs.define(eq=False, slots=False)
class StreamingPlan:
    """A graph for chunks of whole hops.

    Attributes:
        graph: The graph, with nodes added that carry state. Its values keep their names.
        step_graph: The same, for chunks of one step. Its calls may hold state of their own.
        stateful: The nodes of either that are to be given state, with the `rate` that each reads.
        specs: Those of the rewritten graph's values, for a chunk.
        outputs: How each output lies in time.
        hop: The fewest steps that every stride divides.
        lagging: The values whose first places are blank.
    """

    graph: Graph
    step_graph: Graph
    stateful: Mapping[str, Fraction]
    specs: Specs
    outputs: tuple[Timing, ...]
    hop: int = 1
    lagging: Sequence[Steps] = ()

    @property
    def input_axes(self) -> TimeAxes:
        """Each input's time axis, if it has one."""
        return self.specs.input_axes

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether any chunk can run as it is, and gives a result for each of its steps."""
        return self.hop == 1 and not self.lagging and not self.growing

    @functools.cached_property
    def repeats(self) -> bool:
        """Whether chunks of one shape all run alike."""
        inputs = (source.name for source in self.graph.inputs)
        return not self.growing and self.graph.deciding_values().isdisjoint(inputs)

    @functools.cached_property
    def row_shapes(self) -> Mapping[str, RowShape]:
        """Each block of state's shape for one row, with None for a size that the inputs decide.

        The first size is above 1 if the model merges another axis into the batch. It is None if
        the rows cannot then be told apart.
        """
        return row_shapes(self.specs, self.stateful)

    def places_per_row(self, block: str) -> int:
        """Return how many places on the first axis of a block of state belong to each row."""
        if (places := self.row_shapes.get(block, (1,))[0]) is None:
            raise tl.UsageError(
                f"The state {block!r} cannot be split into the batch's rows. Where another axis is "
                "merged into the batch, it must have a fixed size and come after the batch."
            )
        return places

    def with_fresh_rows(
        self, xp: Any, state: Mapping[str, tl.Array], rows: ArrayLike | slice
    ) -> dict[str, tl.Array]:
        """Return a copy of a state in which some rows, by index or mask, are at their start."""
        result = {name: array.copy() for name, array in state.items()}
        for name, array in result.items():
            places = self.places_per_row(name)
            fresh = np.zeros(len(array) // places, bool)
            try:
                fresh[rows] = True  # type: ignore[index]
            except IndexError:
                raise tl.UsageError(
                    f"reset expects indices or a mask of {len(fresh)} rows, but got {rows!r}."
                ) from None
            array[xp.asarray(np.flatnonzero(fresh.repeat(places)))] = 0
        return result

    def steps_in(self, arrays: Sequence[tl.Array]) -> int:
        """Return how many steps a chunk has."""
        pairs = zip(arrays, self.input_axes, strict=False)
        found = {array.shape[at : at + 1] for array, at in pairs if at is not None}
        if len(found) > 1 or () in found:
            shapes = {s.name: a.shape for s, a in zip(self.graph.inputs, arrays, strict=False)}
            wanted = {source.name: source.shape for source in self.graph.inputs}
            raise tl.UsageError(
                f"A chunk expects shapes {wanted}, with one number of steps, but got {shapes}."
            )
        return found.pop()[0] if found else 0

    def rows_in(self, arrays: Sequence[tl.Array]) -> int:
        """Return a chunk's batch size."""
        source, time = self.specs.leading
        names = [each.name for each in self.graph.inputs]
        return int(arrays[names.index(source.name)].shape[batch_axis_of(source, time)])

    def between(self, arrays: Sequence[tl.Array], start: int, stop: int) -> list[tl.Array]:
        """Return some of a chunk's steps. Its last is repeated, if `stop` is beyond that."""
        pairs = zip(arrays, self.input_axes, strict=False)
        return [array if at is None else _stretched(array, at, start, stop) for array, at in pairs]

    def completed(self, output: Steps, steps: int) -> int:
        """Return how many of an output's places in a chunk are final after its first steps."""
        earlier = self.hop * _MANY_HOPS
        return int(at_length(output.ready, earlier + steps) - output.places(earlier) + output.lag)

    def positions(self, state: Mapping[str, tl.Array]) -> tl.Array:
        """Return how many steps each row has had, in a plan that needs to know."""
        return count_in(state, self._clock)

    @functools.cached_property
    def _clock(self) -> str:
        return "".join(n.layer.block for n in self.graph.nodes if isinstance(n.layer, Clock))

    @functools.cached_property
    def growing(self) -> dict[str, History]:
        """The nodes that keep all earlier steps, as attention with no window does."""
        layers = {node.name: node.layer for node in self.graph.nodes}
        found = {name: layer for name, layer in layers.items() if isinstance(layer, History)}
        return {name: layer for name, layer in found.items() if sizes.free_axes([layer.length])}

    @functools.cached_property
    def reach(self) -> int:
        """Whole hops of steps after which no window of a fixed size holds what it does now."""
        windows = ((n.name, n.layer) for n in self.graph.nodes if isinstance(n.layer, History))
        steps = sum(layer.length / self.stateful[name] for name, layer in windows)
        return (int(steps) // self.hop + 1) * self.hop

    def room(self, state: Mapping[str, tl.Array], steps: int) -> int:
        """Return for how many steps to keep room, to run so many more. It doubles, or is 0."""
        if not self.growing:
            return 0
        return max(1 << (int(self.positions(state).max()) + steps - 1).bit_length(), _FEWEST_KEYS)

    def with_room(self, graph: Graph, room: int) -> Graph:
        """Return a graph with this plan's nodes, in which the state that grows has a size."""
        layers = {
            name: attrs.evolve(layer, length=math.ceil(room * self.stateful[name]))
            for name, layer in self.growing.items()
        }
        nodes = (attrs.evolve(n, layer=layers.get(n.name, n.layer)) for n in graph.nodes)
        return attrs.evolve(graph, nodes=tuple(nodes)) if layers else graph

    def fitted(self, xp: Any, block: str, array: tl.Array, shape: tl.Shape) -> tl.Array:
        """Return a block of state that grows with its latest steps, in a shape with other room."""
        if all(f"{layer.owner}.history" != block for layer in self.growing.values()):
            return array
        missing = (len(array), max(shape[1] - array.shape[1], 0), *array.shape[2:])
        return xp.concatenate([xp.zeros(missing, array.dtype), array[:, -shape[1] :]], 1)  # type: ignore[no-any-return]


def _stretched(array: tl.Array, axis: int, start: int, stop: int) -> tl.Array:
    part = array[(*[slice(None)] * axis, slice(start, stop))]
    widths = [(0, (stop - start - size) * (at == axis)) for at, size in enumerate(part.shape)]
    if not widths[axis][1]:
        return part
    return np.pad(part, widths, "edge" if part.size else "constant")
