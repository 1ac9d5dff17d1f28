"""A model's nodes, shapes, parameter counts and memory, for people to read."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import Positive, checked
from tapeloom._execution.binder import Binder
from tapeloom._graph.call import Spec
from tapeloom._graph.graph import Graph
from tapeloom._graph.shapes import free_specs, infer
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
    """Work out a summary whose memory is that at the `given` sizes."""
    parameters = binder.buffers.parameters
    axes = [axis for source in graph.inputs for axis in source.shape if not isinstance(axis, int)]
    names = [axis for axis in axes if axis]
    for axis, size in given.items():
        if axis not in names:
            raise UsageError(f"The model has no free axis {axis!r}. {suggest(axis, names)}")
        checked(f"The size of {axis!r}", size, Positive[int])
    pinned = {"batch": 1} if graph.one_at_a_time else {}
    base: dict[Any, int] = {**dict.fromkeys(axes, 32), **given, **pinned}
    inputs_at = {
        source.name: Spec(
            tuple(axis if isinstance(axis, int) else base[axis] for axis in source.shape),
            source.dtype or binder.dtype,
        )
        for source in graph.inputs
    }
    if given:
        infer(graph, inputs_at, binder.dtype)
    arena = live = None
    specs: dict[str, Spec] = {}
    with contextlib.suppress(UsageError):  # Only a guessed size or a gradient can be at fault.
        specs = free_specs(graph, binder.dtype)
        layout = binder.plan(inputs_at)
        arena, live = layout.size, layout.live_peak
    rows = [Row(source.name, "Input", (), source.shape, 0) for source in graph.inputs]
    uncounted = {name: array.size for name, array in parameters.items()}
    for node in graph.nodes:
        shape = specs[node.outputs[0]].axes if specs else None
        inputs = tuple(name for name in node.inputs if name and name not in parameters)
        count = sum(uncounted.pop(name, 0) for name in node.reads())
        layer = type(node.layer).__name__
        rows.append(Row(node.name, layer, inputs, shape, count))
    named = {axis: base[axis] for axis in names}
    return Summary(tuple(rows), parameters.flat.size, named, arena, live)
