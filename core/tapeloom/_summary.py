"""A model's nodes, shapes, parameter counts and memory, for people to read."""

import html
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from tapeloom._call import Spec
from tapeloom._errors import UsageError, suggest
from tapeloom._shapes import infer
from tapeloom._symbolic import Axes, merge_shapes
from tapeloom._table import as_html, as_text

if TYPE_CHECKING:
    from tapeloom._model import Model


@attrs.frozen
class Row:
    """One node. A shared parameter is counted at its first use."""

    name: str
    layer: str
    inputs: tuple[str, ...]
    shape: Axes | None
    parameters: int


@attrs.frozen(repr=False)
class Summary:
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

    def _cells(self) -> list[list[str]]:
        cells = [["node", "layer", "output", "parameters", "from"]]
        for row in self.rows:
            axes = ", ".join("?" if axis is None else str(axis) for axis in row.shape or ())
            shape = "?" if row.shape is None else f"({axes})"
            cells.append([row.name, row.layer, shape, f"{row.parameters:,}", ", ".join(row.inputs)])
        return cells

    def _totals(self) -> str:
        text = f"{self.parameters:,} parameters."
        if self.arena_bytes is not None:
            sizes = ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())
            text += f" Training arena{sizes and ' at '}{sizes}: {self.arena_bytes:,} bytes"
            text += f" ({self.live_bytes:,} live at once)."
        return text

    def __repr__(self) -> str:
        return f"{as_text(self._cells())}\n{self._totals()}"

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return f"{as_html(self._cells())}<p>{html.escape(self._totals())}</p>"


def summarise(model: "Model", given: Mapping[str, int]) -> Summary:
    """Work out a summary by trying the graph at two sizes."""
    graph = model.graph
    axes = [axis for source in graph.inputs for axis in source.shape if isinstance(axis, str)]
    for axis in given.keys() - axes:
        raise UsageError(f"The model has no free axis {axis!r}. {suggest(axis, axes)}")
    sizes = dict.fromkeys(axes, 32) | ({"batch": 1} if graph.one_at_a_time else {}) | dict(given)
    trials: list[dict[str, Spec]] = []
    arena = live = None
    try:
        for size in (1, 1) if graph.one_at_a_time else (32, 64):
            specs = {source.name: source.at(size, model.dtype) for source in graph.inputs}
            trials.append(infer(graph, specs, model.dtype)[1])
        for source in graph.inputs:
            shape = [a if isinstance(a, int) else sizes.get(a or "", 32) for a in source.shape]
            specs[source.name] = specs[source.name].with_shape(*shape)
        layout = model.tape()._binder.plan(specs)
        arena, live = layout.size, layout.live_peak
    except UsageError:
        if given:  # Otherwise the graph merely does not run at the sizes that were guessed.
            raise
    rows = [Row(source.name, "Input", (), source.shape, 0) for source in graph.inputs]
    uncounted = {name: array.size for name, array in model.parameters.items()}
    for node in graph.nodes:
        shapes = [trial[node.outputs[0]].shape for trial in trials]
        inputs = tuple(name for name in node.inputs if name and name not in model.parameters)
        count = sum(uncounted.pop(name, 0) for name in node.reads())
        merged = merge_shapes(shapes) if shapes else None
        rows.append(Row(node.name, type(node.layer).__name__, inputs, merged, count))
    return Summary(tuple(rows), model.parameters.flat.size, sizes, arena, live)
