"""A model's nodes, shapes, parameter counts and memory, for people to read."""

import contextlib
from collections.abc import Mapping

import tapeloom as tl
from tapeloom.extend import Graph, Summary, checked, free_specs, infer, suggest
from tapeloom.internal import Binder, Row, live_peak


def summarise(graph: Graph, binder: Binder, given: Mapping[str, int]) -> Summary:
    """Work out a summary whose memory is that at the `given` sizes."""
    parameters = binder.buffers.parameters
    axes = [axis for source in graph.inputs for axis in source.shape if not isinstance(axis, int)]
    names = [axis for axis in axes if axis]
    for axis, size in given.items():
        if axis not in names:
            raise tl.UsageError(f"The model has no free axis {axis!r}. {suggest(axis, names)}")
        checked(f"The size of {axis!r}", size, tl.Positive[int])
    pinned = {"batch": 1} if graph.one_at_a_time else {}
    base: dict[str | None, int] = dict.fromkeys(axes, 32) | dict(given) | pinned
    inputs_at = {
        source.name: tl.Spec(
            tuple(axis if isinstance(axis, int) else base[axis] for axis in source.shape),
            source.dtype or binder.dtype,
        )
        for source in graph.inputs
    }
    if given:
        infer(graph, inputs_at, binder.dtype)
    arena = live = None
    specs: dict[str, tl.Spec] = {}
    with contextlib.suppress(tl.UsageError):  # Only a guessed size or a gradient can be at fault.
        specs = free_specs(graph, binder.dtype)
        layout = binder.plan(inputs_at)
        arena, live = layout.size, live_peak(layout.blocks)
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
