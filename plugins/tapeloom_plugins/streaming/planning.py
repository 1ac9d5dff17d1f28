"""Choosing which axis of the inputs is time, and planning how the graph runs in chunks of it."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.streaming.delays import padded_first
from tapeloom_plugins.streaming.following import Follower
from tapeloom_plugins.streaming.lengths import counters, with_lengths
from tapeloom_plugins.streaming.rewriting import carry_cell
from tapeloom_plugins.streaming.rows import RowShape, row_shapes
from tapeloom_plugins.streaming.stepping import for_single_steps
from tapeloom_plugins.streaming.timing import RefusalError, Steps
from tapeloom_plugins.streaming.trials import TimeAxes, Trials


@attrs.define(eq=False, slots=False)
class StreamingPlan:
    """How a graph gives in chunks what it gives on a whole sequence.

    Attributes:
        graph: The graph, with nodes added that carry state. Its values keep their names.
        step_graph: The same, for chunks of one step. Its calls may hold state of their own.
        stateful: The nodes of either that are to be given state.
        input_axes: Each input's time axis, if it has one.
        output_axes: Each output's likewise.
    """

    graph: Graph
    step_graph: Graph
    stateful: frozenset[str]
    input_axes: TimeAxes
    output_axes: TimeAxes
    dtype: Any

    @functools.cached_property
    def row_shapes(self) -> Mapping[str, RowShape]:
        """Each block of state's shape for one row, with None for a size that the inputs decide.

        The first size is above 1 if the model merges another axis into the batch. It is None if
        the rows cannot then be told apart.
        """
        return row_shapes(Trials(self.graph, self.dtype, self.input_axes), self.stateful)

    def places_per_row(self, block: str) -> int:
        """Return how many places on the first axis of a block of state belong to each row."""
        if (places := self.row_shapes.get(block, (1,))[0]) is None:
            raise tl.UsageError(
                f"The state {block!r} cannot be split into the batch's rows. Where another axis is "
                "merged into the batch, it must have a fixed size and come after the batch."
            )
        return places


def plan_streaming(graph: Graph, dtype: Any, losses: Collection[str] = ()) -> StreamingPlan:
    """Return a plan whose chunks give exactly what the whole sequence does, or refuse the graph.

    `losses` names the outputs that are themselves a loss. What computes one, after the last
    parameter, may mix the steps of a chunk.
    """
    graph = attrs.evolve(graph.pruned(), inputs=graph.inputs)
    planner = _Planner(graph, dtype, _only_for(graph, losses) | counters(graph))
    free = [[not isinstance(size, int) for size in source.shape] for source in graph.inputs]
    try:
        if any(any(axes[1:]) for axes in free) or planner.named("time"):
            return planner.along_free_axis()
        return planner.along_fixed_axis()
    except tl.UsageError as error:
        raise tl.UsageError(f"This model cannot stream, or carry state: {error}") from None


@attrs.frozen
class _Planner:
    """The search for the inputs' time axes. `by_chunk` is as `Follower` takes it."""

    graph: Graph
    dtype: Any
    by_chunk: Collection[str]

    def named(self, name: str) -> TimeAxes:
        """Return where each input has the axis of this name, or nothing if none has."""
        axes = [s.shape.index(name) if name in s.shape else None for s in self.graph.inputs]
        return tuple(axes) if set(axes) != {None} else ()

    def along_free_axis(self) -> StreamingPlan:
        """Take all free second axes for time, or else one of them, with the others as memories."""
        inputs, named = self.graph.inputs, self.named("time")
        places = [_likely_time(source) for source in inputs]
        together = tuple(
            likely if axis is None else axis
            for likely, axis in zip(places, named or places, strict=True)
        )
        singles = [named] if named else list(self._single_axes(places))[::-1]
        errors, plan = [], None
        for axes in dict.fromkeys([together, *singles]):
            try:
                plan = self._along(axes, memories=axes != together)
                break
            except tl.UsageError as error:
                errors.append(error)
        if plan is None:
            raise errors[:2][-1]  # That of the likeliest single axis, if one was tried.
        # PyTorch puts time first by default. What passed for time may then have been the batch.
        first = tuple(0 if _is_free(source, 0) else None for source in inputs)
        could_be = not named and not self.named("batch") and 0 in first
        if could_be and _cells(self.graph) and not _runs_cells(plan):
            first = tuple(a if p is not None else None for a, p in zip(first, places, strict=True))
            other = self._along(first)
            return other if _runs_cells(other) else plan
        return plan

    def along_fixed_axis(self) -> StreamingPlan:
        """Try each axis of the largest input as time, as though it were free."""
        inputs = self.graph.inputs
        shape = max((source.shape for source in inputs), key=len, default=())
        for axis in range(1, len(shape)):
            axes = tuple(axis if s.shape[axis:][:1] == (shape[axis],) else None for s in inputs)
            try:
                trials = Trials(self.graph, self.dtype, axes)
            except tl.UsageError:  # A weight or a reshape is made for this size.
                continue
            cells = _cells(self.graph)
            if cells and not any(1 in trials.axes_of_time(str(c.inputs[0])) for c in cells):
                continue
            plan = self._along(axes)
            if _runs_cells(plan) or plan.graph.nodes != self.graph.nodes:
                return plan
        return self._cells_only()

    def _single_axes(self, places: Sequence[int | None]) -> Iterable[TimeAxes]:
        """Yield each input's likely time axis, along with the axes that share its name."""
        for position, (source, axis) in enumerate(zip(self.graph.inputs, places, strict=True)):
            if axis is not None:
                alone = tuple(axis if at == position else None for at in range(len(places)))
                yield alone if source.shape[axis] is None else self.named(str(source.shape[axis]))

    def _along(self, axes: TimeAxes, *, memories: bool = False) -> StreamingPlan:
        trials = Trials(self.graph, self.dtype, axes)
        if (graph := padded_first(trials)).nodes != self.graph.nodes:
            trials = Trials(graph, self.dtype, axes)
        follower = Follower(graph, axes, trials, self.by_chunk)
        timings = [follower.timings.get(name) for name in graph.outputs.values()]
        if memories and not self.named("time") and not any(isinstance(t, Steps) for t in timings):
            raise RefusalError('no output follows time. Name the axis that streams "time".')
        chunked = attrs.evolve(graph, nodes=tuple(follower.nodes))
        output_axes = tuple(
            timing.axis if isinstance(timing, Steps) else None for timing in timings
        )
        stateful = frozenset(follower.stateful)
        padded = with_lengths(chunked, stateful, axes, self.dtype)
        stepped = for_single_steps(chunked, graph, follower) if padded is chunked else padded
        return StreamingPlan(padded, stepped, stateful, axes, output_axes, self.dtype)

    def _cells_only(self) -> StreamingPlan:
        """Plan a graph that runs at one size only, where time cannot be told from other axes."""
        graph, untimed = self.graph, (None,) * len(self.graph.inputs)
        specs = Trials(graph, self.dtype, untimed).short
        lengths = {specs[str(node.inputs[0])].shape[1] for node in _cells(graph)} - {1}
        nodes: list[Node] = []
        for node in graph.nodes:
            window = getattr(node.layer, "window", None)
            axes = window(specs[str(node.inputs[0])]) if callable(window) else ()
            try:
                if any(a.span > 1 and (a.positions in lengths or a.before > a.after) for a in axes):
                    raise RefusalError(
                        "may slide along time, which cannot be followed in a model that runs at "
                        "one length only. Leave the input's time axis free"
                    )
                is_cell = isinstance(node.layer, tl.Cell)
                nodes += carry_cell(node, specs, learned=False) if is_cell else [node]
            except RefusalError as reason:
                raise RefusalError(f"{node} {reason}.") from None
        chunked, names = attrs.evolve(graph, nodes=tuple(nodes)), [node.name for node in nodes]
        outputs = (None,) * len(graph.outputs)
        return StreamingPlan(chunked, chunked, frozenset(names), untimed, outputs, self.dtype)


def _is_free(source: tl.Input, axis: int) -> bool:
    return axis < len(source.shape) and not isinstance(source.shape[axis], int)


def _likely_time(source: tl.Input) -> int | None:
    """Return an input's first free axis other than the batch."""
    batch = source.shape.index("batch") if "batch" in source.shape else 0
    free = (axis for axis in range(len(source.shape)) if axis != batch and _is_free(source, axis))
    return next(free, None)


def _cells(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.layer, tl.Cell)]


def _runs_cells(plan: StreamingPlan) -> bool:
    """Whether some cell runs along the axis that a plan takes for time."""
    return any(node.name in plan.stateful for node in _cells(plan.graph))


def _only_for(graph: Graph, losses: Collection[str]) -> set[str]:
    """Return the nodes without parameters that serve only these outputs, or only for a shape."""
    exact = {value for name, value in graph.outputs.items() if name not in losses}
    found = set()
    for node in reversed(graph.nodes):
        if node.parameters or exact.intersection(node.outputs):
            exact.update(node.reads(without=node.layer.shape_inputs))
        else:
            found.add(node.name)
    return found
