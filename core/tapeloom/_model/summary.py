"""A model's nodes, shapes, parameter counts and memory, for people to read."""

from collections.abc import Mapping
from typing import Any

import attrs

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import Positive, checked
from tapeloom._execution.binder import Binder
from tapeloom._graph.call import Spec
from tapeloom._graph.graph import Graph
from tapeloom._graph.shapes import infer
from tapeloom._graph.tensors import Axes
from tapeloom._plugins.registry import registry


@attrs.frozen
class Row(Picklable):
    """One node. A shared parameter is counted at its first use."""

    name: str
    layer: str
    inputs: tuple[str, ...]
    shape: Axes | None
    parameters: int


@attrs.frozen(repr=False)
class Summary(Picklable):
    """What `Model.summary` finds. Print it, or show it in a notebook.

    Attributes:
        rows: The inputs, then the nodes.
        parameters: The number of parameter elements.
        sizes: The free axes' sizes for which the arena was planned.
        arena_bytes: The arena for a forward and backward pass, if it can be planned.
        live_bytes: The most of that which is in use at once.
    """

    rows: tuple[Row, ...]
    parameters: int
    sizes: dict[str, int]
    arena_bytes: int | None
    live_bytes: int | None

    def __repr__(self) -> str:
        return str(registry.find("services", "show_summary")(self, html=False))

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return str(registry.find("services", "show_summary")(self, html=True))


def summarise(graph: Graph, binder: Binder, given: Mapping[str, int]) -> Summary:
    """Work out a summary by trying the graph at `given` sizes, then with each free axis doubled."""
    parameters = binder.buffers.parameters
    axes = [axis for source in graph.inputs for axis in source.shape if not isinstance(axis, int)]
    names = [axis for axis in axes if axis]
    for axis, size in given.items():
        if axis not in names:
            raise UsageError(f"The model has no free axis {axis!r}. {suggest(axis, names)}")
        checked(f"The size of {axis!r}", size, Positive[int])
    pinned = {"batch": 1} if graph.one_at_a_time else {}
    base: dict[Any, int] = {**dict.fromkeys(axes, 32), **given, **pinned}
    trials: list[tuple[dict[Any, int], dict[str, Spec]]] = []
    arena = live = None
    for sizes in [base, *(base | {axis: 2 * base[axis]} for axis in base if axis not in pinned)]:
        specs = {
            source.name: Spec(
                tuple(axis if isinstance(axis, int) else sizes[axis] for axis in source.shape),
                source.dtype or binder.dtype,
            )
            for source in graph.inputs
        }
        try:
            trials.append((sizes, infer(graph, specs, binder.dtype)[1]))
            if sizes is base:
                layout = binder.plan(specs)
                arena, live = layout.size, layout.live_peak
        except UsageError:
            if given and not trials:  # Otherwise only a guessed size or a gradient is at fault.
                raise
    free = {tuple(sizes[axis] for sizes, _ in trials): axis for axis in base}
    rows = [Row(source.name, "Input", (), source.shape, 0) for source in graph.inputs]
    uncounted = {name: array.size for name, array in parameters.items()}
    for node in graph.nodes:
        columns = zip(*(specs[node.outputs[0]].shape for _, specs in trials), strict=False)
        shape = tuple(found[0] if len(set(found)) == 1 else free.get(found) for found in columns)
        inputs = tuple(name for name in node.inputs if name and name not in parameters)
        count = sum(uncounted.pop(name, 0) for name in node.reads())
        layer = type(node.layer).__name__
        rows.append(Row(node.name, layer, inputs, shape if trials else None, count))
    named = {axis: base[axis] for axis in names}
    return Summary(tuple(rows), parameters.flat.size, named, arena, live)
