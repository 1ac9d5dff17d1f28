"""Choosing which axis of the inputs is time, and planning how the graph runs in chunks of it."""

import math
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer
from tapeloom_plugins.streaming.following import Follower
from tapeloom_plugins.streaming.lengths import counters, with_lengths
from tapeloom_plugins.streaming.plan import StreamingPlan
from tapeloom_plugins.streaming.rephrasing import rephrased
from tapeloom_plugins.streaming.rewriting import carry_cell
from tapeloom_plugins.streaming.specs import Specs, TimeAxes, settled
from tapeloom_plugins.streaming.stepping import for_single_steps
from tapeloom_plugins.streaming.timing import TIME, RefusalError, Steps


def plan_streaming(graph: Graph, dtype: DTypeLike, losses: Collection[str] = ()) -> StreamingPlan:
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
    dtype: DTypeLike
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
                specs = Specs(self.graph, self.dtype, axes)
                self._lengthen(axes)
            except tl.UsageError:  # A weight or a reshape is made for this size.
                continue
            cells = _cells(self.graph)
            if cells and not any(1 in specs.axes_of_time(c.inputs[0]) for c in cells):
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

    def _lengthen(self, axes: TimeAxes) -> None:
        """Raise the error of a graph that cannot have one more step, which rules the axes out."""
        inputs = {}
        for source, time in zip(self.graph.inputs, axes, strict=True):
            shape = (size if isinstance(size, int) else 1 for size in source.shape)
            longer = (size + (axis == time) for axis, size in enumerate(shape))
            inputs[source.name] = source.spec(self.dtype).with_shape(*longer)
        if not self.graph.deciding_values() & inputs.keys():
            infer(self.graph, inputs, self.dtype)

    def _along(self, axes: TimeAxes, *, memories: bool = False) -> StreamingPlan:
        specs = rephrased(Specs(self.graph, self.dtype, axes), self.by_chunk)
        follower = Follower(specs, {*self.by_chunk, *_only_for(specs.graph, ())})
        outputs = tuple(map(follower.timings.get, specs.graph.outputs.values()))
        if memories and not self.named("time") and not any(isinstance(t, Steps) for t in outputs):
            raise RefusalError('no output follows time. Name the axis that streams "time".')
        timed = [steps for steps in follower.timings.values() if isinstance(steps, Steps)]
        hop = math.lcm(*(steps.rate.denominator for steps in timed))
        lagging = [steps for steps in timed if steps.lag and steps.kind == "data"]
        graph = attrs.evolve(specs.graph, nodes=tuple(follower.nodes))
        chunks = Specs(graph, self.dtype, axes, hop * TIME)
        _verify(follower, chunks, hop)
        padded = with_lengths(chunks, follower.stateful, lags=bool(lagging))
        plan = StreamingPlan(padded, padded, follower.stateful, chunks, outputs, hop, lagging)
        if padded is graph and plan.is_plain:
            plan.step_graph = for_single_steps(chunks, follower.stateful)
        return plan

    def _cells_only(self) -> StreamingPlan:
        """Plan a graph that runs at one size only, where time cannot be told from other axes."""
        graph, untimed = self.graph, (None,) * len(self.graph.inputs)
        specs = Specs(graph, self.dtype, untimed)
        lengths = {specs[node.inputs[0]].shape[1] for node in _cells(graph)} - {1}
        nodes: list[Node] = []
        for node in graph.nodes:
            window = getattr(node.layer, "window", None)
            try:
                axes = settled(lambda: window(specs[node.inputs[0]])) if callable(window) else ()  # noqa: B023
                if any(a.span > 1 and (a.positions in lengths or a.before > a.after) for a in axes):
                    raise RefusalError(
                        "may slide along time, which cannot be followed in a model that runs at "
                        "one length only. Leave the input's time axis free"
                    )
                is_cell = isinstance(node.layer, tl.Cell)
                nodes += carry_cell(node, specs, learned=False) if is_cell else [node]
            except RefusalError as reason:
                raise RefusalError(f"{node} {reason}.") from None
        chunked = attrs.evolve(graph, nodes=tuple(nodes))
        stateful = {node.name: Fraction(1) for node in nodes}
        specs = Specs(chunked, self.dtype, untimed)
        return StreamingPlan(chunked, chunked, stateful, specs, (None,) * len(graph.outputs))


def _verify(follower: Follower, chunks: Specs, hop: int) -> None:
    """Refuse a graph unless each value has, in every chunk, the places that its timing says.

    That fails where a size is worked out from one value and used for another that lags it.
    """
    ends = follower.specs.graph.outputs.values()
    for node in follower.specs.graph.nodes:
        for name in node.outputs:
            if isinstance(steps := follower.timings.get(name), Steps):
                copies = chunks.rows if steps.kind == "positions" else follower.copies(name, steps)
                places = (steps.places(hop * TIME) + steps.extra) * steps.inner
                if chunks[name].shape[steps.axis] != places * (copies or 0):
                    raise RefusalError(f"{node} has a size that a chunk cannot work out.")
                if name in ends and hop > 1 and copies * steps.inner != 1:  # type: ignore[operator]
                    raise RefusalError(f"{node} has time merged with another axis. Part them.")


def _is_free(source: tl.Input, axis: int) -> bool:
    return axis < len(source.shape) and not isinstance(source.shape[axis], int)


def _likely_time(source: tl.Input) -> int | None:
    """Return an input's first free axis other than the batch."""
    batch = source.shape.index("batch") if "batch" in source.shape else 0
    free = (axis for axis in range(len(source.shape)) if axis != batch and _is_free(source, axis))
    return next(free, None)


def _cells(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if hasattr(node.layer, "by_role")]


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
